"""An effect's limits and its retries, across processes and under SIGKILL."""

import os
import time
from itertools import pairwise

import pytest
from flows import Declined, chain, thread, types_of

import foldline
from faults.processes import until
from foldline import RetryPolicy, Worker, effect, task


class Marks:
    """Lines in a file, which any process may append to."""

    def __init__(self, folder):
        self.path = folder / "marks"
        self.path.touch()

    def add(self, what):
        with self.path.open("a") as file:
            file.write(f"{what} {os.getpid()} {time.time()}\n")

    def all(self):
        lines = (line.split() for line in self.path.read_text().splitlines())
        return [(what, int(pid), float(at)) for what, pid, at in lines]


@pytest.fixture
def marks(tmp_path):
    return Marks(tmp_path)


@pytest.fixture
def log(durable_url):
    """The lease must outlast the stalls of a busy machine: a process that loses it loses its slots."""
    with foldline.connect(durable_url, lease=1.5) as opened:
        yield opened


def test_limits_hold_across_workers_and_a_killed_one_leaks_no_slot(log, fork, marks):
    def paying(hangs):
        @effect(concurrency=2, rate="6/s")
        def charge():
            marks.add("in")
            time.sleep(600 if hangs else 0.02)
            marks.add("out")

        def pay(state):
            charge()

        return chain(log, pay)

    names = [f"t{n}" for n in range(12)]
    for name in names[:2]:
        paying(False).start({}, thread(name))
    doomed = fork(Worker(paying(True)).run)
    until(lambda: len(marks.all()) == 2)
    for name in names[2:]:
        paying(False).start({}, thread(name))
    for _ in range(2):
        fork(Worker(paying(False)).run)
    until(lambda: all("Interrupted" in types_of(log, name) for name in names[2:]))
    assert len(marks.all()) == 2 and not any(log.thread(name).effects for name in names[2:])
    doomed.kill()
    until(lambda: log.counts()["done"] + log.counts()["in_doubt"] == 12)
    until(lambda: log.counts()["in_doubt"] == 2)
    inside, starts = 0, [at for what, _, at in marks.all() if what == "in"]
    for what, _, _ in marks.all()[2:]:
        inside += 1 if what == "in" else -1
        assert inside <= 2
    # A start is noted a moment after it is counted.
    assert len(starts) == 12 and all(later - at > 0.8 for at, later in zip(starts, starts[6:], strict=False))


@pytest.mark.parametrize("what", ["node", "task", "effect"])
def test_attempts_count_across_killed_workers(fresh_url, fork, marks, what):
    policy = RetryPolicy(0.3, backoff_factor=1, jitter=False)

    def fail():
        marks.add("attempt")
        raise Declined

    def node(state):
        if what == "task":
            return task(fail, retry_policy=policy)().result()
        return effect(fail, fails_on=Declined, retry=policy)() if what == "effect" else fail()

    def one_turn():
        while not Worker(graph).run_due():
            time.sleep(0.01)
        time.sleep(600)

    with foldline.connect(fresh_url("sqlite")) as log:
        graph = chain(log, node, retry_policy=policy if what == "node" else None)
        graph.start({}, thread())
        while log.thread("t").status != "failed":
            made = len(marks.all())
            worker = fork(one_turn)
            until(lambda: len(marks.all()) > made and log.thread("t").status in ("waiting", "failed"))  # noqa: B023
            worker.kill()
    times = [at for _, _, at in marks.all()]
    assert len(times) == 3 and all(later - at >= 0.29 for at, later in pairwise(times))
