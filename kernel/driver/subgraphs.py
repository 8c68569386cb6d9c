"""A graph that is called inside a node. It shares the caller's thread and owner, under a path."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from typing import Any

from foldline.kernel.concurrency.executor import Executor, flow
from foldline.kernel.concurrency.future import Future
from foldline.kernel.control import Command
from foldline.kernel.decide import steps
from foldline.kernel.decide.matching import Unmet, alike
from foldline.kernel.decide.steps import DRAINED, Progress
from foldline.kernel.driver import identity
from foldline.kernel.driver.arguments import digest_if_storable, fits, traits_of
from foldline.kernel.driver.attempts import is_caused_by
from foldline.kernel.driver.context import Context
from foldline.kernel.driver.loop import Loop
from foldline.kernel.driver.settings import Settings
from foldline.kernel.driver.task_runner import RUN_ERRORS
from foldline.kernel.errors import FoldlineError, GraphDrained, InvalidArgument, UnknownNode
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.fold.steps import resolved
from foldline.kernel.model.ids import START, call_id, route_to, step_id
from foldline.kernel.model.thread import Question, Scope, Thread, start_of, visits_in
from foldline.kernel.plan import handles
from foldline.kernel.plan.graph import Plan
from foldline.kernel.plan.step_end import StepEnd
from foldline.kernel.plan.updates import input_of
from foldline.kernel.values import Stored, digest, freeze, freeze_error, thaw, thaw_error

_NAME, _FIRST = "graph", "graph##0"


class Subrun:
    """A call is known by its input. One that the log does not have starts anew, at a path of its own."""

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
        self._context, self._plan, self._input, self._keeps_state = context, plan, input, keeps_state
        self.codec = context.loop.run.codec
        self._concurrent = flow() != context.flow
        # A subgraph that is a node is that node's one call, whatever an edit has done to the state around it.
        is_node = context.id == context.task.id and context.loop.plan.nodes[context.task.node].subgraph
        has_records = context.id in context.thread.calls or context.id in context.thread.under
        self._given = self._stored_input() if has_records and self.codec.exact else None
        self._is_node = bool(is_node)
        self._digest = digest_if_storable(input) if self._concurrent else ""
        self._objects = handles.objects_in(self.codec, self._stored_input()) if plan.keeps_objects else {}
        self._slot = identity.take(context, self._choose_slot)
        self._id = call_id(context.id, self._slot)
        if self._objects and (logged := context.thread.calls.get(context.id, {}).get(self._slot)):
            handles.rebind(self.codec, logged, self._objects)
        elif self._objects:
            identity.note_traits(context, self._slot, traits_of(self._objects))
        self.loop = Loop(context.loop.run, plan, self._path, settings, executor, context)
        self.loop.caught = identity.handed_down(context)
        if context.loop.watcher:
            self.loop.watcher = context.loop.watcher.child(self.loop)

    def _stored_input(self) -> dict[str, Stored]:
        writes, _ = input_of(self._plan, self.codec, {}, self._input)
        return {key: value for key, value, _ in resolved({}, writes)}

    def _choose_slot(self, unmet: Unmet) -> str:
        """Also sets the path."""
        logged, thread = unmet.calls.get(_NAME, {}), self._context.thread
        found = next((slot for slot, input in logged.items() if self._is_call(slot, input)), None)
        kept = self._kept_path(found and call_id(unmet.context, found)) if self._keeps_state else None
        visits = visits_in(thread.scopes.get(kept or "-"), thread.run)

        def is_free(slot: str) -> bool:
            """The effects of a call from before a fork go only to a call that begins as it did."""
            earlier, path = thread.starts.get(call_id(unmet.context, slot)), kept or self._path_of(slot)
            if earlier is None or slot in logged:
                return slot not in logged
            start = start_of(self._given, visits, path)
            return earlier.path == path if self._is_node and not kept else earlier == start

        slot = found or unmet.free_slot(f"{_NAME}#{self._digest}", is_free)
        self._path = kept or self._path_of(slot)
        return slot

    def _is_call(self, slot: str, logged: Stored) -> bool:
        scope = None if self._keeps_state else self._context.thread.scopes.get(self._path_of(slot))
        if self._given is None:  # there is no log, so its node is being retried
            return slot.split("#")[1] == self._digest
        if self._cannot_go_on(slot):
            return False
        if self._is_node:
            return True
        if scope is not None and not self._is_this_graph(scope):
            return False
        if logged is None:  # it was imported, or forked in format 1
            return True
        start = self._context.thread.starts.get(call_id(self._context.id, slot))
        if start and start.input != digest(logged):  # a fork restored it, but another call has effects here
            return False
        if self._objects and not self._has_these_objects(slot):
            return False
        unlogged = {*self._plan.untracked, *self._objects}
        then, now = (
            {key: input[key] for key in input if key not in unlogged} for input in (logged, self._given)
        )
        with suppress(FoldlineError):  # a class in it may have gained a field since
            return alike(then, now) or alike(freeze(thaw(then)), now)
        return False

    def _cannot_go_on(self, slot: str) -> bool:
        """Whether the logged call would start again under other task ids, and so miss its effects.

        Another call has since used its kept state, or a deploy has added or removed checkpointer=True.
        """
        thread, call = self._context.thread, call_id(self._context.id, slot)
        if self._path_of(slot) in thread.scopes:
            return self._keeps_state
        if call in thread.results:
            return False
        if any(scope.call == call for scope in thread.scopes.values()):
            return not self._keeps_state
        return call in thread.under

    def _has_these_objects(self, slot: str) -> bool:
        """The attributes of a client count only if the logged calls had different clients."""
        context = self._context
        traits = identity.traits_at(context, slot) or {}
        others = (identity.traits_at(context, other) for other in list(context.thread.calls[context.id]))
        return fits(traits, traits_of(self._objects), strictly=any(t not in (None, traits) for t in others))

    def _is_this_graph(self, scope: Scope) -> bool:
        """A deploy may have changed some of its nodes, but not its name and all of them."""
        if scope.graph not in ("", self._plan.name):
            return False
        has_nodes = False
        for node in chain(scope.visits, (task.node for task in scope.tasks.values())):
            if node != START and node in self._plan.nodes:
                return True
            has_nodes |= node != START
        return not has_nodes

    def _path_of(self, slot: str) -> str:
        return self._context.id if slot == _FIRST else f"{self._context.id}|{slot.removeprefix(_NAME)}"

    def _kept_path(self, call: str | None) -> str:
        """Kept state is under the names of the nodes that lead to it, at one path for each graph."""
        scopes, shape = self._context.thread.scopes, self._plan.shape
        used = identity.unmet_of(next(each for each in self._context.lineage() if not each.depth)).graphs
        found: list[str] = []
        for path in self._kept_paths():
            if path not in scopes and path not in used:
                break
            if path in scopes and scopes[path].call == call:
                found.insert(0, path)
            elif used[path] is shape if path in used else self._is_this_graph(scopes[path]):
                found.append(path)
        path = found[0] if found else path
        used[path] = shape
        return path

    def _kept_paths(self) -> Iterator[str]:
        parts = (part for part in self._context.id.split("|") if part[0] != "#" or part.startswith("#s"))
        base = "|".join(part.partition(":")[0] for part in parts)
        return (f"{base}|#s{number}" if number else base for number in count())

    async def execute(self) -> None:
        context, loop = self._context, self.loop
        run = loop.run
        if type(known := context.thread.results.get(self._id)) is e.CallCompleted:
            self.values = known.result
            return
        if type(known) is e.CallFailed:
            raise thaw_error(known.error)
        if self._keeps_state and loop.path in run.active:
            raise InvalidArgument(f"subgraph {loop.path} keeps its state, so it cannot run twice at once")
        context.busy.append(ended := Future())
        context.blocked += not self._concurrent
        run.active.add(loop.path)
        try:
            context.check()
            await self._enter()
            await loop.execute()
        except RUN_ERRORS as error:
            context.halt(fatal=error)
        finally:
            run.active.discard(loop.path)
            context.blocked -= not self._concurrent
            context.busy.remove(ended)
            ended.resolve()
        self._report()

    async def _enter(self) -> None:
        context, loop, plan = self._context, self.loop, self._plan
        scope = context.thread.scopes.get(loop.path) or Scope()
        if scope.call == self._id and self._slot in context.thread.calls.get(context.id, ()):
            if missing := _missing_nodes(plan, context.thread, loop.path):
                raise UnknownNode(
                    f"the subgraph in {context.where} stands at {missing}, which it no longer has"
                )
            loop.set_limit(scope.step, scope.source)
            loop.progress = Progress(None if scope.tasks or scope.breakpoint else "done")
            return
        loop.set_limit(scope.step + 1, "input")
        if loop.executor.blocks or not loop.ends_steps_by_users_code:
            start = self._start(scope.values)
        else:
            start = await loop.run.io(loop.executor, self._start, scope.values)
        loop.progress = await loop.submit(self._begin, *start) or DRAINED

    def _start(self, values: dict[str, Stored]) -> tuple[e.SubgraphStarted, StepEnd | None]:
        loop, plan = self.loop, self._plan
        writes, defaults = input_of(plan, self.codec, values, self._input)
        event = e.SubgraphStarted(loop.path, self._context.id, self._slot, writes, defaults, plan.name)
        return event, loop.end_of_input(values := defaults | values, resolved(values, writes))

    def _begin(self, tx: Tx, event: e.SubgraphStarted, end: StepEnd | None) -> Progress:
        tx.emit(event)
        return steps.begin(tx, self._plan, end, self.loop.caller_state())

    def _note_failure(self, error: BaseException) -> None:
        """As with a subtask, the failure holds on replay if the caller catches it and goes on to a call."""
        context = self._context
        if isinstance(error, Exception) and context.loop.run.event_store is not None:
            failures = (failure for failure in self.loop.failures if is_caused_by(error, failure[0]))
            context.failure = next(failures, context.failure)
            context.caught += ((flow(), e.CallFailed(context.id, self._slot, freeze_error(error))),)

    def _report(self) -> None:
        context, loop = self._context, self.loop
        if loop.orphaned:
            context.halt()
        thread, scope, control, progress = context.thread, loop.scope, loop.settings.control, loop.progress
        if progress.verdict == "done":
            self.values = scope.values
            if self._keeps_state:
                context.note(e.CallCompleted(context.id, self._slot, scope.values))
        elif progress.verdict == "failed" and loop.fatal is not None:
            context.halt(fatal=loop.fatal)
        elif progress.verdict == "failed" and progress.error is not None:
            self._note_failure(progress.error)
            raise progress.error
        elif (escape := loop.escape) is not None:
            raise escape
        elif progress.verdict == "paused":
            context.halt(_waits_for(thread, loop.path))
        elif control and control.drain_reason and control is not context.loop.settings.control:
            raise GraphDrained(control.drain_reason)
        else:
            loop.run.abort = loop.run.abort or progress.error
            context.halt()


def _missing_nodes(plan: Plan, thread: Thread, path: str) -> list[str]:
    index = thread.step_index
    if index and path in index.awake and index.nodes[route_to(path)].keys() <= plan.nodes.keys():
        return []
    return sorted({task.node for task in thread.scopes[path].tasks.values()} - plan.nodes.keys() - {START})


def _waits_for(thread: Thread, path: str) -> list[str]:
    """What the caller of a paused subgraph waits for. Doubts are named, as each call tries them once."""
    scope = thread.scopes[path]
    doubts = [wait for task in thread.awake(path) for wait in task.waits or () if wait in thread.unsettled]
    doubts += (doubt.id for doubt in thread.doubts(path))
    if scope.breakpoint and scope.breakpoint in thread.questions:
        return [scope.breakpoint, *doubts]
    return [step_id(path, scope.opened), *doubts] if scope.tasks else doubts
