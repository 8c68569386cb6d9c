"""Clients, workers, approvers and an operator. They act at once, in any process, and often twice.

Only `wake_at` and a dead owner set a worker going, and a person acts only on what a thread says
that it waits for. So a history that comes to rest with a thread unfinished has stranded it.
"""

import asyncio
from collections import Counter
from contextlib import aclosing, closing, suppress

from greenlet import getcurrent

import foldline
from foldline import NOT_DONE, Command
from foldline.kernel.concurrency import BLOCKING, async_executor, finish
from foldline.testing.processes import Killed
from simulation.programs import Flaky
from simulation.provider import IDEMPOTENT_ATTEMPTS, Declined
from simulation.scheduler import Event, wait_for

_MOST_ACTIONS = 1500
_LONGEST = 3600 * 10**6
_OVER = ("done", "cancelled", "erased")
_OF_ANY_CALL = (Killed, foldline.LogUnavailable, foldline.ThreadErased)
_OF_A_RUN = (
    *(Flaky, Declined, asyncio.CancelledError, foldline.Abort, foldline.NodeTimeoutError),
    *(foldline.ThreadBusy, foldline.EffectInDoubt, foldline.AttemptsExhausted),
)


def _config(thread_id):
    return {"configurable": {"thread_id": thread_id}}


