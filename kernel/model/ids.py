"""How ids are checked, built and taken apart.

A task's id is `node:run.visit`, with `.index` for a Send. Inside a subgraph it follows the
subgraph's path and a bar; that path is the id of the calling task. Work inside a task (its router,
its error handler, a `@task`) adds `/name`. Nothing in an id depends on step numbers or timing.
"""

import re
from hashlib import sha256
from uuid import UUID

from foldline.kernel.errors import InvalidArgument, LimitExceeded

START = "__start__"
END = "__end__"
ROOT = ""
"""The path of the outermost graph."""

SYSTEM = "__foldline__/"
"""Threads under this prefix hold Foldline's own notes, such as schedules."""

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
    if _UNFIT.search(value):
        raise InvalidArgument(f"the {what} {value!r} holds a control character or a lone surrogate")
    return value


def checked_thread_id(value: object) -> str:
    thread_id = checked_id(value, "thread id")
    if thread_id.startswith(SYSTEM):
        raise InvalidArgument(f"thread ids that begin with {SYSTEM!r} are reserved")
    return thread_id


def hashed(*parts: object) -> str:
    return sha256("\0".join(map(str, parts)).encode(errors="surrogatepass")).hexdigest()[:32]


def request_label(request_id: str) -> str:
    return hashed("request", request_id)


def key_label(key: str) -> str:
    """An effect key as the indexes know it, both as a label and as a claim."""
    return hashed("key", key)


def reuse_label(claim: str) -> str:
    """Finds the threads that hold a copy of the result for a claimed key."""
    return hashed("reuse", claim)


def path_of(task_id: str) -> str:
    return task_id.rpartition("|")[0]


def node_of(task_id: str) -> str:
    return task_id.rpartition("|")[2].partition(":")[0]


def nodes_along(path: str) -> list[str]:
    """The nodes through which a path or a task is reached, outermost first."""
    return [part.partition(":")[0] for part in path.split("|") if part and part[0] != "#"]


def inside(path: str) -> str:
    """What the id of every task at or below this path begins with."""
    return f"{path}|" if path else ""


def call_id(task_id: str, slot: str) -> str:
    return f"{task_id}/{slot}"


def name_of(slot: str) -> str:
    """A slot is `name#digest#count`: which function, with which arguments, which time."""
    return slot.rsplit("#", 2)[0]
