"""One run of an agent as tasks of the calling node: its model calls, its tool calls and its approvals.

The run is matched to its record once, by its input, and gets a recorded id. Every later task is
identified by that id and its place in the conversation. Instructions, timestamps and the libraries'
own run ids are left out, so they may differ on replay.
"""

import asyncio
import itertools
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any, Self, TypeVar, cast
from weakref import WeakKeyDictionary

from foldline.agents._dependencies import Changes, Dependencies, fingerprint
from foldline.func import task
from foldline.kernel.control import GraphBubbleUp
from foldline.kernel.errors import Abort, InvalidArgument, OutsideRun
from foldline.pauses import interrupt
from foldline.runtime import running

T = TypeVar("T")

NOT_FOR_THE_MODEL = (GraphBubbleUp, Abort, OutsideRun)
"""What a tool raises for the node. A model that was told of it might call the tool again."""


def _start(name: str, body: Callable[[], Awaitable[T]], *identity: Any) -> "asyncio.Future[T]":
    async def run(*_: Any) -> T:
        return await body()

    return cast("asyncio.Future[T]", task(run, name=name.replace("|", "_"))(*identity))


class ModelCall:
    """`response` is the recorded one. If it is None, the caller asks the model and calls `record`."""

    response: Any = None

    def __init__(self, *identity: Any) -> None:
        loop = asyncio.get_running_loop()
        self._begun: asyncio.Future[None] = loop.create_future()
        self._outcome: asyncio.Future[Any] = loop.create_future()
        self._task = _start("model", self._wait_for_outcome, *identity)

    async def _wait_for_outcome(self) -> Any:
        self._begun.set_result(None)
        return await self._outcome

    async def begin(self) -> bool:
        """False for an attempt that is recorded as failed."""
        await asyncio.wait([self._begun, self._task], return_when=asyncio.FIRST_COMPLETED)
        if not self._begun.done():
            self.response = self._task.result()
        return self._begun.done() or self.response is not None

    async def record(self, response: Any) -> None:
        """Returns once the response is durable. Only the first call counts."""
        await self.end(response)
        self.response = self._task.result()

    async def end(self, response: Any = None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(response)
        await asyncio.wait([self._task])


class Conversation:
    """The calls of one agent run, or of an agent that it calls as a tool."""

    def __init__(self, recording: "Recording", id: str) -> None:
        self.recording, self.id = recording, id
        self._attempts = itertools.count()
        self._tools_called: list[str] = []
        self._nested: dict[tuple[int, str], Conversation] = {}
        self._turn = 0

    def nested(self, call_id: str) -> "Conversation":
        """That of an agent called as a tool. The same call goes on with it after an approval."""
        new = Conversation(self.recording, f"{self.id}/{self._turn}/{call_id}")
        return self._nested.setdefault((self._turn, call_id), new)

    @asynccontextmanager
    async def model_call(self, kind: str) -> AsyncIterator[ModelCall]:
        """A failed attempt is recorded too, and replay skips it, to find the retry that succeeded."""
        for attempt in self._attempts:
            call = ModelCall(self.id, attempt, kind, sorted(self._tools_called))
            try:
                if await call.begin():
                    yield call
                    break
            except NOT_FOR_THE_MODEL as error:
                self.recording.interrupted_by(error)
                raise
            finally:
                await call.end()
        self._turn += 1
        self._tools_called.clear()

    async def tool_call(self, name: str, call_id: str, body: Callable[[], Awaitable[T]]) -> T:
        dependencies = self.recording.dependencies

        async def run() -> tuple[T, Changes]:
            return await body(), dependencies.changes()

        self._tools_called.append(call_id)
        result, changes = await self.recording.run_task(name, run, self.id, call_id)
        dependencies.restore(changes)
        return result


_INSTRUCTIONS: WeakKeyDictionary[object, dict[str, Any]] = WeakKeyDictionary()
"""For each running node or task, the fixed instructions of its agent runs, by what identifies the run."""


class Recording:
    def __init__(self, agent: str, id: str, shared: Any, identity: str) -> None:
        self.dependencies = Dependencies(shared)
        self.conversation = Conversation(self, id)
        self._agent, self._identity = agent, identity
        self._siblings: dict[str, Any] | None = _INSTRUCTIONS.setdefault(running(f"agent {agent}"), {})
        self._running: set[asyncio.Future[Any]] = set()
        self._interruption: BaseException | None = None

    @classmethod
    async def begin(cls, agent: str, input: Any, shared: Any, key: Callable[[Any], Any] | None) -> Self:
        async def new_id() -> str:
            return uuid.uuid4().hex

        subject = key(shared) if key else shared
        identity = repr((agent, input, fingerprint(subject)))
        return cls(agent, await _start(f"agent {agent}", new_id, input, subject), shared, identity)

    def require_distinct(self, instructions: Any) -> None:
        """Runs that differ only in their instructions could get each other's records on replay."""
        siblings, self._siblings = self._siblings, None
        if siblings is not None and siblings.setdefault(self._identity, instructions) != instructions:
            raise InvalidArgument(
                f"this node runs two agents named {self._agent!r} on the same input, with other "
                "instructions. Give each a name of its own, so that a replay can tell them apart"
            )

    async def approvals(self, calls: Sequence[tuple[str, str, Any]]) -> list[bool]:
        """Asks at once about each call, given as its id, its tool and its arguments."""

        async def approve(call_id: str, tool: str, args: Any) -> bool:
            async def ask() -> bool:
                return bool(interrupt({"tool": tool, "args": args}, choices=[True, False]))

            return await self.run_task(f"approve {tool}", ask, self.conversation.id, call_id, args)

        return await asyncio.gather(*(approve(*call) for call in calls))

    async def run_task(self, name: str, body: Callable[[], Awaitable[T]], *identity: Any) -> T:
        """A pause or a failure waits for the tasks beside it, which the library would cancel midway."""
        try:
            future = _start(name, body, *identity)
            self._running.add(future)
            future.add_done_callback(self._running.discard)
            return await future
        except (Exception, GraphBubbleUp) as error:
            self.interrupted_by(error)
            while self._running:
                await asyncio.wait(self._running)
            raise

    def interrupted_by(self, error: BaseException) -> None:
        if isinstance(error, NOT_FOR_THE_MODEL):
            self._interruption = self._interruption or error

    @contextmanager
    def unwinding(self) -> Iterator[None]:
        """Gives the node its pause or its `Abort` as raised, though the library wrapped or swallowed it."""
        try:
            yield
        finally:
            if self._interruption is not None:
                raise self._interruption


ACTIVE: ContextVar[Conversation | None] = ContextVar("foldline_conversation", default=None)
"""For a library that has no object per run in which to keep it."""


@contextmanager
def recording_into(conversation: Conversation | None) -> Iterator[None]:
    token = ACTIVE.set(conversation)
    try:
        yield
    finally:
        ACTIVE.reset(token)
