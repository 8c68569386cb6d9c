"""Running today's code over one segment of the past, with the log's records in place of the world.

A call's intent is committed before the call is made, and `play` refuses every intent.
"""

from collections import ChainMap, defaultdict, deque
from collections.abc import Iterator
from typing import cast

from msgspec.structs import asdict, replace

from foldline.deploys._offline import OfflineRun
from foldline.deploys._segments import Asked, Outcomes, Segment
from foldline.graph._nesting import plan_at
from foldline.kernel.decide import same_question
from foldline.kernel.driver import Context, Settings
from foldline.kernel.errors import EffectConflict, FoldlineError
from foldline.kernel.log import EventStore
from foldline.kernel.model import FINISHED, ROOT, Effect, Thread, call_id, name_of, node_of, path_of, task_of
from foldline.kernel.model import events as e
from foldline.kernel.plan import Plan
from foldline.kernel.values import Stored

Divergence = tuple[str, str, Stored, Stored]
"""A task, what it does otherwise than the log says, the logged value and today's."""


class _Diverged(FoldlineError):
    pass


class Replayer(OfflineRun):
    replays_the_past = True
    divergence: Divergence | None = None  # the first that cannot wait for a task's outcome

    def __init__(self, event_store: EventStore, plan: Plan, settings: Settings, segment: Segment) -> None:
        super().__init__(event_store, plan, settings, _stage(segment))
        self.segment, self.outcomes = segment, Outcomes()
        self.loop.set_limit(
            self.loop.scope.step - min(segment.steps_made, settings.recursion_limit - 1), "input"
        )
        self.unasked: dict[str, deque[Asked]] = defaultdict(deque)
        for asked in segment.questions.values():
            self.unasked[asked.question.task].append(asked)
        self.reached: set[str] = set()
        self._nodes = {(path_of(id), node_of(id)) for id in segment.outcomes.tasks}

    def met(self, context: Context, record: str) -> None:
        """A signal is handed over only at the call that received it then."""
        self.reached.add(record)
        if record in self.segment.received:
            holder, slot, signal = self.segment.received[record]
            context.thread.received.setdefault(holder, {})[slot] = signal

    def folded(self, thread: Thread, event: e.Event) -> None:
        self.outcomes.see(thread, event)

    def play(self, thread: Thread, event: e.Event) -> Iterator[e.Event]:
        if isinstance(event, e.EffectIntended):
            raise self._unrecorded(event)
        if isinstance(event, e.NodeFailed):
            yield replace(event, escaped=None)
        elif isinstance(event, e.StepEnded):
            yield replace(event, next=[self._as_logged(event.path, node) for node in event.next])
            logged = self.segment.outcomes.tasks
            for id in list(thread.scopes[event.path].tasks):  # the loser of a race loses it again
                if id in logged and logged[id].state == "skipped":
                    yield e.NodeSkipped(id)
        elif isinstance(event, e.Interrupted):
            if event.id not in thread.questions:
                yield event
                yield from self._reply(event)
        elif isinstance(event, e.ChildSpawned):
            self._diverge(event.task, f"spawns {event.graph}, and did not then", None, None)
            yield event
        elif not isinstance(event, e.EffectEvent | e.RunAborted):
            yield event

    def _as_logged(self, path: str, node: str) -> str:
        """A renamed node of a subgraph must run under the name that its records have."""
        plan = plan_at(self.loop.plan, path, [node]) if path else None
        if plan is None or (path, node) in self._nodes:
            return node
        names = (name for name, known in plan.nodes.items() if known.name == node)
        return next((name for name in names if (path, name) in self._nodes), node)

    def _reply(self, question: e.Interrupted) -> Iterator[e.Event]:
        if question.kind == "breakpoint":  # a subgraph brings its own
            yield e.Resumed(question.task, question.id)
            return
        if question.kind in ("signal", "child"):
            if call_id(question.task, question.key or "") in self.segment.missed:
                yield e.InterruptExpired(question.task, question.id)
            return
        line = self.unasked[question.task]
        if equal := next((each for each in line if same_question(each.question, question)), None):
            line.remove(equal)
            line.appendleft(equal)
        while not equal and len(line) > 1 and (line[0].reply is None or line[0].unused):  # it was replaced
            line.popleft()
        if not line:
            what = "sleeps" if question.kind == "sleep" else "asks a question"
            self._diverge(question.task, f"{what}, and did not then", None, question.value)
            return
        asked = line.popleft()
        logged = asked.question
        if (logged.kind, logged.name) != (question.kind, question.name):
            names = (each.name or each.kind for each in (logged, question))
            self._diverge(question.task, "pauses for something else", *names)
        elif asked.segment is self.segment and logged.policy != question.policy:
            policies = (each.policy and asdict(each.policy) for each in (logged, question))
            self._diverge(question.task, "asks under another policy", *policies)
        elif asked.segment is self.segment and logged.kind == "question" and not equal:
            self._diverge(question.task, "asks another question", logged.value, question.value)
        elif asked.reply is not None:
            for event in (*asked.votes, asked.reply):
                yield replace(event, id=question.id, task=question.task)

    def _unrecorded(self, intent: e.EffectIntended) -> FoldlineError:
        ended = self.segment.outcomes.tasks.get(task_of(intent.task))
        if intent.business and ended and ended.error and ended.error["type"] == EffectConflict.__name__:
            return EffectConflict(ended.error["message"])  # the key was refused, which leaves no other record
        name, ledger = name_of(intent.slot), self.segment.thread
        calls = ledger.under.get(intent.task, ())
        others = [ledger.effects[id] for id in calls if id not in self.policies]
        if logged := next((effect for effect in others if effect.name == name), None):
            return self._diverge(
                intent.task, f"calls effect {name} with other arguments", logged.args, intent.args
            )
        return self._diverge(
            intent.task, f"calls effect {name}, of which the log has no result", None, intent.args
        )

    def starting(self, context: Context, kind: str, name: str) -> None:
        if kind != "task" or context.id not in self.segment.started:
            what = f"calls {kind} {name}, of which the log has no result for these arguments"
            context.halt(fatal=self._diverge(context.task.id, what, None, None))

    def _diverge(self, task: str, what: str, logged: Stored, now: Stored) -> _Diverged:
        self.divergence = self.divergence or (task, what, logged, now)
        return _Diverged(what)


