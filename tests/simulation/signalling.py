"""One history of signals and children: senders race, repeat themselves and crash, while the thread is
forked, deployed anew, cancelled or erased.

The parent receives for some rounds, writes each signal's value to `seen`, and then spawns its children.
"""

import copy
import random
from collections import Counter
from contextlib import suppress
from unittest.mock import patch

from flows import Declined, State, chain, thread
from greenlet import getcurrent

import foldline
from foldline import START, Log, RetryPolicy, StateGraph, Worker, receive, spawn
from foldline.kernel.log import cache, moments
from foldline.kernel.model import events as e
from foldline.testing import Fault
from foldline.testing.processes import Killed, Process
from simulation import world
from simulation.changing import world as changing
from simulation.running import run_to_end
from simulation.scheduler import Event, Scheduler
from simulation.witness import Violation

ROUNDS = ["plain", "retry", "task", "subgraph", "race", "pair", "changed"]
CHILDREN = ["done", "failed", "slow", "kept", "nested"]
ACTS = ["fork", "deploy", "cancel", "erase", "cancel a child"]
_IN_ORDER = {"plain", "retry", "task", "subgraph"}
_PASSING = (Killed, foldline.LogError, foldline.ThreadBusy)
_REFUSALS = (foldline.StateConflict, foldline.ThreadErased, foldline.ThreadBlocked, foldline.NotFound)
_RETRY = RetryPolicy(initial_interval=0.05, retry_on=Declined, max_attempts=9)


class Machine(changing.Machine):
    def __init__(self, world):
        super().__init__(world)
        self.child = copy.copy(world.child)
        self.child.checkpointer = self.log


