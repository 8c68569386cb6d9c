"""How ids are checked, built and taken apart.

A task's id is `node:run.visit`; a Send adds `.digest` of its argument. Inside a subgraph it follows the
subgraph's path and a bar; that path is the id of the calling task. A context is a task, or work inside
one (its router, its error handler, a `@task`), which adds `/name`. Nothing in an id depends on step
numbers or timing.
"""

import re
from functools import lru_cache
from hashlib import sha256
from uuid import UUID

from foldline.kernel.errors import InvalidArgument, LimitExceeded

START = "__start__"
END = "__end__"
ROOT = ""
"""The path of the outermost graph."""

SYSTEM = "__foldline__/"
"""Threads under this prefix hold Foldline's own notes, such as schedules."""

TRACE = "trace"
"""The note with the run number and `traceparent` of the last call that ran a node."""

MAX_ID = 255
_UNFIT = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def checked_id(value: object, what: str) -> str:
    if type(value) is not str:
        if isinstance(value, bool) or not isinstance(value, str | int | UUID):
            raise InvalidArgument(f"a {what} must be text, an int or a UUID, not {type(value).__name__}")
        value = "".join(value) if isinstance(value, str) else str(value)
    if not value:
        raise InvalidArgument(f"a {what} cannot be empty")
    if len(value) > MAX_ID:
        raise LimitExceeded(f"a {what} has at most {MAX_ID} characters; {value[:20]!r}... has {len(value)}")
    if not value.isprintable() and _UNFIT.search(value):
        raise InvalidArgument(f"the {what} {value!r} holds a control character or a lone surrogate")
    return value


def checked_thread_id(value: object) -> str:
    thread_id = checked_id(value, "thread id")
    if thread_id.startswith(SYSTEM):
        raise InvalidArgument(f"thread ids that begin with {SYSTEM!r} are reserved")
    return thread_id


def hashed(*parts: object) -> str:
    return sha256("\0".join(map(str, parts)).encode("utf-8", "surrogatepass")).hexdigest()[:32]


def request_label(request_id: str) -> str:
    return hashed("request", request_id)


def signal_label(thread_id: str, id: str) -> str:
    """Says that the thread has had a signal with this id. The fold keeps no ids, as it would grow."""
    return hashed("signal", thread_id, id)


def key_label(key: str) -> str:
    """An effect key as the indexes know it, both as a label and as a claim."""
    return hashed("key", key)


def reuse_label(claim: str) -> str:
    """Finds the threads that hold a copy of the result for a claimed key."""
    return hashed("reuse", claim)


@lru_cache(maxsize=4096)  # the threads of a graph have the same task ids
def id_of_task(path: str, node: str, run: int, visit: int) -> str:
    return f"{inside(path)}{node}:{run}.{visit}"


def path_of(task_id: str) -> str:
    return task_id.rpartition("|")[0]


def node_of(task_id: str) -> str:
    return task_id.rpartition("|")[2].partition(":")[0]


def task_of(context: str) -> str:
    """The task that a router, an error handler or a `@task` belongs to."""
    end = context.find("/", context.find(":", context.rfind("|") + 1)) if "/" in context else -1
    return context if end < 0 else context[:end]


@lru_cache(maxsize=1024)
def sends_of(task_id: str) -> str:
    """What the ids of all Sends to this visit of the node begin with."""
    before, colon, numbers = task_id.rpartition(":")
    return before + colon + ".".join(numbers.split(".")[:2]) + "."


def enclosing(context: str) -> list[str]:
    """The context, and those that it is nested in up to its task."""
    if (task := task_of(context)) == context:
        return [context]
    return [context, *(context[:end] for end in range(len(task), len(context)) if context[end] == "/")]


def nodes_along(path: str) -> list[str]:
    """The nodes through which a path or a task is reached, outermost first."""
    return [part.partition(":")[0] for part in path.split("|") if part and part[0] != "#"]


def route_to(path: str) -> str:
    """What the paths of all subgraphs that are called through the same nodes have in common."""
    return "|".join(nodes_along(path))


def is_kept_within(path: str, outer: str) -> bool:
    """Whether a subgraph keeps its state at this path, which names no task, somewhere inside `outer`."""
    nodes, above = nodes_along(path), nodes_along(outer)
    return ":" not in path and len(nodes) > len(above) and nodes[: len(above)] == above


def inside(path: str) -> str:
    """What the id of every task at or below this path begins with."""
    return f"{path}|" if path else ""


def step_id(path: str, opened: int) -> str:
    """Of a subgraph's step, by the checkpoint that opened it. The subgraph's caller waits for this."""
    return f"{path}|{opened}"


def call_id(task_id: str, slot: str) -> str:
    return f"{task_id}/{slot}"


def content_of(slot: str) -> str:
    """The slot without its count: equal calls agree in this."""
    return slot.rpartition("#")[0]


def name_of(slot: str) -> str:
    """A slot is `name#digest#count`: which function, with which arguments, which time."""
    return slot.rsplit("#", 2)[0]
