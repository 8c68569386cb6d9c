"""The chunks of `stream`, made from the events of a run once they are durable."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from foldline.kernel import events as e
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.names import START
from foldline.kernel.rules.writes import read
from foldline.kernel.run.context import Context
from foldline.kernel.run.hosts import Bell
from foldline.kernel.run.loop import Loop
from foldline.kernel.thread import Thread

MODES = ("values", "updates", "custom")


class Stream:
    bell: Bell | None = None

    def __init__(self, modes: str | Sequence[str]) -> None:
        self._single = isinstance(modes, str)
        self._modes = {modes} if isinstance(modes, str) else set(modes)
        if unknown := self._modes.difference(MODES):
            raise InvalidArgument(
                f"there is no stream mode {unknown.pop()!r}; the modes are {', '.join(MODES)}"
            )
        self.live = "custom" in self._modes
        self._undecided: list[tuple[str, Any]] = []
        self._chunks: deque[tuple[str, Any]] = deque()

    def saw(self, loop: Loop, thread: Thread, event: e.Event) -> None:
        codec = loop.run.codec
        if type(event) is e.StepEnded and "values" in self._modes:
            self._undecided.append(("values", read(loop.plan, codec, loop.plan.output, loop.scope.values)))
        elif "updates" in self._modes and isinstance(event, e.NodeCompleted | e.NodeRouted):
            task = loop.scope.tasks[event.task]
            if task.node != START and task.state != "wrote":
                update = {key: codec.thaw(value) for key, value, _ in task.writes or ()}
                self._undecided.append(("updates", {task.node: update or None}))

    def decided(self, loop: Loop, stored: bool) -> None:
        if stored:
            self._chunks += self._undecided
        self._undecided.clear()

    def began(self, context: Context, input: Any) -> None:
        pass

    def custom(self, context: Context, chunk: Any) -> None:
        if "custom" in self._modes:
            self._chunks.append(("custom", chunk))
            if self.bell:
                self.bell.ring()

    def pending(self) -> bool:
        return bool(self._chunks)

    def child(self, loop: Loop) -> None:
        return None

    def paused(self, output: dict[str, Any]) -> None:
        interrupts = {"__interrupt__": tuple(output.get("__interrupt__", ()))}
        for mode, chunk in (("updates", interrupts), ("values", output | interrupts)):
            if mode in self._modes:
                self._chunks.append((mode, chunk))

    def drain(self) -> Iterator[Any]:
        while self._chunks:
            mode, chunk = self._chunks.popleft()
            yield chunk if self._single else (mode, chunk)
