"""Running a scenario once for each point at which its process could be killed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from foldline.kernel.errors import InvalidArgument
from foldline.log import Log
from foldline.testing.faults import Fault, Point
from foldline.testing.sandbox import Sandbox

T = TypeVar("T")


@dataclass(frozen=True)
class Trial(Generic[T]):
    """One run of a scenario by `crash_everywhere`."""

    crash: Point | None  # None for the run without a crash
    result: T  # what the scenario returned
    log: Log = field(repr=False)

    def __str__(self) -> str:
        return f"{_described(self.crash)}: {self.result!r}"


def crash_everywhere(scenario: Callable[[Sandbox], T]) -> list[Trial[T]]:
    """Runs the scenario without a crash, then once for each point that it passed, in a new sandbox.

    The scenario makes its own fakes and graph, runs it with `sandbox.invoke`, and returns what is
    to be asserted on. An exception from it is raised, with a note of the crash.
    """
    clean = Sandbox()
    trials = [_trial(scenario, clean, None)]
    if not clean.points:
        raise InvalidArgument("the scenario has no point to crash at: run its graph with sandbox.invoke")
    return trials + [_trial(scenario, Sandbox([Fault(at)]), at) for at in range(len(clean.points))]


def _trial(scenario: Callable[[Sandbox], T], sandbox: Sandbox, at: int | None) -> Trial[T]:
    def crash() -> Point | None:
        return next((point for point in sandbox.points if point.number == at), None)

    try:
        result = scenario(sandbox)
    except Exception as error:
        error.add_note(f"in the trial {_described(crash())}")
        raise
    return Trial(crash(), result, sandbox.log)


def _described(crash: Point | None) -> str:
    return "without a crash" if crash is None else f"with a crash at {crash}"
