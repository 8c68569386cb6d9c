"""Why a thread failed: in which task, with which argument, and the error with its causes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from foldline.kernel.model import FINISHED, Task, Thread, inside, node_of, nodes_along, path_of
from foldline.kernel.values import Stored


@dataclass(frozen=True, slots=True)
class ErrorReport:
    type: str
    message: str
    traceback: list[tuple[str, int, str]]  # file, line and function, outermost first; never variables
    cause: "ErrorReport | None"
    members: "list[ErrorReport]"  # of an exception group


@dataclass(frozen=True, slots=True)
class Failure:
    node: str | None  # None if the run failed outside any node
    path: tuple[str, ...]  # the nodes through which its subgraph is reached
    sent: bool  # whether a Send made the task
    argument: Any  # of that Send
    error: ErrorReport


def error_report(error: Stored) -> ErrorReport:
    cause, (_, members) = error.get("cause"), error.get("group", ("", []))
    return ErrorReport(
        type=error["type"],
        message=error["message"],
        traceback=[(file, line, function) for file, line, function in error.get("traceback", ())],
        cause=error_report(cause) if cause else None,
        members=list(map(error_report, members)),
    )


def failures(thread: Thread, render: Callable[[Stored], Any]) -> list[Failure]:
    """One for each failed task. Where a subgraph's error passed through its caller, for the inner task."""
    if thread.failure is None:
        return []
    scopes = () if thread.undo else thread.scopes.values()
    failed = [t for scope in scopes for t in scope.tasks.values() if t.error and t.state not in FINISHED]
    nested = [task for task in failed if path_of(task.id)]
    found = [
        _failure(thread, task, render)
        for task in failed
        if not any(_passed_through(inner, task) for inner in nested)
    ]
    if any(task.error == thread.failure for task in failed):
        return found
    return [Failure(None, (), False, None, error_report(thread.failure)), *found]


def _passed_through(inner: Task, outer: Task) -> bool:
    within = inner.id.startswith((inside(outer.id), f"{outer.id}/"))
    return within and all(inner.error[part] == outer.error[part] for part in ("type", "message"))


def _failure(thread: Thread, task: Task, render: Callable[[Stored], Any]) -> Failure:
    """A task in a subgraph is given the argument of the nearest Send around it."""
    around = (t for scope in thread.scopes.values() for t in scope.tasks.values())
    callers = (t for t in around if t.sent and task.id.startswith((inside(t.id), f"{t.id}/")))
    sender = (
        task if task.sent or not path_of(task.id) else max(callers, key=lambda t: len(t.id), default=task)
    )
    return Failure(
        node=node_of(task.id),
        path=tuple(nodes_along(path_of(task.id))),
        sent=sender.sent is not None,
        argument=render(sender.sent.arg) if sender.sent else None,
        error=error_report(task.error),
    )
