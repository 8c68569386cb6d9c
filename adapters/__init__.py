"""What the kernel drives: databases, telemetry, queues and LangChain."""
