"""`foldline demo`. The flow to copy is orders.py; the rest runs it and injects failures."""

from pathlib import Path

LOG_FILE = "orders.db"


def log_url(folder: Path) -> str:
    return f"sqlite:///{folder / LOG_FILE}"