class World:
    """It is its own witness, and its own release."""

    appending = None
    deployed = False

    def __init__(self, seed, faults):
        self.clock = Scheduler.current = Scheduler(seed)
        chance = self.random = self.clock.random
        self.witness = self.people = self.release = self
        self.violation, self.counts, self.news = None, Counter(), Event()
        self.rounds = chance.choices(ROUNDS, k=chance.choice([0, 1, 2, 3]))
        self.children = chance.choices(CHILDREN, k=chance.choice([0, 1, 2, 3]))
        self.timeout = chance.choice([None, 0, 0.3, 0.6])
        self.acknowledged, self.failed, self.done = set(), set(), set()
        self.database = world.WatchedDatabase(self, faults)
        self.reader = Log(Process(self.database).event_store)  # it only reads, so it meets no fault
        self.graph, self.child = self._parent(), chain(self.reader, self.work, name="child")
        self.machines = [Machine(self) for _ in range(chance.choice([1, 2, 3]))]

    # The program

    def take(self, *names):
        self.clock.lag()
        timeout = {} if self.timeout is None else {"timeout": self.timeout, "default": None}
        signal = receive(*names, **timeout)
        self.clock.lag()
        return [signal.value] if signal else []

    def _parent(self):
        def plain(state):
            return {"seen": self.take("a", "b")}

        def again(state):
            return plain(state)

        def retry(state):
            seen = self.take("a")
            if seen and seen[0] not in self.failed:
                self.failed.add(seen[0])
                raise Declined
            return {"seen": seen}

        def changed(state):
            seen = self.take("a") if not self.deployed else self.take("a", "b") if self.timeout else []
            foldline.sleep(0.5)
            return {"seen": seen}

        def rival(state):
            self.clock.sleep(self.random.choice([0, 0.01, 0.1]))
            foldline.sleep(0.4)

        inner, subtask = chain(None, plain, again), foldline.task(retry, retry_policy=_RETRY)
        nodes = {
            "plain": [plain],
            "retry": [retry],
            "task": [lambda state: subtask({}).result()],
            "subgraph": [lambda state: {"seen": inner.invoke({})["seen"]}],
            "race": [changed, rival],
            "pair": [plain, retry],
            "changed": [changed],
        }
        builder, before, is_race = StateGraph(State), [START], False
        for number, kind in enumerate([*self.rounds, "spawns"]):
            names = []
            for index, node in enumerate(nodes.get(kind, [self.spawns])):
                names.append(name := f"{kind}{number}_{index}")
                builder.add_node(name, node, retry_policy=_RETRY)
            builder.add_node(gate := f"gate{number}", lambda state: None)
            builder.add_edge(before if len(before) > 1 else before[0], gate, any=is_race)
            for name in names:
                builder.add_edge(gate, name)
            before, is_race = names, kind == "race"
        return builder.compile(checkpointer=self.reader, name="parent")

    def spawns(self, state):
        graph, results = getcurrent().process.child, {}
        places = self.random.sample(range(len(self.children)), len(self.children))  # in any order
        children = {
            n: spawn(graph, {"n": n}, on_cancel="keep" if self.children[n] == "kept" else "cancel")
            for n in places
        }
        for n in sorted(children):
            try:
                results[n] = children[n].result()["value"]
            except foldline.ThreadFailed as error:
                results[n] = error.status
        return {"value": results}

    def work(self, state):
        n = state["n"]
        kind = self.children[n] if n >= 0 else "slow"
        if kind == "failed":
            raise Declined
        if kind == "nested":
            spawn(getcurrent().process.child, {"n": -1 - n}).result()
        elif kind != "done":
            foldline.sleep(0.5)
        return {"value": f"result {n}"}

    # Invariants

    def stored(self, append, machine):
        pass

    def compare(self, thread):
        pass

    def require(self, holds, invariant, detail):
        if not holds and not self.violation:
            self.violation = Violation(invariant, detail)

    def _conclude(self, threads):
        if "erase" in self.done:
            return self.require({t.status for t in threads.values()} == {"erased"}, "erasure", [*threads])
        if "erase" not in self.counts:  # one that was cut short has taken some of the family
            self._check_signals(threads["t"])
            self._check_children(threads)
        return None

    def _check_signals(self, parent):
        sent, closed, due = [], Counter(), {}
        for fold, _, event in moments(self.reader.event_store, "t"):
            self.counts[type(event).__name__] += 1
            if type(event) is e.Signalled:
                sent.append(event.value)
            elif type(event) is e.SignalReceived and event.wait:
                closed[event.wait] += 1
            elif type(event) is e.Interrupted and event.kind == "signal":
                due[event.id] = event
            elif type(event) is e.InterruptExpired and (wait := due.get(event.id)):
                closed[event.id] += 1
                names = wait.value["signals"]
                in_time = [s for s in fold.inbox.values() if s.name in names and s.at < wait.deadline]
                self.require(not (in_time and self.timeout), "one winner", in_time)
        self.require(set(closed.values()) <= {1}, "one winner", closed)
        self.require(len(set(sent)) == len(sent), "taken once", sent)
        self.require(self.acknowledged <= set(sent), "none lost", self.acknowledged - set(sent))
        fold = self.reader.event_store.load("t").thread
        seen = fold.scopes[""].values["seen"]
        held = [signal.value for signals in fold.received.values() for signal in signals.values()]
        found = Counter([*seen, *held, *(signal.value for signal in parent.signals)])
        self.require(set(found.values()) <= {1}, "taken once", found)
        self.require(found.keys() == set(sent), "none lost", (sent, found))
        self.require(not (held and fold.ended), "none lost", held)
        if _IN_ORDER.issuperset(self.rounds):
            for name in "ab":
                mine = [value for value in seen if value[0] == name]
                self.require(mine == [v for v in sent if v[0] == name][: len(mine)], "in order", (sent, seen))
        waited = {name for wait in parent.awaits for name in wait.signals}
        self.require(not any(s.name in waited for s in parent.signals), "woken", parent)

    def _check_children(self, threads):
        parent, started = threads["t"], Counter()
        self.require(parent.status != "failed", "errors", parent.error)
        for id, each in threads.items():
            self.require(not any(wait.child for wait in each.awaits), "end reported", each)
            if each.parent is None:
                continue
            starts = [
                dict(x.event.writes)["n"].value for x in self.reader.events(id) if x.type == "RunStarted"
            ]
            started.update(starts)
            above = threads[each.parent]
            link = next((child for child in above.children if child.thread_id == id), None)
            self.require(link and link.end, "end reported", each)
            if link and above.status == "cancelled" and link.on_cancel == "cancel":
                self.require(each.status == "cancelled", "cancel", each)
                self.counts["child cancelled"] += 1
            elif link and "cancel a child" not in self.counts:
                self.require(each.status == link.end, "end reported", (each, link))
                self.require(link.end != "cancelled" or "cancel" in self.counts, "cancel", link)
                self.require((link.end, link.on_cancel) != ("cancelled", "keep"), "cancel", link)
        self.require(set(started.values()) <= {1}, "started once", started)
        if parent.status == "done" and not {"cancel", "cancel a child"} & self.counts.keys():
            right = {n: kind if kind == "failed" else f"result {n}" for n, kind in enumerate(self.children)}
            self.require(parent.values["value"] == right, "own result", parent.values)

    # People

    def _act(self, action, *args):
        """Runs it in any process. True unless that crashed, lost the log or found the thread busy."""
        index = self.random.randrange(len(self.machines))
        if self.machines[index].dead:
            self.machines[index] = Machine(self)
        machine, done, outcome = self.machines[index], Event(), []

        def act():
            try:
                with suppress(*_REFUSALS, foldline.RunCancelled):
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

    def _insist(self, action, *args):
        while not (self._act(action, *args) or self.violation):
            self.clock.sleep(0.2)

    def _send(self, machine, value):
        new = machine.log.signal("t", value[0], value, id=value)
        self.counts["repeat"] += not new
        self.acknowledged.add(value)

    def _sender(self, value):
        self.clock.sleep(self.random.choice([0, 0.3, 1.5]) * self.random.random())
        self._insist(self._send, value)

    def _operate(self, machine, act):
        self.counts[act] += 1
        if act == "fork":
            past = [*machine.graph.get_state_history(thread())]
            if past:
                machine.graph.invoke(None, self.random.choice(past).config)
        elif act == "deploy":
            self.deployed = True
        elif act == "cancel a child":
            for child in self.reader.thread("t").children[:1]:
                machine.log.cancel(child.thread_id)
        else:
            getattr(machine.log, act)("t")
        self.done.add(act)

    def _operator(self, act):
        self.clock.sleep(self.random.choice([0.1, 1, 2]) * self.random.random())
        self._insist(self._operate, act)

    def _start(self, how):
        self.clock.sleep(self.random.choice([0, 0.1]))
        self._insist(lambda machine: getattr(machine.graph, how)({"request_id": "r"}, thread()))

    def _work(self, _):
        self._act(lambda machine: Worker(machine.graph, machine.child).run_due())

    def _live(self):
        busy = []

        def begin(work, argument):
            busy.append(done := Event())
            self.clock.spawn(lambda: (work(argument), done.set()))

        begin(self._start, self.random.choice(["start", "invoke"]))
        for _ in range(self.random.randint(0, 7) if self.rounds else 0):
            begin(self._sender, self.random.choice("aab") + self.random.choice("1234"))
        for act in self.random.sample(ACTS, self.random.choice([0, 1, 1, 2])):
            begin(self._operator, act)
        for _ in range(300):
            self.clock.sleep(self.random.choice([0.05, 0.3]))
            idle, threads = all(done.is_set() for done in busy), [*self.reader.threads()]
            heads = (self.database.head(each.thread_id) for each in threads)
            at_rest = not any(head.owner or head.wake_at for head in heads)
            if self.violation or (idle and at_rest):
                return self._conclude(
                    {each.thread_id: self.reader.thread(each.thread_id) for each in threads}
                )
            if not at_rest:
                if self.random.random() < 0.3:
                    begin(self._work, None)
                self._work(None)
        return self.require(False, "progress", threads)

    def run(self):
        with patch.object(cache, "SNAPSHOT_AFTER", self.random.choice([0, 500, 4096])):
            return run_to_end(self, self._live)


def simulate(seed):
    """Runs one history, within `virtual_workers()`."""
    chance = random.Random(f"faults {seed}")
    faults = [
        Fault(chance.randrange(70), chance.choice(changing.FAULTS), chance.choice([1, 4]))
        for _ in range(chance.choice([0, 1, 2, 4, 6]))
    ]
    made = World(seed, faults)
    try:
        return made.run()
    except Exception as error:
        error.add_note(
            f"seed {seed}, {made.rounds}, {made.children}, timeout {made.timeout}, faults {faults}"
        )
        raise
