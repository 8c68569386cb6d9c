"""A KeyboardInterrupt can come at any moment in the kernel."""

import itertools
import sys

import pytest
from flows import chain, thread

from foldline import NOT_DONE, EffectInDoubt, effect
from foldline.testing import Sandbox

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def interrupted(work, at):
    """Whether the work got that far. Python looks for signals as a call begins or a built-in returns."""
    moments = itertools.count()

    def profile(frame, event, argument):
        in_kernel = frame.f_globals.get("__name__", "").startswith("foldline.kernel")
        if in_kernel and event in ("call", "c_return") and next(moments) == at:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(moments) > at


def test_the_same_process_finishes_the_thread_with_one_charge():
    charges = []
    charge = effect(lambda: charges.append(1) or "paid", name="charge", key=lambda: "order")

    def pay(state):
        return {"seen": [charge()]}

    for at in itertools.count():
        charges.clear()
        log = Sandbox().log
        graph = chain(log, pay)

        def submit(graph=graph):
            return graph.invoke({"request_id": "r"}, thread())

        if not interrupted(submit, at):
            break
        try:
            submit()
        except EffectInDoubt:
            log.resolve("order", "paid" if charges else NOT_DONE)
        assert (submit()["seen"], charges, log.thread("t").status) == (["paid"], [1], "done"), at
    assert at > 300
