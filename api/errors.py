"""Every error, under LangGraph's module name, and the signals that pass through a node."""

from foldline.kernel.control import GraphBubbleUp as GraphBubbleUp
from foldline.kernel.control import NodeError as NodeError
from foldline.kernel.control import ParentCommand as ParentCommand
from foldline.kernel.driver import Halt
from foldline.kernel.errors import *  # noqa: F403
from foldline.kernel.errors import InvalidAnswer

GraphInterrupt = Halt
UnknownInterruptError = InvalidAnswer


def is_invalid_resume(error: BaseException) -> bool:
    return isinstance(error, InvalidAnswer)
