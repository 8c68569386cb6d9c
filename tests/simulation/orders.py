"""One history of orders that share a table and a limited provider, under workers that meet faults.

An order reserves stock in transactions, and is charged by an effect with a rate and a concurrency.
Its node, a task and that effect each fail for a while, and are retried.
"""

import asyncio
import random
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise

from flows import Declined, State, thread
from greenlet import getcurrent

import foldline
from foldline import START, Log, RetryPolicy, Send, StateGraph, Worker, effect, task, transaction
from foldline.kernel.log import Refusal, limiter_of
from foldline.testing import Fault
from foldline.testing.processes import Killed, Process
from simulation import world
from simulation.changing import world as changing
from simulation.running import run_to_end
from simulation.scheduler import Event, Scheduler, wait_for
from simulation.witness import Violation

BACKOFF, ATTEMPTS = 3, 3
_RETRY = RetryPolicy(BACKOFF, backoff_factor=1, max_attempts=ATTEMPTS, jitter=False, retry_on=Declined)
_AT_REST = ("done", "cancelled", "failed")


class Busy(Declined):
    """A failure of the node itself."""


class Machine(changing.Machine):
    def transact(self, work, again):
        """The connection is a list of changes to the table, which count if the append does."""
        clock, changes = self.world.clock, []
        self._travel()
        try:
            append = work(changes)
        except Exception as error:
            if isinstance(error.__cause__, ConnectionError):
                raise foldline.LogUnavailable("the connection was cut") from None
            raise
        while True:
            clock.lag()
            self._travel()
            self.meet("before", "commit", append.head.thread_id)
            self.world.staged = changes
            (refusal,) = self.database.append([append])
            self.world.staged = ()
            self.meet("after", "commit", append.head.thread_id)
            clock.lag()
            if refusal is not Refusal.MOVED or not (append := again()):
                return refusal
            self.world.counts["decided again"] += 1


