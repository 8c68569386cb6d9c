"""One history of an approval: voters race, repeat themselves and crash, while the amount is edited.

Each vote's comment says who really cast it and on which amount, so the node can check what it is given.
"""

import random
from collections import Counter
from unittest.mock import patch

from flows import chain, thread

import foldline
from foldline import Command, Log, Worker
from foldline.kernel.log import cache
from foldline.testing import Fault
from foldline.testing.processes import Killed, Process
from simulation import world
from simulation.changing.world import FAULTS, Machine
from simulation.running import run_to_end
from simulation.scheduler import Event, Scheduler
from simulation.witness import Violation

SPELLINGS = {
    "li": ["Li", "li", " LI", "Ｌｉ"],
    "zoe": ["Zoë", "zoe\u0308", "ZOË"],
    "bo": ["Bo Chen", "bo  chen", "Bo Ch\u200ben"],
    "wu": ["Wu"],
    "requester": ["Ana", "ANA "],
    "outsider": ["Sam"],
}
_ELIGIBLE = {"li", "zoe", "bo", "wu"}
_PASSING = (Killed, foldline.LogError, foldline.ThreadBusy)


class World:
    """It is its own witness, and its own release."""

    appending = None

    def __init__(self, seed, faults):
        self.clock = Scheduler.current = Scheduler(seed)
        self.random = self.clock.random
        self.witness = self.people = self.release = self
        self.violation, self.counts, self.news = None, Counter(), Event()
        self.quorum, self.timeout = self.random.choice([1, 2, 2, 3]), self.random.choice([None, None, 1, 3])
        self.acknowledged = set()  # as (person, amount, approved)
        self.decisions = {}  # by amount
        self.database = world.WatchedDatabase(self, faults)
        self.reader = Log(Process(self.database).event_store)  # it only reads, so it meets no fault
        self.graph = chain(self.reader, self.approve)
        self.machines = [Machine(self) for _ in range(self.random.choice([1, 2, 3]))]

    def approve(self, state):
        decision = foldline.approval(
            state["n"], role="finance", exclude=["ana"], quorum=self.quorum, timeout=self.timeout
        )
        self._check(decision, state["n"])
        return {"value": decision}

    # Invariants

    def stored(self, append, machine):
        pass

    def compare(self, thread):
        pass

    def require(self, holds, invariant, detail):
        if not holds and not self.violation:
            self.violation = Violation(invariant, detail)

    def _check(self, decision, amount):
        people = [vote.comment.split()[0] for vote in decision.votes]
        approvals = sum(vote.approved for vote in decision.votes)
        rejected = approvals < len(people)
        self.require(len(set(people)) == len(people), "counted once", decision)
        self.require(_ELIGIBLE.issuperset(people), "policy", decision)
        self.require(all(v.comment.endswith(f" {amount}") for v in decision.votes), "own question", decision)
        due = (approvals == self.quorum and not rejected, approvals < self.quorum and not rejected)
        self.require((decision.approved, decision.expired) == due, "quorum", decision)
        self.require(all(vote.approved for vote in decision.votes[:-1]), "quorum", decision)
        self.require(self.decisions.setdefault(amount, decision) == decision, "one decision", decision)

    def _conclude(self):
        events = list(self.reader.events("t"))
        votes = [(*each.comment.split(), each.data["approved"]) for each in events if each.type == "Voted"]
        logged = Counter((person, int(amount), approved) for person, amount, approved in votes)
        self.require(len({vote[:2] for vote in logged}) == len(votes), "counted once", logged)
        self.require(self.acknowledged <= logged.keys(), "none lost", self.acknowledged - logged.keys())
        for amount, decision in self.decisions.items():
            given = {(vote.comment.split()[0], amount, vote.approved) for vote in decision.votes}
            self.require(given == {vote for vote in logged if vote[1] == amount}, "none lost", decision)
            self.counts["expired" if decision.expired else "approved" if decision else "rejected"] += 1
        self.counts.update(each.type for each in events if each.type == "Voted")
        self.counts["unused vote"] += any(each.unused for each in events)

    # People

    def _act(self, action, *args):
        """Runs it in any process. True unless that crashed, lost the log or found the thread busy."""
        index = self.random.randrange(len(self.machines))
        if self.machines[index].dead:
            self.machines[index] = Machine(self)
        machine, done, outcome = self.machines[index], Event(), []

        def act():
            try:
                action(machine, *args)
                outcome.append(True)
            except* _PASSING:
                self.counts["fault"] += 1
            except* Exception as errors:
                self.require(False, "errors", repr(errors.exceptions))
            finally:
                done.set()

        self.clock.spawn(act, machine)
        done.wait()
        return bool(outcome)

    def _vote(self, machine, person, question, approved):
        address = question.id if self.random.random() < 0.6 else question.name
        who = {
            "actor": self.random.choice(SPELLINGS[person]),
            "comment": f"{person} {question.value}",
            "roles": ["sales"] if person == "outsider" else ["finance"],
        }
        try:
            if self.random.random() < 0.5:
                machine.log.answer("t", address, approved, **who)
            else:
                machine.graph.invoke(Command(resume={address: approved}, **who), thread())
        except foldline.InvalidAnswer as error:
            self.counts[type(error).__name__] += 1
        else:
            self.acknowledged.add((person, question.value, approved))

    def _voter(self, person):
        """Reads the question, takes a while, and sends the vote until there is a reply."""
        self.clock.sleep(self.random.random() * 1.5)
        for question in self.reader.thread("t").interrupts:
            self.clock.sleep(self.random.choice([0, 0.01, 0.5]))
            approved = self.random.random() < 0.9
            while not (self._act(self._vote, person, question, approved) or self.violation):
                self.clock.sleep(0.2)

    def _editor(self, amount):
        self.clock.sleep(self.random.random())
        self._act(lambda machine: machine.graph.update_state(thread(), {"n": amount}))
        if self.random.random() < 0.5:
            self._act(lambda machine: machine.graph.invoke(None, thread()))

    def _live(self):
        while not ((self.database.head("t") and self.reader.thread("t").interrupts) or self.decisions):
            self._act(lambda machine: machine.graph.invoke({"n": 1, "request_id": "r"}, thread()))
            self.clock.sleep(0.05)
        busy = []

        def begin(work, argument):
            busy.append(done := Event())
            self.clock.spawn(lambda: (work(argument), done.set()))

        for person in self.random.choices(list(SPELLINGS), k=self.random.randint(3, 9)):
            begin(self._voter, person)
        for amount in range(2, self.random.choice([2, 2, 3, 4])):
            begin(self._editor, amount)
        for _ in range(300):
            seen = self.reader.thread("t")
            at_rest = seen.status == "done" or (seen.status == "waiting" and seen.wake_at is None)
            if self.violation or (at_rest and all(done.is_set() for done in busy)):
                for question in seen.interrupts:
                    self.require(len(question.approval.votes) < self.quorum, "quorum", question.approval)
                return self._conclude()
            self._act(lambda machine: Worker(machine.graph).run_due())
            self.clock.sleep(0.3)
        return self.require(False, "progress", seen)

    def run(self):
        with patch.object(cache, "SNAPSHOT_AFTER", self.random.choice([0, 500, 4096])):
            return run_to_end(self, self._live)


def simulate(seed):
    """Runs one history, within `virtual_workers()`."""
    chance = random.Random(f"faults {seed}")
    faults = [
        Fault(chance.randrange(24), chance.choice(FAULTS), chance.choice([1, 4]))
        for _ in range(chance.choice([0, 1, 2, 3, 4]))
    ]
    try:
        return World(seed, faults).run()
    except Exception as error:
        error.add_note(f"seed {seed}, faults {faults}")
        raise
