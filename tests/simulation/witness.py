"""The invariants. The witness folds each commit as it is stored, and hears of each call and reply."""

from collections import Counter, defaultdict

import msgspec

from foldline.kernel.log.commits import Envelope
from foldline.kernel.log.listing import head_of
from foldline.kernel.log.port import Commit
from foldline.kernel.model import events as e
from foldline.kernel.model.index import whole_index
from foldline.kernel.model.thread import Thread
from foldline.kernel.values import thaw

_OWNERS_ONLY = (e.NodeCompleted, e.NodeFailed, e.StepEnded, e.EffectIntended, e.Interrupted, e.RunCompleted)
_ENVELOPE = Envelope()


class Violation(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


class Witness:
    violation = None
    exhausted = False  # faults used up the attempts of an effect

    def __init__(self, world):
        self.world = world
        self.threads = {}
        self._note = world.clock.note
        self.counts = Counter()  # of events
        self.undone = set()  # (thread, run)
        self.erased = set()
        self.completed = {}  # keys, in the order in which their results were logged
        self._folds = {}
        self._unsent = defaultdict(list)  # per key, the runs whose intents no call has used
        self._intents = defaultdict(set)  # per key, the processes that have yet to send theirs
        self._landings = []
        self._misjudged = Counter()  # per key, how often a person wrongly said NOT_DONE
        self._disputed = set()
        self._done = set()
        self._receivers = defaultdict(list)  # per key, the processes that were given a receipt
        self._outputs = {}
        self.forget_answers()

    def fail(self, invariant, detail, cause=None):
        """Never raised here, where the kernel or a node could catch it."""
        if self.violation is None:
            self.violation = Violation(invariant, detail)
            self.violation.__cause__ = cause

    # Commits

    def stored(self, append, machine):
        head = append.head
        thread = self.threads.setdefault(head.thread_id, Thread(head.thread_id))
        if head.position != thread.position + 1:
            return self.fail("one writer", f"commit {head.position} was stored after {thread.position}")
        commit = Commit(thread.id, head.position, head.hash, append.body)
        for _, batch, index in _ENVELOPE.replay(thread, [commit]):
            self._saw(thread, batch.events[index], machine)
        self._folds[thread.id, thread.position] = msgspec.msgpack.encode(thread)
        if head != head_of(thread):
            self.fail("fold", f"the index says {head}, the log {head_of(thread)}")
        return None

    def _saw(self, thread, event, machine):
        kind = type(event)
        self._note((machine.event_store.leases.process[:4], thread.id, event))
        self.counts[kind.__name__] += 1
        if kind in _OWNERS_ONLY and not machine.event_store.leases.is_local(thread.owner or ""):
            self.fail("one writer", f"{event} came from a process that does not hold the thread")
        if thread.id in self.erased:
            self.fail("erasure", f"{event} revived an erased thread")
        if kind is e.EffectIntended:
            self._unsent[event.key].append((thread.id, thread.run))
            self._intents[event.key].add(machine)
            if thread.undo and event.attempt == 1 and not event.undoes:
                self.fail("compensation", f"{event} began after the run was stopped")
        elif kind is e.EffectCompleted:
            self.completed.setdefault(event.key)
        elif kind is e.EffectNotDone and event.by == "person":
            provider = self.world.provider
            may_yet_send = not all(caller.dead for caller in self._intents[event.key])
            orders_second_undo = "made twice" in (thread.effects[f"{event.task}/{event.slot}"].reason or "")
            if (
                provider.landed[event.key]
                or provider.in_flight[event.key]
                or may_yet_send
                or orders_second_undo
            ):
                self._misjudged[event.key] += 1
        elif kind is e.EffectNotDone and event.by == "caller":
            self._intents[event.key].discard(machine)
        elif kind is e.EffectInDoubt and event.manual:
            self._intents[event.key].discard(machine)
            if "made twice" in event.reason:  # a person is told, as of a dispute
                self._disputed.add(event.key)
        elif kind is e.EffectFailed and "AttemptsExhausted" in event.error["type"]:
            self.exhausted = True
        elif kind is e.EffectDisputed:
            self._disputed.add(event.key)
        elif kind is e.CancelRequested or kind is e.RunAborted:
            self.undone.add((thread.id, thread.run))
        elif kind is e.NodeCompleted or kind is e.NodeRouted:
            if (done := (kind, thread.id, thread.scopes[""].opened, event.task)) in self._done:
                self.fail("no repeat", f"{event} was logged twice")
            self._done.add(done)
        elif kind is e.Interrupted and event.kind == "question":
            if self._asked.setdefault(event.value, event.id) != event.id:
                self.fail("asked once", f"{event.value} was asked again, as {event.id}")
        elif kind is e.Erased:
            self.erased.add(thread.id)
        elif kind is e.RunStarted and thread.runs != len(thread.requests):
            self.fail("no repeat", f"request {event.request} started a second run")

    def compare(self, live):
        if msgspec.msgpack.encode(live) != self._folds.get((live.id, live.position)):
            self.fail("fold", f"a process holds {live}, which is not the fold of the log")

    # Calls

    def sent(self, key, machine):
        """Gives the run that makes the call."""
        self._note(f"sent {key}")
        self._intents[key].discard(machine)
        if not self._unsent[key]:
            return self.fail("intent first", f"a call with the key {key} has no intent in the log")
        return self._unsent[key].pop()

    def landed(self, key, tag, run):
        self._note(f"landed {key}: {tag}")
        self._landings.append((key, tag, run))
        keys = [key for key, other, _ in self._landings if other == tag]
        allowed = 2 if " twice" in tag else 1
        if len(keys) > allowed + sum(self._misjudged[key] for key in set(keys)):
            self.fail("no repeat", f"{tag} landed {len(keys)} times")

    def delivered(self, key, machine):
        self._receivers[key].append(machine)

    def may_conflict(self, conflicts):
        """Only a key that was compensated or erased is refused."""
        return all(
            (self.undone and "was compensated" in str(error)) or (self.erased and "was erased" in str(error))
            for error in conflicts.exceptions
        )

    # Replies

    def expect(self, is_logged, thread_id, what):
        if not is_logged and thread_id not in self.erased:
            self.fail("nothing lost", f"{what} was acknowledged, but thread {thread_id} does not hold it")

    def returned(self, thread_id, request, output):
        thread = self.threads.get(thread_id)
        # A pause within a step shows the writes of those branches that have finished.
        if "__interrupt__" in output or self.world.program.stops_within:
            return
        if thread and request in thread.requests:
            self._outputs.setdefault(thread_id, []).append(output.get("seen", []))

    def forget_answers(self):
        self._answers, self._asked = {}, {}

    def heard(self, question, answer):
        if self._answers.setdefault(question, answer) != answer:
            self.fail("one answer", f"{question} has the answers {self._answers[question]} and {answer}")

    def answered(self, thread_id, asked, value):
        logged = self.threads[thread_id].answers.get(asked.id)
        self.expect(logged is not None, thread_id, f"the answer to {asked.value}")
        if asked.kind == "question":
            self.heard(asked.value, value)

    def refused(self, thread_id, asked):
        in_time = asked.deadline is None or asked.deadline > self.world.clock.now()
        if in_time and asked.id in self.threads[thread_id].questions:
            self.fail("one answer", f"a good answer to {asked.value} was refused")

    # The end

    def outcome(self):
        """None if it depends on timing: branches race, a run was stopped, or an effect was given up."""
        if self.undone or self.erased or self.exhausted or self.world.program.races:
            return None
        values = {id: thaw(thread.scopes[""].values) | {"note": None} for id, thread in self.threads.items()}
        return values, Counter({key: tag for key, tag, _ in self._landings}.values())

    def conclude(self, expected):
        for thread_id in self.world.program.threads:
            thread = self.threads.get(thread_id)
            if thread is None or thread.status not in ("done", "cancelled", "erased"):
                return self.fail("progress", f"thread {thread_id} is stranded: {thread}")
            if thread.status == "done" and (thread_id, thread.run) in self.undone:
                self.fail("nothing lost", f"the cancel of thread {thread_id} had no effect")
            self._check_storage(thread)
        self._check_compensation()
        self._check_disputes()
        outcome = self.outcome()
        if expected and outcome and outcome != expected:
            self.fail("same ending", f"it ended with {outcome}, and without faults with {expected}")
        if outcome and expected is None and not self.world.calm:
            self.fail("same ending", "it ended well, and without faults it aborts")
        for thread_id, outputs in self._outputs.items():
            seen = outcome and outcome[0][thread_id].get("seen", [])
            if outcome and any(output != seen[: len(output)] for output in outputs):
                self.fail("nothing lost", f"a caller was given {outputs}, but the thread has {seen}")
        return None

    def _check_storage(self, thread):
        database = self.world.database
        tail = database.tail(thread.id)
        opened = _ENVELOPE.restore(thread.id, tail.snapshot) if tail.snapshot else Thread(thread.id)
        for _ in _ENVELOPE.replay(opened, tail.commits):
            pass
        self.compare(opened)
        labels, claims = whole_index(thread)
        if any(thread.id not in database.labelled(label) for label in labels) or any(
            database.claimant(claim) != thread.id for claim in claims
        ):
            self.fail("fold", f"the indexes lack entries of thread {thread.id}")

    def _check_compensation(self):
        """Judged by what reached the provider: each call of a stopped run is undone, newest first."""
        undos = [key.removesuffix(":undo") for key, tag, _ in self._landings if tag.startswith("undo ")]
        made = defaultdict(list)
        for key, tag, run in self._landings:
            if not (tag.startswith("undo ") or " lasting" in tag or self._misjudged[key]):
                made[run].append(key)
        order = list(self.completed)
        for run, keys in made.items():
            if run[0] in self.erased:
                continue
            if unlogged := set(keys) - set(order):
                return self.fail("nothing lost", f"the calls {unlogged} landed, and have no result")
            due = sorted(keys, key=order.index, reverse=True) if run in self.undone else []
            done = [key for key in dict.fromkeys(undos) if key in keys]
            if any(self._misjudged[f"{key}:undo"] for key in keys):
                due, done = sorted(due), sorted(done)
            if done != due:
                self.fail("compensation", f"run {run} had to undo {due}, and undid {done}")
        return None

    def _check_disputes(self):
        """A call that a person wrongly gave up is told of, if its reply came; and undone if it is due."""
        for key, _, (thread_id, run) in self._landings:
            landings = len(self.world.provider.landed[key])
            if self.erased or sum(machine.sound for machine in self._receivers[key]) < landings:
                continue
            if landings > 1 and key not in self._disputed:
                self.fail("no repeat", f"{key} landed twice, and nobody was told")
            thread = self.threads[thread_id]
            states = [x.state for x in thread.effects.values() if x.key == key and x.undoable]
            if thread.ended == "cancelled" and run == thread.run and states and "compensated" not in states:
                self.fail("compensation", f"{key} landed late, and was not undone")
