"""Would today's code find the records of a thread's open step?

Only tasks that have records run, and only until they have come to all of them. No effect is called,
and no subtask that has not been started before.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from foldline.deploys._offline import OfflineRun
from foldline.kernel.concurrency import Executor, flow
from foldline.kernel.driver import GRACE, Context, Loop, Settings, has_concurrent_flows, next_pause
from foldline.kernel.errors import EffectConflict, FoldlineError
from foldline.kernel.log import EventStore
from foldline.kernel.model import (
    FINISHED,
    ROOT,
    Thread,
    call_id,
    close_question,
    enclosing,
    node_of,
    path_of,
    sends_of,
    task_of,
)
from foldline.kernel.model import events as e
from foldline.kernel.plan import Plan
from foldline.kernel.values import plain


class _Enough(FoldlineError):
    """The node has met all of its records, or has come to a call that is surely new."""


def mismatches(event_store: EventStore, plan: Plan, settings: Settings, thread: Thread) -> list[str]:
    """It changes the thread that it is given."""
    run = _DryRun(event_store, plan, settings, thread)
    while run.remaining():  # a loop starts no more tasks once one has ended in this way
        run.perform()
    run.session.close()
    return list(dict.fromkeys(run.problems))


class _DryRun(OfflineRun):
    def __init__(self, event_store: EventStore, plan: Plan, settings: Settings, thread: Thread) -> None:
        self.problems: list[str] = []
        self.unmet: dict[str, set[str]] = {}  # by task of the outermost graph
        self._gathering: set[str] = set()  # those among them whose calls and questions have no fixed order
        self._failed_before = {
            task.id: task.error for scope in thread.scopes.values() for task in scope.tasks.values()
        }
        for context, record in _records(thread):
            self.unmet.setdefault(_outermost(thread, context), set()).add(record)
        thread.step_index = None
        for scope in thread.scopes.values():
            close_question(thread, scope.breakpoint or "")
            for task in scope.tasks.values():
                if task.state not in FINISHED and _outermost(thread, task.id) not in self.unmet:
                    task.state, task.writes = "skipped", None
        for call in thread.unsettled:  # so that nothing is tried about a doubt
            if thread.effects[call].unknown:
                thread.effects[call] = replace(thread.effects[call], dispute="unsettled")
        super().__init__(event_store, plan, settings, thread)
        self.revisits = True
        self._left = len(thread.scopes[ROOT].tasks) + 1

    def remaining(self) -> bool:
        """Prepares another pass, if there are tasks left to run and the last pass has ended some."""
        loop, before = self.loop, self._left
        self._left = sum(task.state not in FINISHED for task in loop.scope.tasks.values())
        self.loop = Loop(self, loop.plan, ROOT, loop.settings, loop.executor)
        self.loop.set_limit(loop.scope.step, "input")
        return 0 < self._left < before and not self.control.drain_requested

    def met(self, context: Context, record: str) -> None:
        thread = context.thread
        unmet = self.unmet.get(task := _outermost(thread, context.id), set())
        if flow() != context.flow:
            self._gathering.add(task)
        unmet.discard(record)
        if record in thread.results:
            unmet.difference_update(thread.under.get(record, ()))
        elif inner := next((scope for scope in thread.scopes.values() if scope.call == record), None):
            to_run = (task.id for task in inner.tasks.values() if task.state not in FINISHED)
            ahead = {id for task in to_run for id in thread.under.get(task, ())}
            unmet.difference_update({*thread.under.get(record, ())} - ahead)
        if not unmet:
            context.halt(fatal=_Enough())

    async def stopping_at_call(self, context: Context, executor: Executor) -> None:
        """That ends the node, but concurrent calls may yet come to their records or to a conflict."""
        assert self.event_store is not None
        thread, callers, waited = context.thread, context.lineage(), 0.0
        unmet = self.unmet.get(_outermost(thread, context.id), set())
        # Its callers ask their questions after this call, or else in no fixed order.
        later = {
            id
            for scope in [*thread.scopes.values()]
            for each in callers
            for id in [*scope.asked.get(each.id, ())]
        }
        while (
            unmet - later
            and not context.cancelled
            and waited < GRACE + 1
            and has_concurrent_flows(context, callers[-1])
        ):
            await executor.sleep(self.event_store.clock, pause := next_pause(waited))
            waited += pause

    def starting(self, context: Context, kind: str, name: str) -> None:
        """A new subtask runs only while there are effects that a deploy may have moved into it."""
        unmet = self.unmet.get(_outermost(context.thread, context.id), set())
        if kind != "task" or (context.is_new and unmet.isdisjoint(context.thread.effects)):
            context.halt(fatal=_Enough())

    def play(self, thread: Thread, event: e.Event) -> Iterator[e.Event]:
        if isinstance(event, e.EffectIntended):
            raise _Enough
        if isinstance(event, e.NodeFailed) and event.then == "retry":
            yield replace(event, escaped=None)
        elif isinstance(event, e.NodeFailed) and path_of(event.task):  # the subgraph's caller may catch it
            yield replace(event, then="fail", escaped=None)
        elif isinstance(event, e.NodeFailed):
            kind, before = event.error["type"], self._failed_before.get(event.task)
            # A failure that the node had already is not this code's doing, unless no retry can end it.
            is_old = before and before["type"] == kind != EffectConflict.__name__
            if kind != _Enough.__name__ and not is_old:
                problem = f"{event.error['type']}: {event.error['message']}"
                self.problems.append(f"node {node_of(event.task)} would fail with {problem}")
            yield e.NodeSkipped(event.task)
        elif isinstance(event, e.Interrupted):
            in_order = _outermost(thread, event.task) not in self._gathering  # else it may only be early
            if event.replaces and event.id not in thread.questions and in_order:
                self.problems.append(
                    f"node {node_of(event.task)} would ask a changed question, {plain(event.value)!r:.200}, "
                    "and could not use an answer to the earlier one"
                )
            yield event
        elif not isinstance(event, e.RunAborted | e.RunFailed):
            yield event


def _records(thread: Thread) -> Iterator[tuple[str, str]]:
    """What the tasks that will run again have logged, each with its context."""
    for scope in thread.scopes.values():
        owned = {id for task in scope.tasks for id in thread.under.get(task, ())}
        for task in scope.tasks.values():
            if task.state not in FINISHED:
                dropped = (id for id in thread.under.get(sends_of(task.id), ()) if id not in owned)
                for effect in map(thread.effects.__getitem__, [*thread.under.get(task.id, ()), *dropped]):
                    if effect.state != "void" and not effect.copy:
                        yield task.id, effect.id
    for child in thread.children.values():
        if _will_run(thread, child.spawned.task):
            yield child.spawned.task, call_id(child.spawned.task, child.spawned.slot)
    for context, slots in thread.calls.items():
        if _will_run(thread, context):
            yield from ((context, call_id(context, slot)) for slot in slots)
    for call, result in thread.results.items():
        if _will_run(thread, result.task):
            yield result.task, call
    for scope in thread.scopes.values():
        for context, asked in scope.asked.items():
            for id in asked if _will_run(thread, context) else ():
                if id in thread.questions or (id in thread.answers and not thread.answers[id].unused):
                    yield context, id


def _will_run(thread: Thread, context: str) -> bool:
    scope = thread.scopes.get(path_of(context))
    task = scope.tasks.get(task_of(context)) if scope else None
    return (
        task is not None
        and task.state not in FINISHED
        and thread.results.keys().isdisjoint(enclosing(context))
    )


def _outermost(thread: Thread, context: str) -> str:
    while (path := path_of(context)) != ROOT and path in thread.scopes:
        context = thread.scopes[path].call
    return task_of(context)
