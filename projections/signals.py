"""A thread's signals and children, as a node or an operator sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from foldline.kernel.control import moment
from foldline.kernel.model import Thread, node_of
from foldline.kernel.model import events as e
from foldline.kernel.values import Stored


@dataclass(frozen=True, slots=True)
class Signal:
    """A signal that `receive` has taken, with who sent it and when."""

    name: str
    value: Any
    id: str | None  # as its sender gave it
    actor: str | None
    at: datetime


@dataclass(frozen=True, slots=True)
class Awaited:
    """A node that is paused for one of some signals, or for the end of a child."""

    node: str
    signals: list[str]
    child: str | None
    since: datetime
    deadline: datetime | None
    id: str


@dataclass(frozen=True, slots=True)
class ChildSummary:
    thread_id: str
    graph: str
    node: str  # that spawned it
    on_cancel: str
    end: str | None  # "done", "failed", "cancelled" or "erased", once the parent has been told


def signal_of(signal: e.Signal, render: Callable[[Stored], Any]) -> Signal:
    return Signal(signal.name, render(signal.value), signal.id, signal.actor, moment(signal.at))


def awaited(thread: Thread) -> list[Awaited]:
    return [
        Awaited(
            node_of(asked.task),
            asked.value.get("signals", []),
            asked.value.get("child"),
            moment(question.at),
            None if asked.deadline is None else moment(asked.deadline),
            asked.id,
        )
        for question in thread.questions.values()
        if (asked := question.asked).kind in ("signal", "child")
    ]


def children_of(thread: Thread) -> list[ChildSummary]:
    return [
        ChildSummary(
            id, c.spawned.graph, node_of(c.spawned.task), c.spawned.on_cancel, c.end.status if c.end else None
        )
        for id, c in thread.children.items()
    ]
