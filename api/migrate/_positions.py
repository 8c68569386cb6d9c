"""Where a LangGraph thread stands: its state and its open step, down through its subgraphs."""

from dataclasses import dataclass, field
from typing import Any

from foldline.graph._nesting import plan_at
from foldline.kernel.control import Command, Send
from foldline.kernel.model import START, hashed
from foldline.kernel.plan import Plan
from foldline.migrate._channels import SENDS, TRIGGER, Channels, Scheduled, is_entrypoint, key_of, reduced
from foldline.migrate._decoding import Decoder, NotImportable, Question
from foldline.migrate._savers import Checkpoint, Saver, Write

_CALLER = "00000000-0000-0000-0000-000000000000"
"""The task id of what a `Command` given as input wrote."""

_INTERRUPT, _RESUME, _ERROR = "__interrupt__", "__resume__", "__error__"
_UNFINISHED = {_INTERRUPT, _RESUME, _ERROR, "__error_source_node__"}
_NO_DATA = {*_UNFINISHED, "__no_writes__", "__snapshot_bumps__"}


@dataclass
class OpenTask:
    """With no result, question or unfinished subgraph, it waits for someone to continue the thread."""

    target: str | Send
    result: Command[Any] | None = None
    question: Question | None = None
    tool_call: dict[str, Any] | None = None  # the one that asks the question, in a ToolNode
    subgraph: "Position | None" = None


@dataclass
class Position:
    plan: Plan
    values: dict[str, Any]
    last: list[str]
    held: dict[str, list[str]]
    tasks: list[OpenTask] = field(default_factory=list)


