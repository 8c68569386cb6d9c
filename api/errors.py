"""Every error, under LangGraph's module name, and the signals that pass through a node."""

from typing import Any, NoReturn

from foldline.kernel.control import GraphBubbleUp as GraphBubbleUp
from foldline.kernel.control import NodeError as NodeError
from foldline.kernel.control import ParentCommand as ParentCommand
from foldline.kernel.driver import Halt
from foldline.kernel.errors import *  # noqa: F403
from foldline.kernel.errors import InvalidAnswer
from foldline.pauses import interrupt as _interrupt

GraphInterrupt = Halt
UnknownInterruptError = InvalidAnswer


class NodeInterrupt(Halt):
    """LangGraph's former way to pause: `raise NodeInterrupt(value)` pauses each time that it is reached."""

    def __new__(cls, value: Any) -> NoReturn:
        while True:  # an answer runs the node again, and only a change of its state gets it past this
            _interrupt(value)


def is_invalid_resume(error: BaseException) -> bool:
    return isinstance(error, InvalidAnswer)
