"""LangGraph's name for the type of all logs."""

from foldline.checkpoint._saver import CheckpointTuple
from foldline.log import Log as BaseCheckpointSaver

__all__ = ["BaseCheckpointSaver", "CheckpointTuple"]
