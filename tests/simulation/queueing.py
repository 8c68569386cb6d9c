"""One history of a queue: rival workers crash, stall and lose replies, while a deploy may roll out."""

import random
from collections import Counter

from flows import thread
from greenlet import getcurrent

import foldline
from foldline import START, Log, Queue, StateGraph, Worker
from foldline.kernel.driver import CURRENT
from foldline.kernel.log import Commit, Envelope, limiter_of, queues
from foldline.kernel.model import events as e
from foldline.testing import Fault
from foldline.testing.processes import Killed, Process
from simulation import world
from simulation.changing import world as changing
from simulation.running import run_to_end
from simulation.scheduler import Event, Scheduler
from simulation.witness import Violation

_PASSING = (Killed, foldline.LogError, foldline.ThreadBusy)
_PATIENCE = 40  # seconds in which all runs must end


class Machine(changing.Machine):
    def scan_records(self, *args):
        return self._remote(self.database.scan_records, *args)

    def committed(self, thread, batch):
        pass

    @property
    def lapsed(self):
        """Whether its lease may have run out. Nothing can then hold its nodes to a limit."""
        return self.dead or self.frozen_until or self.cut_until


class World:
    """It is its own witness, and its own release."""

    appending = None

    def __init__(self, seed, faults):
        self.clock = Scheduler.current = Scheduler(seed)
        self.random = self.clock.random
        choice = self.random.choice
        self.witness = self.people = self.release = self
        self.violation, self.counts, self.news = None, Counter(), Event()
        limits = {"concurrency": [None, 1, 2, 3], "per_key": [None, 1, 2], "rate": [None, "2/s", "3/s"]}
        self.queue = Queue("jobs", **{name: choice(values) for name, values in limits.items()})
        self.versions = choice([(None, None), (1, 2)])
        self.inside = []  # a machine and a key for each node that is running
        self.turns = {}  # when each owner's first node began
        self.not_before, self.advanced_by_new = {}, set()
        self.database = world.WatchedDatabase(self, faults)
        self.reader = Log(Process(self.database).event_store)  # it only reads, so it meets no fault
        self.old = self.graph = self._build(["work"], self.versions[0])
        self.new = self._build(["work", "added"], self.versions[1])
        self.machines = []

    def _build(self, names, version):
        builder = StateGraph(dict).add_sequence([(name, self.work) for name in names])
        return builder.add_edge(START, "work").compile(self.reader, version=version)

    def work(self, state):
        machine, run = getcurrent().process, CURRENT.get().loop.run
        self.inside.append(entry := (machine, state["key"]))
        try:
            self._check_limits(machine, run)
            self.clock.sleep(self.random.random() * 0.3)
        finally:
            self.inside.remove(entry)
        if state["pause"] == "ask":
            foldline.interrupt("Go on?")
        elif state["pause"] == "sleep":
            foldline.sleep(0.2)

    # Invariants

    def require(self, holds, invariant, detail):
        if not holds:
            self.violation = self.violation or Violation(invariant, f"{detail}, under {self.queue}")

    def _check_limits(self, machine, run):
        now, quota, id = self.clock.now(), self.queue.quota, run.session.thread.id
        keys = Counter(key for each, key in self.inside if not each.lapsed)
        self.require(keys.total() <= (quota.concurrency or 99), "concurrency", f"{keys} are running")
        self.require(max(keys.values(), default=0) <= (quota.per_key or 99), "per key", f"{keys} are running")
        if not machine.lapsed:
            self.turns.setdefault(run.owner, now)
        recent = sum(now - at < quota.period for at in self.turns.values())
        self.require(recent <= quota.starts, "rate", f"{recent} runs began within a period")
        self.require(now >= self.not_before[id], "delay", f"{id} ran early")
        self.counts["full"] += keys.total() == quota.concurrency

    def stored(self, append, machine):
        head = append.head
        if append.body is None:
            return
        for event in Envelope().decode(Commit(head.thread_id, head.position, head.hash, append.body)).events:
            self.clock.note((head.thread_id, type(event).__name__))
            self.counts[type(event).__name__] += 1
            if type(event) is e.GraphUsed and event.shape == self.new.plan.version:
                self.advanced_by_new.add(head.thread_id)
            elif type(event) is e.Claimed and head.thread_id in self.advanced_by_new:
                is_new = event.owner.partition(".")[0] in self._new_processes()
                self.require(is_new, "newer code", f"old code took {head.thread_id}")

    def _new_processes(self):
        return {m.event_store.leases.process for m in self.machines if m.graph.plan is self.new.plan}

    def _conclude(self):
        statuses = Counter(each.status for each in self.reader.threads())
        self.require(statuses.keys() <= {"done", "cancelled"}, "progress", f"the threads are {statuses}")
        self.clock.sleep(5)  # for the last releases, and for leases to end
        self.require(
            not self.database.count_records(queues.QUEUED), "no leak", "a record stayed in the queue"
        )
        holders = limiter_of(self.reader.event_store, "queue jobs").usage().holders
        self.require(not holders, "no leak", f"{len(holders)} slots are still held")

    # People and processes

    def _launch(self):
        self.machines.append(machine := Machine(self))
        worker = Worker(machine.graph, concurrency=self.random.choice([1, 2, 4]))
        self.clock.spawn(worker.run, machine)

    def _act(self, action):
        """In any live process of the latest release. One that meets a fault leaves it undone, or done."""
        alive = [each for each in self.machines if not each.dead and each.graph.plan is self.graph.plan]
        done = Event()

        def act(machine):
            try:
                action(machine)
            except (*_PASSING, foldline.StateConflict, foldline.NotFound, foldline.InvalidAnswer):
                pass
            finally:
                done.set()

        if alive:
            machine = self.random.choice(alive)
            self.clock.spawn(lambda: act(machine), machine)
            done.wait(5)

    def _start(self, id):
        choice = self.random.choice
        state, delay = (
            {"key": choice("aab"), "pause": choice([None, None, "ask", "sleep"])},
            choice([0, 0, 0, 1]),
        )
        options = {"queue": self.queue, "key": state["key"], "priority": choice([0, 0, 1]), "delay": delay}
        self.not_before[id] = self.clock.now() + delay * 10**6
        self._act(lambda machine: machine.graph.start(state, thread(id), **options))

    def _tend(self, workers):
        """Replaces dead workers, and answers questions."""
        while sum(not m.dead and m.graph.plan is self.graph.plan for m in self.machines) < workers:
            self._launch()
        for waiting in list(self.reader.threads("waiting")):
            for question in self.reader.thread(id := waiting.thread_id).interrupts:
                self._act(lambda machine, id=id, question=question: machine.log.answer(id, question.id, 1))

    def _live(self):
        workers, runs = self.random.choice([1, 2, 3]), self.random.randint(4, 8)
        deploy_at = self.random.choice([None, 1, 3])
        for number in range(runs):
            if number == deploy_at:
                self.clock.sleep(0.5)  # a release is older only if the log has seen it first
                if self.reader.event_store.shape_order.first_use("graph", self.old.plan.version):
                    self.graph, workers = self.new, 1
            self._tend(workers)
            self._start(f"job-{number}")
            if self.random.random() < 0.1:
                self._act(lambda machine, number=number: machine.log.cancel(f"job-{number // 2}"))
        end = self.clock.now() + _PATIENCE * 10**6
        while self.clock.now() < end and any(
            t.status not in ("done", "cancelled") for t in self.reader.threads()
        ):
            self._tend(workers)
            self.clock.sleep(0.25)
        self._conclude()
        self.over = True

    def run(self):
        self.over = False
        return run_to_end(self, self._live, lambda: self.over)


def simulate(seed):
    """Runs one history, within `virtual_workers()`."""
    chance = random.Random(f"faults {seed}")
    faults = [
        Fault(chance.randrange(120), chance.choice(changing.FAULTS), chance.choice([1, 4]))
        for _ in range(chance.choice([0, 1, 2, 3]))
    ]
    try:
        return World(seed, faults).run()
    except Exception as error:
        error.add_note(f"seed {seed}, faults {faults}")
        raise
