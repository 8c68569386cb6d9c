"""LangGraph's names for logs."""
