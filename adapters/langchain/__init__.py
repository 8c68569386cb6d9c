"""What needs LangChain: the `langchain` extra."""
