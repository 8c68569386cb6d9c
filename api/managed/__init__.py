"""Keys of the state that the graph fills in for each node. They are not stored, and take no writes."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

__all__ = ["IsLastStep", "RemainingSteps"]


class Managed(msgspec.Struct, frozen=True):
    compute: Callable[[int], Any]  # from the steps that the recursion limit leaves


RemainingSteps = Annotated[int, Managed(lambda left: left)]
IsLastStep = Annotated[bool, Managed(lambda left: left == 1)]
