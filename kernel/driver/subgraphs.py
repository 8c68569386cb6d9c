"""A graph that is called inside a node. It shares the caller's stream and owner, under a path."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from typing import Any

from foldline.kernel.concurrency.executor import Executor, flow
from foldline.kernel.control import Command
from foldline.kernel.decide import runs
from foldline.kernel.driver.context import Context
from foldline.kernel.driver.loop import Loop, Verdict
from foldline.kernel.driver.settings import Settings
from foldline.kernel.driver.tasks import TROUBLE
from foldline.kernel.errors import GraphDrained, InvalidArgument, UnknownNode, UnstorableValue
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import START, call_id, nodes_along
from foldline.kernel.model.thread import Question, Thread
from foldline.kernel.plan.graph import Plan
from foldline.kernel.values import Stored, digest, freeze


def digest_if_storable(value: Any) -> str:
    with suppress(UnstorableValue):
        return digest(freeze(value))[:16]
    return ""


class Subrun:
    """Calls made one after another are known by their order; concurrent ones by their input."""

    values: dict[str, Stored]
    questions: tuple[Question, ...] = ()  # a pause passes on to the caller's task instead

    def __init__(
        self,
        context: Context,
        plan: Plan,
        settings: Settings,
        executor: Executor,
        input: Any,
        *,
        keeps_state: bool,
    ) -> None:
        if isinstance(input, Command):
            raise InvalidArgument(
                f"the subgraph in {context.where} takes input, not a Command; resume the outermost graph"
            )
        self._context, self._input, self._keeps_state = context, input, keeps_state
        self.codec = context.loop.run.codec
        self._concurrent = flow() != context.flow
        known_by = digest_if_storable([plan.name, plan.version, input]) if self._concurrent else ""
        self._slot = context.slot("graph", known_by)
        path = context.id if self._slot == "graph##0" else f"{context.id}|{self._slot.removeprefix('graph')}"
        if keeps_state:
            path = "|".join(nodes_along(context.id))
        self.loop = Loop(context.loop.run, plan, path, settings, executor, context)
        if context.loop.watcher:
            self.loop.watcher = context.loop.watcher.child(self.loop)

    async def steps(self) -> AsyncGenerator[None, None]:
        context, loop = self._context, self.loop
        id = call_id(context.id, self._slot)
        if (known := await context.aread(loop.executor, lambda thread: thread.results.get(id))) is not None:
            self.values = known
            return
        if self._keeps_state and loop.path in loop.run.settling:
            raise InvalidArgument(f"subgraph {loop.path} keeps its state, so it cannot run twice at once")
        context.visit.busy.append(self)
        loop.run.settling.add(loop.path)
        try:
            context.check()
            await self._enter(id)
            async with aclosing(loop.steps()) as steps:
                async for _ in steps:
                    yield
        except TROUBLE as trouble:
            context.halt(fatal=trouble)
        finally:
            loop.run.settling.discard(loop.path)
            context.visit.busy.remove(self)
        self._report()

    async def _enter(self, id: str) -> None:
        context, loop = self._context, self.loop
        scope = context.thread.scopes.get(loop.path)
        if scope is not None and scope.call == id:
            if missing := sorted(
                {task.node for task in scope.tasks.values()} - loop.plan.nodes.keys() - {START}
            ):
                raise UnknownNode(
                    f"the subgraph in {context.where} stands at {missing}, which it no longer has"
                )
            loop.verdict = None if scope.tasks or scope.gate else Verdict.DONE
            return
        if self._concurrent:
            await context.require_no_other_record(loop.executor, self._slot)

        def start(thread: Thread, now: int) -> Iterator[e.Event]:
            values = thread.scopes[loop.path].values if loop.path in thread.scopes else {}
            writes, defaults = runs.input_of(loop.plan, self.codec, values, self._input)
            if self._concurrent:
                yield e.CallStarted(context.id, self._slot)
            yield e.SubgraphStarted(loop.path, context.id, self._slot, writes, defaults)
            yield from loop.begin(thread, now)

        await loop.commit(start)

    def _report(self) -> None:
        context, loop = self._context, self.loop
        if loop.orphaned:
            context.halt()
        thread, scope, control = context.thread, loop.scope, loop.settings.control
        if loop.verdict is Verdict.DONE:
            self.values = scope.values
            if self._keeps_state:
                context.visit.notes.append(e.CallCompleted(context.id, self._slot, scope.values))
        elif loop.verdict is Verdict.FAILED and loop.error is not None:
            raise loop.error
        elif loop.escape is not None:
            raise loop.escape
        elif loop.verdict is Verdict.PAUSED:
            waits = [wait for task in scope.tasks.values() for wait in task.waits or ()]
            gates = [scope.gate] if scope.gate is not None and scope.gate in thread.questions else []
            context.halt([*waits, *gates, *(doubt.id for doubt in thread.doubts(loop.path))])
        elif control and control.drain_reason and control is not context.loop.settings.control:
            raise GraphDrained(control.drain_reason)
        else:
            loop.run.abort = loop.run.abort or loop.error
            context.halt()