class World:
    """It is its own witness, and its own release."""

    appending, staged = None, ()

    def __init__(self, seed, faults):
        self.clock = Scheduler.current = Scheduler(seed)
        self.random = chance = self.clock.random
        self.witness = self.people = self.release = self
        self.violation, self.counts, self.news = None, Counter(), Event()
        self.calm = not faults
        self.leases_hold = all(
            fault.kind == "crash" for fault in faults
        )  # else a live process may lose its slots
        self.concurrency, self.rate = chance.choice([1, 2]), chance.choice([2, 5])
        self.orders = [f"order-{number}" for number in range(chance.choice([2, 3, 4]))]
        self.table, self.charging, self.starts = Counter(), [], []
        self.attempts = defaultdict(list)  # by what was attempted, the times
        self.failures = defaultdict(lambda: chance.choice([0, 0, 0, 0, 0, 1, 1, 2, 9]))
        self.kept, self.owned_since = set(), {}  # the latter, since the owner's last commit
        self.database = world.WatchedDatabase(self, faults)
        self.reader = Log(Process(self.database).event_store)  # it only reads, so it meets no fault
        self.asynchronous = chance.random() < 0.3
        self.graph = self._program()
        self.machines = [Machine(self) for _ in range(chance.choice([1, 2, 3]))]

    def _program(self):
        def release(db, result, order, item):
            db.append(((order, item), -1))

        @transaction(compensate=release)
        def reserve(db, order, item):
            db.append(((order, item), 1))
            self.clock.sleep(self.random.choice([0, 0, 0.1]))
            if item == "sold out":
                raise Declined

        @effect(concurrency=self.concurrency, rate=f"{self.rate}/s", fails_on=Declined, retry=_RETRY)
        def charge(order, item):
            self._charge(order, item)

        @task(retry_policy=_RETRY)
        def quote(order):
            self._attempt(("task", order), Declined)

        def check(state):
            self._attempt(("node", state["value"]), Busy)

        def price(state):
            reserve(state["value"], "deposit")
            foldline.keep_effects()
            self.kept.add(state["value"])
            quote(state["value"]).result()

        def buy(line):
            with suppress(Declined):
                reserve(line[0], "sold out")
            reserve(*line), charge(*line)

        async def abuy(line):
            with suppress(Declined):
                await asyncio.gather(reserve.acall(*line), reserve.acall(line[0], "sold out"))
            await acharge(*line)

        @effect(
            name="charge",
            concurrency=self.concurrency,
            rate=f"{self.rate}/s",
            fails_on=Declined,
            retry=_RETRY,
        )
        async def acharge(order, item):
            self._charge(order, item, waits=False)

        self.effects = [reserve, acharge if self.asynchronous else charge]
        items = "abc"[: self.random.choice([1, 2, 3])]
        builder = StateGraph(State).add_node(check, retry_policy=_RETRY).add_node(price)
        builder.add_node("buy", abuy if self.asynchronous else buy).add_edge(START, "check").add_edge(
            "check", "price"
        )
        builder.add_conditional_edges(
            "price", lambda state: [Send("buy", [state["value"], item]) for item in items]
        )
        return builder.compile(self.reader)

    # Invariants

    def require(self, holds, invariant, detail):
        if not holds and not self.violation:
            self.violation = Violation(invariant, detail)

    def _attempt(self, what, error):
        if getcurrent().process.dead:
            raise Killed
        times = self.attempts[what]
        times.append(self.clock.now() / 1e6)
        if self.calm or what[0] == "effect":  # only an effect's attempt is logged before it starts
            self.require(len(times) <= ATTEMPTS, "attempts", what)
            self.require(all(later - at > BACKOFF - 0.5 for at, later in pairwise(times)), "backoff", what)
        if len(times) <= self.failures[what]:
            raise error

    def _charge(self, order, item, waits=True):
        process, now = getcurrent().process, self.clock.now()
        self.starts.append(now)
        self.charging.append(process)
        try:
            if self.leases_hold:
                live = sum(not each.dead for each in self.charging)
                self.require(live <= self.concurrency, "concurrency", live)
                self.require(sum(now - at < 10**6 for at in self.starts) <= self.rate, "rate", self.starts)
            if waits:
                self.clock.sleep(self.random.choice([0.01, 0.05, 0.6]))
            self._attempt(("effect", order, item), Declined)
        finally:
            self.charging.remove(process)

    def stored(self, append, machine):
        """After each commit, the table is what the ledger says."""
        order, now = append.head.thread_id, self.clock.now()
        if order not in self.orders or append.body is None:
            return
        for row, change in self.staged:
            self.table[row] += change
        effects = [each for each in self.reader.thread(order).effects if each.name != "charge"]
        self.require(
            all(each.status not in ("intended", "in_doubt") for each in effects), "no doubt", effects
        )
        made = Counter(
            tuple(each.args) for each in effects if (each.name, each.status) == ("reserve", "completed")
        )
        rows = Counter({row: count for row, count in self.table.items() if row[0] == order})
        self.require(rows == made and max(rows.values(), default=0) <= 1, "rows", (rows, made))
        if self.calm and self.owned_since.get(order):
            self.require(now - self.owned_since[order] < BACKOFF * 0.5e6, "free slot", order)
        self.owned_since[order] = append.head.owner and now

    def compare(self, thread):
        pass

    def _conclude(self):
        for order in self.orders:
            details = self.reader.thread(order)
            self.counts[details.status] += 1
            exhausted = any(what[1] == order and count >= ATTEMPTS for what, count in self.failures.items())
            self.require(details.status != "failed" or exhausted or not self.calm, "errors", details.error)
            if details.status == "cancelled":
                left = {item for (owner, item), count in self.table.items() if owner == order and count}
                due = [{"deposit"}] if order in self.kept else [set(), {"deposit"}]
                self.require(left in due, "compensation", left)
            for event in self.reader.events(order):
                self.counts[event.data["kind"] if event.type == "Interrupted" else event.type] += 1
        self.require(not (self.calm and self.counts["EffectInDoubt"]), "no doubt", "without a fault")
        self.clock.sleep(5)
        self._act(self._look_at_the_slots, wait=True)

    def _look_at_the_slots(self, machine):
        holders = limiter_of(machine.event_store, "effect charge").usage().holders
        self.require(not (holders and self.leases_hold), "no leak", holders)

    # People

    def _act(self, action, *args, wait=False):
        index = self.random.randrange(len(self.machines))
        if self.machines[index].dead:
            self.machines[index] = Machine(self)
        machine, done = self.machines[index], Event()

        def act():
            try:
                action(machine, *args)
            except* (Killed, foldline.LogUnavailable, foldline.ThreadBusy, foldline.StateConflict):
                pass
            except* Exception as errors:
                self.require(False, "errors", repr(errors.exceptions))
            finally:
                done.set()

        self.clock.spawn(act, machine)
        done.wait(None if wait else self.random.random() * 0.5)

    def _work(self, machine):
        worker = Worker(machine.graph, concurrency=self.random.choice([1, 3]))

        async def serve():
            async with worker:
                await asyncio.sleep(0.4)

        wait_for(serve()) if self.asynchronous and self.random.random() < 0.5 else worker.run_due()

    def _live(self):
        for order in self.orders:
            while not self.database.head(order):
                self._act(
                    lambda machine, id: machine.graph.start({"value": id}, thread(id)), order, wait=True
                )
        cancels = self.random.random() < 0.4
        for _ in range(300):
            heads = [
                head for order in self.orders if (head := self.database.head(order)).status not in _AT_REST
            ]
            if self.violation or not heads:
                return self.violation or self._conclude()
            order = self.random.choice(heads).thread_id
            for doubt in self.reader.thread(order).effects:
                if doubt.status == "in_doubt":
                    self._act(lambda machine, key: machine.log.resolve(key, None), doubt.key, wait=True)
            self.clock.sleep(max(min(head.wake_at or 0 for head in heads) - self.clock.now(), 0) / 1e6)
            self._act(self._work)
            if cancels and self.random.random() < 0.1:
                self._act(lambda machine, id: machine.log.cancel(id), order)
            elif self.random.random() < 0.5:
                self._act(lambda machine, id: machine.log.signal(id, "noise"), order)
        return self.require(False, "progress", heads)

    def run(self):
        return run_to_end(self, self._live)


def simulate(seed, faults=None):
    """Runs one history, within `virtual_workers()`. Without `faults`, the seed gives them too."""
    chance = random.Random(f"faults {seed}")
    kinds = chance.choice([["crash"], changing.FAULTS])
    drawn = [
        Fault(chance.randrange(120), chance.choice(kinds), chance.choice([1, 4, 15]))
        for _ in range(chance.choice([0, 0, 1, 2, 4]))
    ]
    with changing.effects_by_release():
        return World(seed, drawn if faults is None else faults).run()
