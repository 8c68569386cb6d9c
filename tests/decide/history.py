"""Given events, when a command, then events and a result."""

from typing import NamedTuple

from flows import chain

from foldline.kernel.model import Thread, Tx
from foldline.kernel.model import events as e
from foldline.kernel.model.fold import close_commit

NOW = 1_000_000_000
OWNER = "process.1"


def review(state):
    raise AssertionError("a rule runs no user code")


def pay(state):
    raise AssertionError("a rule runs no user code")


PLAN = chain(None, review, pay, name="orders").plan
REVIEW, PAY = "review:1.0", "pay:1.0"

AT_REVIEW = [
    e.Claimed(OWNER),
    e.GraphUsed(PLAN.name, PLAN.version),
    e.RunStarted([], "r1", "digest of the input"),
    e.NodeRouted("__start__:1.0"),
    e.StepEnded(["review"]),
]
WAITING = [*AT_REVIEW, e.Interrupted(REVIEW, "q", "pay?"), e.NodePaused(REVIEW, ["q"]), e.Released()]
AT_PAY = [*AT_REVIEW, e.NodeCompleted(REVIEW), e.StepEnded(["pay"])]


class Then(NamedTuple):
    events: list
    result: object


class Given:
    def __init__(self, *events):
        self.thread = Thread("t")
        Tx(self.thread, NOW).emit_all(events)
        if events:
            close_commit(self.thread, 1, b"", NOW)

    def when(self, rule, *args, later=0):
        tx = Tx(self.thread, NOW + later)
        result = rule(tx, *args)
        return Then(tx.events, result)
