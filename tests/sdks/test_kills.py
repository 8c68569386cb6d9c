"""SIGKILL before and after each commit and each call of a tool; new processes then finish the thread."""

import itertools
import json
from collections import Counter
from urllib.request import ProxyHandler, build_opener

import pytest
from faults.processes import die

from foldline import NOT_DONE, EffectInDoubt, NotFound, connect, effect
from sdks.libraries import CONFIG, AgentsSdk, PydanticAi, answers, workflow
from sdks.model_api import script

PROMPT = script([("look_up", {}), ("pay", {"order": "A"})], [("refund", {"order": "B"})])


def process(sdk, url, fatal_point=None):
    """Runs the thread to its end from wherever it stands, as an application with an operator would."""
    points, log = itertools.count(), connect(url, lease=30 if fatal_point is None else 0.05)

    def with_points(function, *args):
        for step in ("before", "after"):
            if next(points) == fatal_point:
                die()
            if step == "before":
                result = function(*args)
        return result

    def call_shop(what):
        with_points(build_opener(ProxyHandler({})).open, f"{sdk.api.url}/shop", json.dumps(what).encode())
        return what

    append = log.event_store.backend.append
    log.event_store.backend.append = lambda batch: with_points(append, batch)

    def look_up() -> str:
        return call_shop("found")

    @effect
    def pay(order: str) -> str:
        return call_shop(f"paid {order}")

    @effect
    def refund(order: str) -> str:
        return call_shop(f"refunded {order}")

    async def talk(prompt):
        return await sdk.run(sdk.agent(look_up, pay, approved=[refund]), prompt)

    graph = workflow(log, talk)
    try:
        log.thread("t")
    except NotFound:
        graph.invoke(PROMPT, CONFIG)
    while (thread := log.thread("t")).status != "done":
        try:
            graph.invoke(answers(log) if thread.status == "waiting" else None, CONFIG)
        except EffectInDoubt as doubt:
            return doubt.key
    return None


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("library", [PydanticAi, AgentsSdk])
def test_a_kill_at_any_point_repeats_no_effect_and_no_recorded_call(library, streams, api, fresh_url, fork):
    sdk = library(api, streams)
    assert process(sdk, fresh_url("sqlite")) is None  # so that the children find every module loaded
    doubts = 0
    for point in itertools.count(step=1 if streams else 3):  # both have the same points
        api.reset()
        url = fresh_url("sqlite")
        first = fork(process, sdk, url, point)
        if not first.was_killed():
            assert first.outcome() is None
            break
        with connect(url) as log:
            events = list(log.events("t", everything=True)) if log.threads() else []
        recorded = [str(event.event) for event in events if event.type == "CallCompleted"]
        recorded_turns = sum("@model#" in data for data in recorded)
        asked_before, calls_before = len(api.turns), len(api.calls)

        if key := fork(process, sdk, url).outcome():
            assert isinstance(key, str), key
            doubts += 1
            settle(url, key, api.calls, recorded_turns)
            assert fork(process, sdk, url).outcome() is None

        with connect(url) as log:
            assert log.thread("t").values["output"] == "Done: found | paid A | refunded B"
        assert api.turns[asked_before:] == [0, 1, 2][recorded_turns:], point
        assert Counter(call for call in api.calls if call != "found") == {"paid A": 1, "refunded B": 1}, point
        if any("@look_up#" in data for data in recorded):
            assert "found" not in api.calls[calls_before:], point
    assert point > 20
    assert doubts >= (8 if streams else 2)


def settle(url, key, calls, recorded_turns):
    result = "paid A" if recorded_turns == 1 else "refunded B"
    with connect(url) as log:
        log.resolve(key, result if result in calls else NOT_DONE, actor="li")
