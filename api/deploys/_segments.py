"""A thread's past, cut into segments that a replay can run again one by one.

A segment is one step of the outermost graph, or the part of one between two edits. Each begins
from the logged state, so edits, forks and earlier deploys never disturb the segments after them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import copy

from msgspec.structs import replace

from foldline.kernel.log import Moment
from foldline.kernel.model import ROOT, START, Scope, Task, Thread, call_id, path_of
from foldline.kernel.model import events as e

_SETTLING = (e.EffectCompleted, e.EffectFailed, e.EffectNotDone, e.DisputeClosed)


class Outcomes:
    """What each task came to: it finished, failed or paused. The log's and a replay's are kept alike."""

    def __init__(self) -> None:
        self.tasks: dict[str, Task] = {}  # in the order in which they came to it
        self.end: Scope | None = None  # the outermost graph after the step, if it ended
        self._waiters: dict[str, list[str]] = defaultdict(list)

    def see(self, thread: Thread, event: e.Event) -> None:
        if isinstance(event, e.NodeCompleted | e.NodeRouted | e.NodeFailed | e.NodePaused | e.NodeSkipped):
            task = copy(thread.scopes[path_of(event.task)].tasks[event.task])
            self.tasks.pop(task.id, None)
            if isinstance(event, e.NodeFailed):
                if event.then in ("fail", "rewrite"):
                    self.tasks[task.id] = replace(task, state="open", error=event.error)
            elif task.waits is not None:
                asked = (question.asked for question in thread.asked_by(task))
                if all(question.kind not in ("key", "breakpoint") for question in asked):  # else not its code
                    waits = [*thread.expanded(task.waits)]
                    self.tasks[task.id] = replace(task, error=None, waits=waits)
                    for wait in waits:
                        self._waiters[wait].append(task.id)
                    if not all(map(thread.is_open, waits)):
                        del self.tasks[task.id]
            elif task.state != "wrote":
                self.tasks[task.id] = replace(task, error=None)
        elif isinstance(event, e.Resumed | e.InterruptExpired):
            self._wake(event.id)
        elif isinstance(event, e.SignalReceived):
            self._wake(event.wait or "")
        elif isinstance(event, e.ChildEnded):  # a task that failed with it may now succeed
            for id, question in thread.questions.items():
                if question.asked.kind == "child" and not thread.is_open(id):
                    self._wake(id)
            self.tasks = {
                id: t for id, t in self.tasks.items() if (t.error or {}).get("type") != "ThreadFailed"
            }
        elif isinstance(event, _SETTLING):
            self._wake(call_id(event.task, event.slot))
        elif isinstance(event, e.Claimed) and thread.undo is None:  # failed tasks run again
            self.tasks = {id: task for id, task in self.tasks.items() if task.error is None}
        elif isinstance(event, e.StepEnded) and event.path == ROOT:
            self.end = copy(thread.scopes[ROOT])

    def _wake(self, wait: str) -> None:
        for id in self._waiters.pop(wait, ()):
            if id in self.tasks and wait in (self.tasks[id].waits or ()):
                del self.tasks[id]


class Asked:
    """A question and what became of it."""

    reply: e.Resumed | e.InterruptExpired | None = None
    unused = False

    def __init__(self, question: e.Interrupted, segment: "Segment") -> None:
        self.question = question
        self.votes: list[e.Voted] = []
        self.segment = segment  # in which the question was last put


class Segment:
    """Valid until the next is asked for, since it shares the ledger with the fold."""

    def __init__(self, thread: Thread, before: "Segment | None", steps_made: int) -> None:
        """`before` is the earlier part of the same step."""
        self.thread = thread
        self.run, self.request, self.config = thread.run, thread.request or thread.id, thread.config
        self.graph = thread.graph
        self.steps_made = steps_made  # by the call that made this one
        self.scopes = {path: _unpaused(scope) for path, scope in thread.scopes.items()}
        self.checkpoints = thread.checkpoints
        is_redone = not thread.under.keys().isdisjoint(thread.scopes[ROOT].tasks)
        self.under = (
            {outer: [*calls] for outer, calls in thread.under.items()} if is_redone and not before else {}
        )
        self.starts = thread.starts.copy() if self.under else {}
        self.outcomes = Outcomes()
        self.effects: dict[str, None] = {}  # those with an event in this segment
        self.questions: dict[str, Asked] = before.questions if before else {}
        self.started: set[str] = before.started if before else set()
        self.calls = {context: slots.copy() for context, slots in thread.calls.items()}
        self.results = thread.results.copy()
        self.received: dict[str, tuple[str, str, e.Signal]] = {  # by call, with its context and slot
            call_id(context, slot): (context, slot, signal)
            for context, held in thread.received.items()
            for slot, signal in held.items()
        }
        self.receives: dict[str, str] = before.receives if before else {}  # the call of each signal's wait
        self.missed: set[str] = before.missed if before else set()  # calls whose deadline came first
        self.spawns: list[e.ChildSpawned] = []
        self.children = thread.children.copy()  # a cancel changes the thread's own

    def see(self, thread: Thread, event: e.Event) -> None:
        self.outcomes.see(thread, event)
        if isinstance(event, e.SignalReceived):
            signal = thread.received[event.task][event.slot]
            self.received[call_id(event.task, event.slot)] = event.task, event.slot, signal
        elif isinstance(event, e.SignalReturned):
            self.received.pop(call_id(event.task, event.slot), None)
        elif isinstance(event, e.Interrupted) and event.kind == "signal":
            self.receives[event.id] = call_id(event.task, event.key or "")
        elif isinstance(event, e.InterruptExpired) and event.id in self.receives:
            self.missed.add(self.receives[event.id])
        elif isinstance(event, e.ChildSpawned | e.ChildEnded):
            self.children[event.thread] = thread.children[event.thread]
            self.spawns += [event] if isinstance(event, e.ChildSpawned) else []
        elif isinstance(event, e.EffectEvent):
            self.effects[call_id(event.task, event.slot)] = None
        elif isinstance(event, e.Interrupted) and event.kind in ("question", "sleep"):
            asked = self.questions.setdefault(event.id, Asked(event, self))
            asked.question, asked.segment = event, self
        elif isinstance(event, e.Resumed | e.InterruptExpired) and event.id in self.questions:
            self.questions[event.id].reply = event
        elif isinstance(event, e.Voted) and event.id in self.questions:
            self.questions[event.id].votes.append(event)
        elif isinstance(event, e.AnswerUnused | e.AnswerUsed) and event.id in self.questions:
            self.questions[event.id].unused = isinstance(event, e.AnswerUnused)
        elif isinstance(event, e.CallStarted):
            self.started.add(call_id(event.task, event.slot))
        elif isinstance(
            event, e.CallCompleted | e.CallFailed | e.CallDelivered
        ) and not event.slot.startswith("graph#"):
            # A subgraph's result is left out, so that it runs again.
            call = call_id(event.task, event.slot)
            self.results[call] = thread.results[call]


def _unpaused(scope: Scope) -> Scope:
    tasks = {id: replace(task, waits=None, waited=None, failures=0) for id, task in scope.tasks.items()}
    return replace(
        scope,
        tasks=tasks,
        visits=scope.visits.copy(),
        children=scope.children.copy(),
        breakpoint=None,
        asked={},
    )


def segments(moments: Iterable[Moment]) -> Iterator[Segment]:
    segment, steps_made = None, 0
    for thread, _, event in moments:
        if segment is not None:
            segment.see(thread, event)
        ends_step = isinstance(event, e.StepEnded) and event.path == ROOT
        if isinstance(event, e.Claimed):
            steps_made = 0
            if segment is not None:
                segment.steps_made = 0
        elif ends_step or isinstance(event, e.RunStarted | e.Forked | e.StateUpdated | e.RunCancelled):
            if segment is not None:
                yield segment
            steps_made += ends_step and thread.scopes[ROOT].last != [START]
            goes_on = isinstance(event, e.StateUpdated) and (event.next is None or event.path != ROOT)
            segment = Segment(thread, segment if goes_on else None, steps_made)
    if segment is not None:
        yield segment
