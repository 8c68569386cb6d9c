"""Keeps code that is being replayed from writing to any log."""

from contextvars import ContextVar

from foldline.kernel.errors import OutsideRun

REPLAYING: ContextVar[bool] = ContextVar("foldline_replaying", default=False)


def refuse_in_replay(thread_id: str) -> None:
    if REPLAYING.get():
        raise OutsideRun(f"a replay writes nothing, so it cannot change thread {thread_id}")