def _stage(segment: Segment) -> Thread:
    """The thread as the segment began, already holding what the segment went on to record."""
    ledger = segment.thread
    for task in segment.scopes[ROOT].tasks.values():
        if task.id not in segment.outcomes.tasks and task.state not in FINISHED:
            task.state, task.writes = "skipped", None
        elif task.id in segment.outcomes.tasks and segment.outcomes.tasks[task.id].state == "skipped":
            task.state = "skipped"
    tasks = segment.outcomes.tasks
    replayed = {id: _as_returned(ledger.effects[id]) for id in (*segment.effects, *ledger.unsettled)}
    return Thread(
        ledger.id,
        seed=ledger.seed,
        run=segment.run,
        request=segment.request,
        scopes=segment.scopes,
        checkpoints=segment.checkpoints,
        under=segment.under,
        starts=segment.starts,
        has_copies=ledger.has_copies,
        calls=segment.calls,
        children=segment.children.copy(),
        spawned={outer: [*ids] for outer, ids in ledger.spawned.items() if task_of(outer) in tasks},
        results=segment.results.copy(),
        recorded=cast(dict[str, Stored], ChainMap({}, ledger.recorded)),
        effects=cast(dict[str, Effect], ChainMap(replayed, ledger.effects)),
        unsettled={id: None for id in segment.effects if replayed[id].unknown},
    )


def _as_returned(effect: Effect) -> Effect:
    """The effect as its node met it, and so that nothing is tried about a doubt."""
    if effect.state == "compensated":
        return replace(effect, state="completed", dispute=None)
    if effect.state == "void" and effect.error is not None:
        return replace(effect, state="failed")
    return replace(effect, dispute="unsettled") if effect.unknown else effect
