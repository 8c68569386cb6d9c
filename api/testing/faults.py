"""The faults that a sandbox can inject, and the points at which it can."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from foldline.kernel.errors import InvalidArgument

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

Kind = Literal["crash", "ctrl_c", "outage", "stall"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True, slots=True)
class Point:
    """A moment at which a fault can strike: before or after a commit, or a call of an effect."""

    number: int
    when: Literal["before", "after"]
    what: Literal["commit", "call"]
    name: str  # of the commit's thread, or of the effect

    def __str__(self) -> str:
        subject = f"a commit to thread {self.name}" if self.what == "commit" else f"the call of {self.name}"
        return f"point {self.number}, {self.when} {subject}"


@dataclass(frozen=True, slots=True)
class Fault:
    """What happens at the point with the number `at`.

    crash   the process is killed, and cleans nothing up
    ctrl_c  an exception that no program handles is raised, and the process unwinds
    outage  the connection is cut; after a commit or a call, only the reply is lost
    stall   the process stands still for `seconds`
    """

    at: int
    kind: Kind = "crash"
    seconds: float = 120

    def __post_init__(self) -> None:
        if type(self.at) is not int or self.at < 0:
            raise InvalidArgument(f"a fault strikes at a point's number, from 0, not at {self.at!r}")
        if self.kind not in KINDS:
            raise InvalidArgument(f"there is no fault {self.kind!r}; the kinds are {', '.join(KINDS)}")


def fault_schedules(
    points: int = 40, *, max_faults: int = 4, kinds: Sequence[Kind] = KINDS
) -> "SearchStrategy[list[Fault]]":
    """A Hypothesis strategy: up to `max_faults` faults, among a scenario's first `points` points."""
    from hypothesis import strategies as st

    fault = st.builds(
        Fault, st.integers(0, points - 1), st.sampled_from(kinds), st.sampled_from([1, 15, 120])
    )
    faults = st.lists(fault, max_size=max_faults, unique_by=lambda fault: fault.at)
    return faults.map(lambda faults: sorted(faults, key=lambda fault: fault.at))