class PositionReader:
    def __init__(self, saver: Saver, decoder: Decoder, thread_id: str) -> None:
        self._saver, self._decoder, self._thread_id = saver, decoder, thread_id
        self._latest = saver.latest(thread_id)
        if "" not in self._latest:
            raise NotImportable("the saver has no such thread")
        last = self._latest[""]
        self._pending = {ns: saver.writes(thread_id, ns, id) for ns, id in self._latest.items() if id >= last}
        self.revision = hashed(*sorted((ns, self._latest[ns], *w) for ns, w in self._pending.items()))
        """Changes whenever the thread does."""
        self.notes: list[str] = []
        self.lost: list[str] = []
        """Finished work that cannot be brought."""

    def read(self, plan: Plan) -> Position:
        if kept := sorted(ns for ns in self._latest if ns and ":" not in ns):
            raise NotImportable(f"its subgraph {kept[0]} keeps state between runs, which is not imported")
        try:
            return self._position(plan, "", self._checkpoint("", self._latest[""]))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise NotImportable(f"its checkpoint cannot be understood: {error!r:.200}") from error

    def _checkpoint(self, namespace: str, id: str) -> Checkpoint:
        checkpoint = self._saver.checkpoint(self._decoder, self._thread_id, namespace, id)
        if checkpoint is None:
            raise NotImportable(f"it needs its checkpoint {id}, which the saver no longer has")
        return checkpoint

    def _position(self, plan: Plan, namespace: str, checkpoint: Checkpoint) -> Position:
        channels = Channels(plan, namespace, checkpoint)
        scheduled, held = channels.next_step()
        writes: dict[str, list[Write]] = {}
        for write in self._saver.writes(self._thread_id, namespace, checkpoint.id):
            writes.setdefault(write.task, []).append(write)
        command = self._result(plan, writes.pop(_CALLER, []))
        values = channels.state() | self._delta_values(plan, namespace, checkpoint, channels)
        position = Position(plan, reduced(plan, values, command.update or ()), channels.last_nodes(), held)
        if START in channels.values and not is_entrypoint(plan):
            self.notes.append("its last input was saved but never run: send it again")
            return position
        if command.goto:
            raise NotImportable("it was cut off while it followed a Command(goto=): continue it in LangGraph")
        own = {task.id: writes.pop(task.id, []) for task in scheduled}
        subtasks = [write for each in writes.values() for write in each]
        position.tasks = [self._task(position, namespace, t, own[t.id], subtasks) for t in scheduled]
        others = len({write.task for write in subtasks if write.channel not in _UNFINISHED})
        if others and not all(task.result for task in position.tasks):
            self.lost.append(
                f"the results of {others} finished @task calls or error handlers cannot be brought"
            )
        return position

    def _delta_values(
        self, plan: Plan, ns: str, checkpoint: Checkpoint, channels: Channels
    ) -> dict[str, Any]:
        """A DeltaChannel stores its value only now and then. The writes of the steps since give the rest."""
        for key in checkpoint.metadata.get("counters_since_delta_snapshot") or ():
            if key in channels.versions and key not in plan.reducers:
                raise NotImportable(f"it has writes to {key!r}, for which graph {plan.name} has no reducer")
        open_keys = (plan.reducers.keys() & channels.versions.keys()) - channels.values.keys()
        values: dict[str, Any] = {}
        writes: list[Write] = []
        while open_keys and checkpoint.parent:
            checkpoint = self._checkpoint(ns, checkpoint.parent)
            step = self._saver.writes(self._thread_id, ns, checkpoint.id)
            writes[:0] = [write for write in step if write.channel in open_keys]
            stored = checkpoint.body["channel_values"]
            values |= {key: stored[key] for key in open_keys & stored.keys()}
            open_keys -= stored.keys()
        return reduced(plan, values, [(w.channel, self._decoder.decode(w.value)) for w in writes])

    def _result(self, plan: Plan, writes: list[Write]) -> Command[Any]:
        update: list[tuple[str, Any]] = []
        goto: list[str | Send] = []
        for _, channel, blob in writes:
            if channel == SENDS:
                goto.append(self._decoder.decode(blob))
            elif channel.startswith(TRIGGER):
                goto.append(channel.removeprefix(TRIGGER))
            elif channel not in _NO_DATA and (key := key_of(plan, channel)):
                update.append((key, self._decoder.decode(blob)))
        return Command(update=update, goto=goto)

    def _task(
        self, position: Position, namespace: str, task: Scheduled, writes: list[Write], subtasks: list[Write]
    ) -> OpenTask:
        plan, node = position.plan, task.node
        if any(write.channel not in _UNFINISHED for write in writes):
            return OpenTask(task.target, result=self._result(plan, writes))
        lost_before = len(self.lost)
        subgraph = self._subgraph(plan, node, "|".join(filter(None, (namespace, f"{node}:{task.id}"))))
        if subgraph and subgraph.tasks:
            if plan.nodes[node].subgraph is None:
                self.notes.append(f"node {node} repeats any call or question that precedes its subgraph")
            return OpenTask(task.target, subgraph=subgraph)
        signals = {write.channel: self._decoder.decode(write.value) for write in writes}
        calls = _tool_calls(plan, node, task.target.arg if isinstance(task.target, Send) else position.values)
        if _ERROR in signals:
            how = f"failed with {signals[_ERROR]!s:.200}"
        elif _INTERRUPT not in signals:
            how = "had not finished"
        elif _RESUME in signals or (not namespace and _was_answered(self._pending[""])):
            how = "had been given an answer, and will ask for it again"
        elif len(calls) > 1 or len(self.lost) > lost_before or _asked_by(subtasks, writes):
            how = "has a question from one of its tools, tasks or subgraphs, and will ask it again"
        else:
            note = f"node {node} runs from its top once answered, repeating any call before its question"
            if _was_answered(self._pending[""]):  # the saver does not say which subgraph's question that was
                note += ", or after it if LangGraph died while it acted on an answer to this very question"
            self.notes.append(note)
            return OpenTask(task.target, None, signals[_INTERRUPT][0], next(iter(calls), None), subgraph)
        self.notes.append(
            f"node {node} {how}. It waits at a breakpoint, and then runs from its top, "
            "repeating any call that it had made"
        )
        return OpenTask(task.target, subgraph=subgraph)

    def _subgraph(self, plan: Plan, node: str, namespace: str) -> Position | None:
        """A task's first subgraph has the task's namespace. Any other is in a namespace below it."""
        below = (ns.removeprefix(f"{namespace}|") for ns in self._latest if ns.startswith(f"{namespace}|"))
        calls = {rest.partition("|")[0] for rest in below}
        if namespace not in self._latest and not calls:
            return None
        inner = None
        if namespace in self._latest and not any(call.isdigit() for call in calls):
            checkpoint = self._checkpoint(namespace, self._latest[namespace])
            if checkpoint.parent is None and START in checkpoint.body["channel_values"]:
                return None  # none of it had run
            ran = [name for name in checkpoint.body["versions_seen"] if not name.startswith("__")]
            inner = plan_at(plan, f"{node}:", ran)
        if inner is None:
            self.lost.append(f"the progress of the subgraphs that node {node} calls cannot be brought")
            return None
        return self._position(inner, namespace, checkpoint)


def _was_answered(writes: list[Write]) -> bool:
    """A saver keeps a question until its node ends, also if the process died after the answer."""
    return any((write.task, write.channel) == (_CALLER, _RESUME) for write in writes)


def _asked_by(subtasks: list[Write], writes: list[Write]) -> bool:
    """A question from a @task is stored for the task and for its node alike."""
    questions = [write.value for write in writes if write.channel == _INTERRUPT]
    return any(write.channel == _INTERRUPT and write.value in questions for write in subtasks)


def _tool_calls(plan: Plan, node: str, input: Any) -> list[dict[str, Any]]:
    """Those that the node runs, if it is a ToolNode."""
    tools = plan.nodes[node].source
    if not hasattr(tools, "tools_by_name"):
        return []
    if isinstance(input, list) and isinstance(input[-1], dict):
        return input
    if "tool_call" in input:
        return [input["tool_call"]]
    return list(tools._calls_in(input))
