"""Reading and writing the state through a task's config, as deepagents' file tools do.

The writes join the result of the node or tool call that made them, and so are logged with it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import msgspec

from foldline._task_config import EXTENSIONS
from foldline.kernel.control import Command, Send
from foldline.kernel.driver import CURRENT, EFFECT_KEY, Context
from foldline.kernel.errors import InvalidUpdateError, OutsideRun
from foldline.kernel.plan import Action, View, read, state_after
from foldline.runtime import running


class Collector(msgspec.Struct):
    context: Context | None
    outer: "Collector | None"
    writes: list[tuple[str, Any]] = msgspec.field(default_factory=list)

    def added_to(self, result: Any) -> Any:
        if not self.writes:
            return result
        several = isinstance(result, list | tuple) and any(isinstance(part, Command) for part in result)
        parts = result if several else [Command(goto=result) if isinstance(result, Send) else result]
        return [Command(update=self.writes), *parts]


_COLLECTOR: ContextVar[Collector | None] = ContextVar("foldline_side_writes", default=None)


@contextmanager
def collected() -> Iterator[Collector]:
    collector = Collector(CURRENT.get(), _COLLECTOR.get())
    token = _COLLECTOR.set(collector)
    try:
        yield collector
    finally:
        _COLLECTOR.reset(token)


def collecting(action: Action) -> Action:
    """A node's action, with its side writes in its result. Unchanged while no config offers them."""
    if not EXTENSIONS:
        return action
    function: Any = action.call
    coroutine: Any = action.acall

    def call(input: Any, **injected: Any) -> Any:
        with collected() as collector:
            return collector.added_to(function(input, **injected))

    async def acall(input: Any, **injected: Any) -> Any:
        with collected() as collector:
            return collector.added_to(await coroutine(input, **injected))

    return msgspec.structs.replace(action, call=function and call, acall=coroutine and acall)


def send(writes: Iterable[tuple[str, Any]]) -> None:
    context, collector = running("a write through the config"), _COLLECTOR.get()
    if collector is None or collector.context is not context or EFFECT_KEY.get() is not None:
        raise OutsideRun(
            f"{context.where} writes the state from a router, a task or an effect, where a replay would "
            "lose the write. Write it from the node or the tool itself"
        )
    for key, value in writes:
        if key not in context.loop.plan.keys:
            raise InvalidUpdateError(f"{context.where} writes {key!r}, which is not a key of its state")
        collector.writes.append((key, value))


def read_state(select: str | Iterable[str], fresh: bool = False) -> Any:
    """One value, or a dict of several. If `fresh`, with the writes that this task has sent."""
    context = running("a read through the config")
    loop, keys = context.loop, (select,) if isinstance(select, str) else tuple(select)
    values = loop.scope.values
    if fresh:
        values = state_after(
            loop.plan, loop.run.codec, values, context.task, _sent(context, keys.__contains__)
        )
    state = read(loop.plan, loop.run.codec, View(keys), values)
    return state.get(select) if isinstance(select, str) else state


def _sent(context: Context, wanted: Callable[[str], bool]) -> list[tuple[str, Any]]:
    writes: list[tuple[str, Any]] = []
    collector = _COLLECTOR.get()
    while collector and collector.context and collector.context.task is context.task:
        writes[:0] = [write for write in collector.writes if wanted(write[0])]
        collector = collector.outer
    return writes
