"""Orders under load, for faults to strike at random; and the reckoning with the provider afterwards.

An order reserves stock, waits for approval, and then is charged, or aborted and released. Each client
sends orders, sends again and answers those of other clients, and runs a worker. A charge is settled
by `reconcile`; a reservation or a release by a person, whom the test's process plays.
"""

import logging
import random
import threading
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

from flows import chain, thread

import foldline
from faults.processes import until
from foldline import NOT_DONE, Abort, Command, RetryPolicy, effect, effect_key, interrupt

LEASE, TIMEOUT, SETTLE = 0.4, 1, 1.5
AGAIN = RetryPolicy(max_attempts=1000, initial_interval=0, jitter=False)
OPEN = ("ready", "running", "waiting", "in_doubt", "failed", "compensating")
EXPECTED = (
    foldline.ThreadBusy,
    foldline.AlreadyAnswered,
    foldline.EffectInDoubt,
    Abort,
    foldline.LogUnavailable,
)


def order_graph(log, provider):
    def slowly(what, about):
        """Faults are to fall before the provider acts, and between that and its reply."""
        time.sleep(random.random() * 0.01)
        receipt = provider.do(what, about, effect_key())
        time.sleep(random.random() * 0.01)
        return receipt

    @effect(timeout=TIMEOUT, retry=AGAIN)
    def release(receipt, thread_id):
        return slowly("release", thread_id)

    @effect(timeout=TIMEOUT, retry=AGAIN, compensate=release)
    def reserve(thread_id):
        return slowly("reserve", thread_id)

    def find_charge(order):
        return provider.find(effect_key()) or NOT_DONE

    @effect(key=lambda order: order, timeout=TIMEOUT, retry=AGAIN, reconcile=find_charge, settle=SETTLE)
    def charge(order):
        return slowly("charge", order)

    def stock(state):
        return {"seen": [reserve(state["value"])]}

    def approve(state):
        if not interrupt("ok?", name="manager", choices=[True, False]):
            raise Abort("rejected")

    def pay(state):
        return {"seen": [charge(state["request_id"])]}

    return chain(log, stock, approve, pay, name="orders")


def order_of(thread_id):
    """Two threads share each order, and so race for its key."""
    return f"order-{int(thread_id.rpartition('-')[2]) // 2}"


def serve(url, provider):
    """A client. It runs until it is killed, and tells the provider of each promise that it was given."""
    logging.disable()
    log = foldline.connect(url, lease=LEASE)
    graph = order_graph(log, provider)

    def place(thread_id):
        config, input = thread(thread_id), {"request_id": order_of(thread_id), "value": thread_id}
        result = graph.invoke(input, config)
        provider.do("accepted", thread_id)
        for question in result.get("__interrupt__", ()):
            if question.name == "manager":
                verdict = random.random() < 0.75
                with suppress(Abort):
                    graph.invoke(Command(resume={question.id: verdict}), config)
                provider.do("answered", [thread_id, verdict])

    def send_orders():
        while not provider.count("closing"):
            number = int(provider.do("ticket").rpartition("-")[2]) // 2  # each is drawn twice
            try:
                place(f"thread-{number}")
            except EXPECTED:
                time.sleep(0.01)
            except Exception as error:
                provider.do("surprise", repr(error))

    for _ in range(3):
        threading.Thread(target=send_orders, daemon=True).start()
    foldline.Worker(graph, concurrency=4).run()


class Shop:
    def __init__(self, url, provider, fork, *, through=None):
        """The clients reach the log by the URL `through`, if there is one."""
        self.provider, self._fork = provider, fork
        self._arguments = (through or url, provider)
        self.log = foldline.connect(url, lease=LEASE)
        self._warm_up()
        self.clients = [self._client() for _ in range(3)]
        self.kills = 0

    def _warm_up(self):
        """What a client imports on first use is loaded before any is forked."""
        with foldline.connect("memory:") as log:
            graph = chain(log, effect(lambda state: None, name="noop", timeout=60))
            with foldline.Worker(graph):
                graph.invoke({}, thread())

    def _client(self):
        return self._fork(serve, *self._arguments)

    def await_progress(self, orders=1):
        """So that no fault strikes a shop that stands idle."""
        goal = self.provider.count("reserve") + orders
        until(lambda: self.provider.count("reserve") >= goal)

    def kill_one(self, chance):
        number = chance.randrange(len(self.clients))
        assert self.clients[number].alive, self.clients[number].outcome()
        self.clients[number].kill()
        self.clients[number] = self._client()
        self.kills += 1

    def pick_up(self):
        """What a person does: answers, and settles doubts once no call can still be on its way."""
        for each in list(self.log.threads("in_doubt")):
            for call in self.log.thread(each.thread_id).effects:
                if call.status == "in_doubt" and call.name != "charge":
                    old = (datetime.now(UTC) - call.at).total_seconds() > TIMEOUT + SETTLE
                    if (found := self.provider.find(call.key)) or old:
                        with suppress(foldline.InvalidArgument):  # a late result came first
                            self.log.resolve(call.key, found or NOT_DONE, actor="operator")
        for each in list(self.log.threads("failed")):
            if (failed := self.log.thread(each.thread_id)).status == "failed":
                assert failed.error.startswith("ThreadParked")  # it was under too many kills in a row
                with suppress(foldline.InvalidArgument):
                    self.log.retry(each.thread_id, actor="operator")
        for each in list(self.log.threads("waiting")):
            for question in self.log.thread(each.thread_id).interrupts:
                with suppress(foldline.AlreadyAnswered):
                    self.log.answer(each.thread_id, question.id, True, actor="operator")

    def close(self):
        """Lets the clients' workers finish all that was begun, checks it, and gives the figures."""
        self.provider.do("closing")

        def finished():
            self.pick_up()
            assert not self.provider.done("surprise")
            return not any(map(self.log.counts().get, OPEN))

        while True:
            until(finished, retry_seconds=100)
            for client in self.clients:
                client.kill()
            if finished():
                return self._reckon()
            self.clients = [self._client()]  # an order came in at the last moment

    def _reckon(self):
        log, done = self.log, self.provider.done
        threads = {each.thread_id: log.thread(each.thread_id) for each in log.threads()}
        paid = {name for name, each in threads.items() if each.status == "done"}
        assert paid
        assert Counter(done("charge")) == Counter({order_of(name) for name in paid})
        assert Counter(done("reserve")) == Counter(threads.keys())
        assert Counter(done("release")) == Counter(threads.keys() - paid)
        assert set(done("accepted")) <= threads.keys()
        assert not [name for name, verdict in done("answered") if verdict != (name in paid)]
        reserved = {name: f"reserve-{n}" for n, name in enumerate(done("reserve"), 1)}
        charged = {order: f"charge-{n}" for n, order in enumerate(done("charge"), 1)}
        for name in paid:
            assert threads[name].values["seen"] == [reserved[name], charged[order_of(name)]]
        assert log.verify().ok
        events = Counter(event.type for name in threads for event in log.events(name))
        assert events["RunStarted"] == events["Resumed"] == len(threads)
        return {
            "kills": self.kills,
            "threads": len(threads),
            "charges": len(charged),
            "releases": len(threads) - len(paid),
            "doubts": events["EffectInDoubt"],
            "reuses": events["EffectReused"],
        }