class People:
    def __init__(self, world):
        self.world, self.witness, self.program = world, world.witness, world.program
        self.random = world.clock.random
        self.news = Event()
        self._acting = Counter()
        self._actions = 0
        self._submitted = Counter()  # per thread, the requests that were acknowledged
        self._rash = self._maybe(0.5)  # the operator does not wait for slow calls to land
        self._rivalry = 0 if world.calm else self.random.choice([0.05, 0.3])
        if self._maybe(0.2):
            self._later("cancel", self._cancel)
        elif self._maybe(0.15):
            self._later("edit", self._edit)
        elif self._maybe(0.03):
            self._later("erase", self._erase)

    def _maybe(self, chance):
        return not self.world.calm and self.random.random() < chance

    def live(self):
        """Returns when nothing is left to do."""
        clock = self.world.clock
        end = clock.now() + _LONGEST
        while not self.witness.violation:
            self.news.clear()
            wakes = [wake for thread_id in self.program.threads if (wake := self._pick_up(thread_id))]
            if self._actions > _MOST_ACTIONS or clock.now() > end:
                self.witness.fail("progress", "the threads never come to rest")
            if not (wakes or self._acting.total() or self.world.provider.in_flight.total()):
                if len(clock.strands) == 1:
                    return
                wakes = [clock.now() + 300_000]  # a late reply may yet be logged
            self.news.wait(min([max(wake - clock.now(), 1000) / 1e6 for wake in wakes], default=0.3))
            clock.sleep(self.random.random() * 0.03)

    def _pick_up(self, thread_id):
        """Starts whatever the thread asks for, and gives the time at which to look again."""
        world = self.world
        thread, head = self.witness.threads.get(thread_id), world.database.head(thread_id)
        now = world.clock.now()
        if thread and thread.erased:
            return None
        number = self._submitted[thread_id]
        if number < self.program.requests and (not thread or thread.runs > number or thread.status in _OVER):
            self._act(thread_id, "submit", self._submit, number)
        elif number and self._maybe(self._rivalry / 10):
            self._act(thread_id, "submit", self._submit, self.random.randrange(number))
        if thread is None:
            return None
        if head.owner or (head.wake_at is not None and head.wake_at <= now):
            self._act(thread_id, "work", self._work, head)
        if head.owner and self.random.random() > self._rivalry:
            return now + 200_000
        for question in thread.questions.values():
            if question.asked.kind in ("question", "breakpoint"):
                self._act(thread_id, question.asked.id, self._answer, question.asked)
        for doubt in thread.doubts():
            if doubt.state != "intended" and (_needs_a_person(doubt) or self._maybe(0.03)):
                self._act(thread_id, doubt.key, self._resolve, doubt)
        if thread.failure is not None and not head.owner:
            self._act(thread_id, "mend", self._mend, thread.failure)
        return now + 200_000 if head.owner else head.wake_at

    def _act(self, thread_id, role, action, *args):
        if self._acting[thread_id, role] < 1 + self._maybe(self._rivalry):
            self._start(thread_id, role, 0, action, args)

    def _later(self, role, action):
        thread_id = self.random.choice(self.program.threads)
        self._start(thread_id, role, self.random.random() ** 2 * 1.5, action, ())

    def _start(self, thread_id, role, delay, action, args):
        machine = self.world.machine()

        def act():
            try:
                self.world.clock.sleep(delay)
                action(machine, thread_id, *args)
            except* _OF_ANY_CALL:
                pass
            except* Exception as errors:
                self.witness.fail("errors", f"{action.__name__} raised {errors.exceptions!r}", errors)
            finally:
                self._acting[thread_id, role] -= 1
                self.news.set()

        self._acting[thread_id, role] += 1
        self._actions += 1
        self.world.clock.spawn(act, machine)

    def _drive(self, blocking, coroutine):
        """Runs a thread. None if it ended with one of the errors that a run may end with."""
        try:
            if self.program.asynchronous:
                return wait_for(coroutine(), self.random.random() * 0.1 if self._maybe(0.04) else None)
            return blocking()
        except* _OF_A_RUN:
            pass
        except* foldline.LogError:
            if getcurrent().process.sound:
                raise
        except* foldline.EffectConflict as conflicts:
            if not self.witness.may_conflict(conflicts):
                raise
        return None

    def _invoke(self, machine, thread_id, input, **address):
        config = {"configurable": {"thread_id": thread_id, **address}}
        graph = machine.graph
        if self._maybe(0.1):
            return self._glance(graph, input, config)
        return self._drive(lambda: graph.invoke(input, config), lambda: graph.ainvoke(input, config))

    def _glance(self, graph, input, config):
        """A reader that leaves a stream after its first chunk."""

        def read():
            with closing(graph.stream(input, config)) as chunks:
                next(chunks, None)

        async def aread():
            async with aclosing(graph.astream(input, config)) as chunks:
                await anext(chunks, None)

        return self._drive(read, aread)

    # Clients and workers

    def _submit(self, machine, thread_id, number):
        """It is sent until it is acknowledged; sometimes also after that."""
        request = f"{thread_id}{number}"
        input = {"request_id": request, "where": request}
        try:
            if self._maybe(0.3):
                machine.graph.start(input, _config(thread_id))
            elif (output := self._invoke(machine, thread_id, input)) is not None:
                self.witness.returned(thread_id, request, output)
            elif request not in self._requests(thread_id):
                return
        except (foldline.ThreadBusy, foldline.ThreadBlocked):
            return
        self.witness.expect(request in self._requests(thread_id), thread_id, f"request {request}")
        self._submitted[thread_id] = max(self._submitted[thread_id], number + 1)

    def _requests(self, thread_id):
        return self.witness.threads[thread_id].requests if thread_id in self.witness.threads else ()

    def _work(self, machine, thread_id, head):
        if head.owner and machine.event_store.with_retry(machine.event_store.leases.is_alive, head.owner):
            self._actions -= 1
            machine.world.clock.sleep(0.1)
            return
        run = machine.graph.resumption(thread_id, async_executor() if self.program.asynchronous else BLOCKING)

        async def work():
            await run.execute()
            return True

        if self._drive(lambda: finish(work()), work) and self.world.database.head(thread_id) == head:
            self.witness.fail("progress", f"a worker was woken for {head}, and had nothing to do")

    # People

    def _answer(self, machine, thread_id, asked):
        value = self.random.choice(["yes", "no"])
        if asked.deadline is not None and not self.world.calm:  # it races the deadline
            wait = (asked.deadline - self.world.clock.now()) / 1e6 + self.random.uniform(-0.02, 0.005)
            self.world.clock.sleep(max(wait, 0))
        try:
            if not self._maybe(0.4):
                machine.log.answer(thread_id, asked.id, value)
            elif self._invoke(machine, thread_id, Command(resume={asked.id: value})) is None:
                return
        except foldline.InvalidAnswer:
            self.witness.refused(thread_id, asked)
        else:
            self.witness.answered(thread_id, asked, value)

    def _resolve(self, machine, thread_id, doubt):
        provider = self.world.provider
        self.world.clock.sleep(self.random.random() * 0.2)
        if provider.in_flight[doubt.key] and not self._rash:
            return
        found = provider.find(doubt.key)
        try:
            machine.log.resolve(doubt.key, found, actor="operator")
        except (foldline.InvalidArgument, foldline.NotFound):  # it was settled meanwhile
            return
        if found is not NOT_DONE:
            self.witness.expect(doubt.key in self.witness.completed, thread_id, f"the result of {doubt.key}")

    def _mend(self, machine, thread_id, failure):
        if "EffectConflict" in repr(failure):
            self._cancel(machine, thread_id)
        elif self._maybe(0.5):
            self._invoke(machine, thread_id, None)
        else:
            try:
                machine.log.retry(thread_id)
            except foldline.InvalidArgument:  # it has been retried
                return

    def _cancel(self, machine, thread_id):
        if thread := self.witness.threads.get(thread_id):
            run = thread.run
            machine.log.cancel(thread_id, actor="operator")
            stopped = any(id == thread_id and later >= run for id, later in self.witness.undone)
            self.witness.expect(stopped, thread_id, "a cancel")

    def _edit(self, machine, thread_id):
        """It changes nothing that nodes read."""
        if (thread := self.witness.threads.get(thread_id)) and thread.questions:
            with suppress(foldline.ThreadBusy, foldline.ThreadBlocked):
                self._invoke(machine, thread_id, Command(update={"note": "edited"}))

    def _erase(self, machine, thread_id):
        if thread_id in self.witness.threads:
            machine.log.erase(thread_id, force=True)

    def fork(self):
        """Sometimes a finished thread goes on again from one of its last run's checkpoints."""
        thread_id = self.random.choice(self.program.threads)
        if self.witness.outcome() is None or not self._maybe(0.15):
            return False
        self.witness.forget_answers()
        self._start(thread_id, "fork", 0, self._fork, ())
        return True

    def _fork(self, machine, thread_id):
        history = machine.graph.get_state_history(_config(thread_id))
        last = f"{thread_id}{self.program.requests - 1}"
        past = [state for state in history if state.values.get("where") == last]
        checkpoint = self.random.choice(past).config["configurable"]["checkpoint_id"]
        self._invoke(machine, thread_id, None, checkpoint_id=checkpoint)


def _needs_a_person(doubt):
    if doubt.manual or doubt.dispute:
        return True
    return "reconciled" not in doubt.name and not (doubt.idempotent and doubt.tries < IDEMPOTENT_ATTEMPTS)
