"""Adapters that make the agents of other libraries durable: `pydantic_ai` and `openai`."""
