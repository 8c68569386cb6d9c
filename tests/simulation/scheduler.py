"""Threads, locks and event loops on a virtual clock.

The kernel's own code runs unchanged; only what it takes from `threading` and `time` is replaced. Each
thread is a greenlet, and all order comes from seeded delays, so a seed repeats exactly.
"""

import asyncio
import heapq
import itertools
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from greenlet import getcurrent, greenlet

import foldline.kernel.concurrency.asyncio_executor
import foldline.kernel.driver.subtasks  # noqa: F401 - these load lazily, and must be here to be patched
from foldline.kernel.control import micros
from foldline.testing import VirtualClock
from foldline.testing.processes import Killed

_MOST_SWITCHES = 60_000


class Strand(greenlet):
    """A thread of a virtual process, or with no process, of the world outside."""

    process = None
    ticket = None  # of the one wake-up that still counts


class Scheduler(VirtualClock):
    current = None

    def __init__(self, seed):
        super().__init__(seed=seed)
        self.random = self._random
        self.strands = {}
        self.transcript = []
        self._agenda = []
        self._tickets = itertools.count()
        self._hub = getcurrent()
        self._closing = False

    def note(self, what):
        self.transcript.append((self._now, what))

    def spawn(self, work, process=None):
        def run():
            try:
                work()
            except Killed:
                pass
            finally:
                del self.strands[strand]

        strand = Strand(run, self._hub)
        strand.process = process
        self.strands[strand] = None
        self.wake(strand, self.random.random() * 1e-3)

    def wake(self, strand, delay=0.0):
        strand.ticket = next(self._tickets)
        heapq.heappush(self._agenda, (self._now + int(delay * 1e6) + 1, strand.ticket, strand))

    def suspend(self, timeout=None):
        """Until the timeout, or until somebody wakes this strand."""
        if self._closing:
            raise greenlet.GreenletExit
        if timeout is not None:
            self.wake(getcurrent(), timeout)
        # asyncio keeps the running loop and its task for each real thread, which all strands share.
        loop = asyncio._get_running_loop()
        if task := loop and asyncio.current_task():
            asyncio._leave_task(loop, task)
        asyncio._set_running_loop(None)
        try:
            self._hub.switch()
        finally:
            asyncio._set_running_loop(loop)
            if task:
                asyncio._enter_task(loop, task)

    def sleep(self, seconds):
        self.suspend(seconds)

    async def asleep(self, seconds):
        await asyncio.sleep(seconds)

    def lag(self):
        """A round trip: mostly short, now and then long enough for others to get far ahead."""
        self.suspend(self.random.random() * (0.05 if self.random.random() < 0.1 else 0.002))

    def run(self, until):
        """Until every thread has ended or waits for good, or they have switched too often to be at work."""
        for _ in range(_MOST_SWITCHES):
            if not self._agenda or until():
                return
            time, ticket, strand = heapq.heappop(self._agenda)
            if ticket != strand.ticket:
                continue
            self._now = time
            if strand.process and strand.process.frozen_until > time:
                self.wake(strand, (strand.process.frozen_until - time) / 1e6 + self.random.random() * 1e-3)
            else:
                strand.ticket = None
                strand.switch()

    def close(self):
        """Threads of killed processes get to unwind, so that no collector runs them in a later history."""
        self.run(until=lambda: False)
        self._closing = True
        for strand in list(self.strands):
            strand.throw()


class Lock:
    def __init__(self):
        self._scheduler = Scheduler.current
        self._held = False
        self._waiting = []

    def acquire(self, blocking=True, timeout=-1):
        scheduler, strand = self._scheduler, getcurrent()
        end = None if timeout < 0 else scheduler.now() + micros(timeout)
        while self._held:
            if not blocking or (end is not None and scheduler.now() >= end):
                return False
            self._waiting.append(strand)
            try:
                scheduler.suspend(None if end is None else (end - scheduler.now()) / 1e6)
            finally:
                self._waiting.remove(strand)
        self._held = True
        return True

    def release(self):
        if not self._held:
            raise RuntimeError("release unlocked lock")
        self._held = False
        for strand in self._waiting:  # any of them may win
            self._scheduler.wake(strand, self._scheduler.random.random() * 1e-3)

    def locked(self):
        return self._held

    __enter__ = acquire

    def __exit__(self, *exception):
        self.release()


