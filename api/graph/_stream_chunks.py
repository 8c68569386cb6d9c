"""Which chunks a loop's events make, in LangGraph's order. They go out once the events are durable."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from foldline.config import config_of
from foldline.graph import _snapshots as snapshots
from foldline.graph._output_views import INTERRUPT, OutputView, interrupts_of, typed
from foldline.graph._streams import Chunk, Stream
from foldline.kernel.concurrency import Executor
from foldline.kernel.control import Interrupt
from foldline.kernel.driver import Context, LoopState
from foldline.kernel.model import FINISHED, START, Question, Scope, Task, Thread
from foldline.kernel.model import events as e
from foldline.kernel.plan import WHOLE, read, triggers
from foldline.kernel.values import Stored, thaw_error
from foldline.projections import checkpoints

Interrupts = tuple[Interrupt[Any], ...]


class ChunkWatcher:
    """Watches one loop, for its own reader and for those of outer graphs who asked for subgraphs."""

    def __init__(
        self, loop: LoopState, output_view: OutputView, own: Stream | None, outer: Sequence[Stream] = ()
    ) -> None:
        self._loop, self._output_view, self._own = loop, output_view, own
        self._all_keys = OutputView(loop.plan, loop.run.codec.for_readers(), loop.plan.whole)
        self.streams = [*outer, own] if own else list(outer)
        self._modes = frozenset[str]().union(*(stream.modes for stream in self.streams))
        self._tasks = not self._modes.isdisjoint(("tasks", "debug"))
        self._checkpoints = bool(loop.run.event_store and self._modes & {"checkpoints", "debug"})
        self._listeners = [stream.listener for stream in self.streams if stream.listener]
        self.live = own is not None and (own.live or loop.plan.bare not in (None, WHOLE))
        self.paces = self.live or bool(outer)
        self._has_input = self._entered = False
        self._step: int | None = None  # whose tasks have been announced
        self._paused: set[str] = set()  # tasks whose pause has been told
        self._answered: dict[str, Question] = {}  # by this call; the checkpoint that it starts from had them

    def child(self, loop: LoopState) -> "ChunkWatcher | None":
        outer = [stream for stream in self.streams if stream.subgraphs]
        if not outer:
            return None
        watcher = ChunkWatcher(
            loop, OutputView(loop.plan, loop.run.codec.for_readers(), loop.plan.output), None, outer
        )
        watcher._answered = self._answered
        return watcher

    # The reader

    def pending(self) -> bool:
        return self._own is not None and bool(self._own.chunks)

    async def deliver(self) -> None:
        if self._own:
            await self._own

    def listen(self, wake: Callable[[], None]) -> None:
        if self._own:
            self._own.wake = wake

    def abandon(self) -> None:
        if self._own:
            self._own.close()

    async def room(self, executor: Executor) -> None:
        for stream in self.streams:
            await stream.room(executor)

    # From the loop

    def entered(self) -> None:
        """A call without new input first shows where the thread stands."""
        run = self._loop.run
        thread = run.past or run.session.thread
        if not (self._entered or self._has_input) and self._loop.path in thread.scopes:
            self._values(thread.scopes[self._loop.path].values)
            if thread is not run.past:
                self._checkpoint(thread)
        self._entered = True

    def stepping(self) -> None:
        scope = self._loop.scope
        if self._step == scope.opened:
            return
        self._step = scope.opened
        if len(scope.tasks) == 1 and not self._tasks:  # it is about to run, so nothing of it is known
            return
        tasks = [task for task in scope.tasks.values() if task.node != START]
        tasks.sort(key=lambda task: task.sent is None)
        for task in tasks if self._tasks else ():
            self._started(scope, task)
        for task in tasks:
            if task.state in ("done", "handled"):
                self._update(task, cached=True)

    def committed(
        self, events: Sequence[e.Event], ended: Scope | None, answered: Sequence[Question] = ()
    ) -> None:
        thread = self._loop.run.session.thread
        for question in answered:
            self._answered[question.asked.id] = question
        scope = ended or thread.scopes.get(self._loop.path)
        for event in events:
            if scope and (tell := _TOLD.get(type(event))):
                tell(self, thread, scope, event)

    def left(self) -> None:
        run = self._loop.run
        thread = run.session.thread
        scope = thread.scopes.get(self._loop.path)
        if not thread.questions or scope is None or run.past or self._loop.progress.error:
            return
        for task in scope.tasks.values():
            if task.waits and task.id not in self._paused:
                self._pause(thread, scope, task)
        if self._loop.parent is not None:
            return
        if scope.preview is not None and self._output_view.sees(scope.tasks.values()):
            self._values(scope.current)
        if any(question.asked.kind == "breakpoint" for question in thread.questions.values()):
            stop = (
                [thread.questions[scope.breakpoint]]
                if scope.breakpoint in thread.questions and scope.breakpoint
                else []
            )
            self._interrupted(scope, interrupts_of(stop, run.codec.for_readers()))

    # Of its events. The thread is as the whole commit has left it, and the scope has the step that ended.

    def _took_input(self, thread: Thread, scope: Scope, event: e.Event) -> None:
        self._has_input = True
        self._checkpoint(replace(thread, scopes={**thread.scopes, self._loop.path: scope}))

    def _step_ended(self, thread: Thread, scope: Scope, event: e.Event) -> None:
        if "values" in self._modes and self._output_view.sees(scope.tasks.values()):
            self._values(thread.scopes[self._loop.path].values)
        if self._checkpoints:
            self._checkpoint(thread)

    def _task_ended(self, thread: Thread, scope: Scope, event: Any) -> None:
        task = scope.tasks[event.task]
        if task.node == START:
            return
        if type(event) is e.NodePaused:
            self._pause(thread, scope, task)
        elif type(event) is e.NodeFailed:
            if event.then == "fail":
                self._result(task.id, self._name(task), error=thaw_error(event.error))
        elif task.state in FINISHED:
            self._finished(scope, task)

    # From its tasks

    def began(self, context: Context, input: Any) -> None:
        for listener in self._listeners:
            listener.given(input)

    def produced(self, context: Context, result: Any) -> None:
        for listener in self._listeners:
            listener.produced(result, lambda: config_of(context)["metadata"])

    def custom(self, context: Context, chunk: Any) -> None:
        for stream in self.streams:
            if "custom" in stream.modes:
                stream.say(Chunk(self._loop.path, "custom", chunk))

    def called(self, context: Context, name: str, input: Any) -> None:
        self.began(context, input)
        start = {"id": context.id, "name": name, "input": input, "triggers": ("__pregel_push",)}
        self._traced("task", lambda stream: start)

    def returned(self, context: Context, name: str, result: Any, error: BaseException | None) -> None:
        if error is None:
            self.produced(context, result)
            self._put("updates", lambda stream: {name: result})
        self._result(context.id, name, {} if error else {"__return__": result}, error)

    # The chunks

    def _put(self, mode: str, make: Callable[[Stream], Any]) -> None:
        for stream in self.streams:
            if mode in stream.modes:
                stream.put(Chunk(self._loop.path, mode, make(stream)))

    def _traced(self, kind: str, make: Callable[[Stream], Any], scope: Scope | None = None) -> None:
        """The mode "debug" wraps the chunks of two others."""

        def wrapped(stream: Stream) -> dict[str, Any]:
            step = (scope or self._loop.scope).step + (kind != "checkpoint")
            return {
                "step": step,
                "timestamp": datetime.now(UTC).isoformat(),
                "type": kind,
                "payload": make(stream),
            }

        self._put("checkpoints" if kind == "checkpoint" else "tasks", make)
        self._put("debug", wrapped)

    def _values(self, values: dict[str, Stored], interrupts: Interrupts = ()) -> None:
        output_view = self._output_view
        for stream in self.streams:
            if "values" in stream.modes:
                data = output_view.values(values)
                if stream.v2:
                    data = output_view.typed(data, self._loop.plan.output)
                elif interrupts:
                    data = output_view.with_interrupts(data, interrupts)
                stream.put(Chunk(self._loop.path, "values", data, interrupts))

    def _name(self, task: Task) -> str:
        node = self._loop.plan.nodes[task.node]
        return node.handler.name if node.handler and task.state in ("handling", "handled") else node.name

    def _started(self, scope: Scope, task: Task) -> None:
        loop = self._loop
        plan, codec, config = loop.plan, loop.run.codec.for_readers(), loop.settings.config
        node = plan.nodes[task.node]
        schema = node.action.view if node.action else plan.state
        view = replace(schema, reads=None, build=None)
        given = {**(config.get("metadata") or {}), **node.metadata}
        metadata = {k: v for k, v in given.items() if k != "thread_id" and not k.startswith("langgraph_")}
        metadata |= {"tags": list(config["tags"])} if config.get("tags") else {}

        def start(stream: Stream) -> dict[str, Any]:
            if task.sent:
                input = codec.thaw(task.sent.arg)
            else:
                input = typed(read(plan, codec, view, scope.values, loop.steps_left), schema)
            chunk = {"id": task.id, "name": node.name, "input": input, "triggers": triggers(plan, node, task)}
            return chunk | {"metadata": metadata} if metadata else chunk

        self._traced("task", start)

    def _update(self, task: Task, *, cached: bool) -> None:
        note = {"__metadata__": {"cached": True}} if cached else {}
        self._put("updates", lambda stream: {self._name(task): self._output_view.update(task.writes), **note})

    def _finished(self, scope: Scope, task: Task) -> None:
        cached = task.id in self._loop.cached
        if self._tasks and task.state == "handled":
            self._result(task.id, task.node, error=thaw_error(task.error), scope=scope)
        self._update(task, cached=cached)
        if self._tasks and not cached:
            self._result(task.id, self._name(task), self._all_keys.by_key(task.writes), scope=scope)

    def _result(
        self,
        id: str,
        name: str,
        result: Any = None,
        error: BaseException | None = None,
        asked: Interrupts = (),
        scope: Scope | None = None,
    ) -> None:
        chunk = {"id": id, "name": name, "error": error, "result": result or {}}
        self._traced("task_result", lambda stream: chunk | {"interrupts": [*map(_plain, asked)]}, scope)

    def _pause(self, thread: Thread, scope: Scope, task: Task) -> None:
        self._paused.add(task.id)
        if interrupts := interrupts_of(thread.asked_by(task), self._loop.run.codec.for_readers()):
            self._interrupted(scope, interrupts)
            self._result(task.id, self._name(task), asked=interrupts)

    def _interrupted(self, scope: Scope, interrupts: Interrupts) -> None:
        self._put("updates", lambda stream: {INTERRUPT: interrupts})
        if interrupts:
            self._values(scope.values, interrupts)

    def _checkpoint(self, thread: Thread) -> None:
        loop = self._loop
        if not self._checkpoints:
            return
        checkpoint = checkpoints.latest(thread, loop.path, preview=False)
        assert checkpoint is not None
        if self._answered:
            asked = thread.questions | self._answered
            for task in checkpoint.tasks.values():
                waits = dict.fromkeys(thread.expanded(task.waits or ()))
                checkpoint.questions[task.id] = [asked[wait] for wait in waits if wait in asked]

        def payload(stream: Stream) -> dict[str, Any]:
            snapshot = snapshots.snapshot_of(loop.plan, thread.id, checkpoint, by_name=True)
            names, values = [task.name for task in snapshot.tasks], snapshot.values
            if stream.v2 and START not in names:
                values = self._all_keys.typed(values, loop.plan.state)
            return {
                "config": snapshot.config,
                "parent_config": snapshot.parent_config,
                "values": values,
                "metadata": snapshot.metadata,
                "next": names,
                "tasks": [_summary(task) for task in snapshot.tasks],
            }

        self._traced("checkpoint", payload, thread.scopes[loop.path])


_TOLD = {
    **dict.fromkeys((e.RunStarted, e.SubgraphStarted), ChunkWatcher._took_input),
    **dict.fromkeys((e.NodeCompleted, e.NodeRouted, e.NodePaused, e.NodeFailed), ChunkWatcher._task_ended),
    e.StepEnded: ChunkWatcher._step_ended,
}


def _plain(interrupt: Interrupt[Any]) -> dict[str, Any]:
    return {"value": interrupt.value, "id": interrupt.id, "response_schema": interrupt.response_schema}


def _summary(task: snapshots.PregelTask) -> dict[str, Any]:
    result = {"result": task.result} if task.result and task.name != START else {}
    outcome = (
        {"error": task.error} if task.error else result | {"interrupts": (*map(_plain, task.interrupts),)}
    )
    return {"id": task.id, "name": task.name, **outcome, "state": task.state}
