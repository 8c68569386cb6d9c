"""Children that a test can kill and freeze. They are forked, so they share its graphs and start at once."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

PATIENCE = 60
"""Seconds. No test waits this long unless it fails."""

FORK = multiprocessing.get_context("fork")


def until(condition, retry_seconds=PATIENCE):
    deadline, pause = time.monotonic() + retry_seconds, 0.002
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return found


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Child:
    def __init__(self, function, *args):
        self._outcome, writer = FORK.Pipe(duplex=False)
        self._process = FORK.Process(target=_report, args=(writer, function, args), daemon=True)
        self._process.start()
        writer.close()

    @property
    def alive(self):
        return self._process.is_alive()

    def outcome(self):
        """What the function returned, or the exception that it raised."""
        assert self._outcome.poll(PATIENCE), "the child is stuck"
        return self._outcome.recv()

    def was_killed(self):
        until(lambda: not self.alive)
        return self._process.exitcode == -signal.SIGKILL

    def signal(self, number):
        os.kill(self._process.pid, number)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def freeze_outside_a_write(self, log):
        """Frozen within its heartbeat, it would keep the write lock of SQLite or of a folder."""
        while True:
            self.freeze()
            writer = threading.Thread(target=log.store.put, args=(("probe",), "write", {}))
            writer.start()
            writer.join(2)
            if not writer.is_alive():
                return
            self.thaw()
            writer.join()

    def kill(self):
        self._process.kill()
        self._process.join()
        self._outcome.close()


def _report(pipe, function, args):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        outcome = function(*args)
    except BaseException as error:
        outcome = error
    pipe.send(outcome)


@pytest.fixture
def fork():
    """`fork(function, *args)` gives a Child, which does not outlive the test."""
    children = []

    def start(function, *args):
        children.append(Child(function, *args))
        return children[-1]

    yield start
    for child in children:
        child.kill()


@pytest.fixture
def race(request, fork):
    """`race(f, g)` lets both go at one moment, and gives their outcomes.

    They are processes, or threads where the test's log is in memory.
    """
    in_memory = "log_url" in request.fixturenames and request.getfixturevalue("log_url") == "memory:"

    def run(*functions):
        barrier = FORK.Barrier(len(functions))

        def runner(function):
            barrier.wait(PATIENCE)
            return function()

        if not in_memory:
            return [child.outcome() for child in [fork(runner, function) for function in functions]]
        with ThreadPoolExecutor(len(functions)) as pool:
            futures = [pool.submit(runner, function) for function in functions]
        return [future.exception() or future.result() for future in futures]

    return run