class Event:
    def __init__(self):
        self._unset = Lock()
        self._unset.acquire()

    def is_set(self):
        return not self._unset._held

    def set(self):
        if not self.is_set():
            self._unset.release()

    def clear(self):
        self._unset.acquire(blocking=False)

    def wait(self, timeout=None):
        if self._unset.acquire(timeout=-1 if timeout is None else timeout):
            self._unset.release()
        return self.is_set()


class Condition:
    """For futures. Nothing else runs until a thread waits, so it needs no lock."""

    def __init__(self):
        self._notified = Event()

    def __enter__(self):
        pass

    def __exit__(self, *exception):
        pass

    def wait(self, timeout=None):
        return self._notified.wait(timeout)

    def notify_all(self):
        notified, self._notified = self._notified, Event()
        notified.set()


def in_thread(work):
    Scheduler.current.spawn(work, getcurrent().process)


def _thread(target, **options):
    return SimpleNamespace(start=lambda: in_thread(target))


class _Task(asyncio.Task):
    """Sets of tasks must have the same order in every run."""

    def __init__(self, coroutine, *, loop, **options):
        self.number = next(loop.numbers)
        super().__init__(coroutine, loop=loop, **options)

    def __hash__(self):
        return self.number


class EventLoop(asyncio.BaseEventLoop):
    """It runs in a thread of its own until it has no task left."""

    def __init__(self):
        super().__init__()
        self.numbers = itertools.count()
        self._selector = self
        self._scheduler = Scheduler.current
        self._start = self._scheduler.now()
        self._woken = Event()
        self._unfinished = set()
        in_thread(self._serve)

    def create_task(self, coroutine, **options):
        task = _Task(coroutine, loop=self, **options)
        self._unfinished.add(task)
        task.add_done_callback(self._unfinished.discard)
        return task

    def time(self):
        return (self._scheduler.now() - self._start) / 1e6

    def select(self, timeout):
        if timeout != 0:
            self._woken.wait(timeout)
        self._woken.clear()

    def _write_to_self(self):
        self._woken.set()

    def _process_events(self, events):
        pass

    def call_exception_handler(self, context):
        """Tasks that a killed process leaves behind are nobody's concern."""

    def _serve(self):
        asyncio._set_running_loop(self)
        try:
            while self._unfinished or self._ready:
                self._run_once()
        finally:
            asyncio._set_running_loop(None)
            self.close()


def wait_for(coroutine, cancel_after=None):
    loop, done = EventLoop(), Event()
    task = loop.create_task(coroutine)
    task.add_done_callback(lambda task: done.set())
    if cancel_after is not None:
        loop.call_later(cancel_after, task.cancel)
    done.wait()
    return task.result()


_STAND_INS = {
    "threading": SimpleNamespace(
        Lock=Lock, Event=Event, Condition=Condition, Thread=_thread, get_ident=getcurrent
    ),
    "time": SimpleNamespace(monotonic=lambda: Scheduler.current.now() / 1e6),
    "in_thread": in_thread,
}


@contextmanager
def virtual_threads():
    """While it lasts, the driver runs only under a Scheduler."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(("foldline.kernel.", "concurrent.futures._base")) and not name.endswith(
                (".pool", ".clock", ".port")
            ):
                for attribute in _STAND_INS.keys() & vars(module).keys():
                    stack.enter_context(patch.object(module, attribute, _STAND_INS[attribute]))
        yield
