"""What Foldline promises of tasks, beyond what LangGraph does."""

import asyncio
import concurrent.futures
import contextlib
import gc
import os
import subprocess
import sys
import threading

import pytest

import foldline
from foldline import Command, RetryPolicy, effect, interrupt
from foldline.func import entrypoint, task

THREAD = {"configurable": {"thread_id": "t"}}
QUICK = RetryPolicy(initial_interval=0.001, jitter=False)


class Declined(Exception):
    pass


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_pause_stops_no_sibling_even_one_that_has_not_started(memory, mode):
    ran = []

    @task
    def work(n):
        if n in (0, 2):
            return interrupt(n)
        ran.append(n)
        return n

    async def gathering(count):
        return await asyncio.gather(*map(work, range(count)))

    def waiting(count):
        return [future.result() for future in [work(n) for n in range(count)]]

    flow = entrypoint(checkpointer=memory)(waiting if mode == "sync" else gathering)
    config = {**THREAD, "max_concurrency": 1}
    first, second = flow.invoke(5, config)["__interrupt__"]
    assert ran == [1, 3, 4]
    assert flow.invoke(Command(resume={second.id: "b"}), config)["__interrupt__"] == [first]
    assert flow.invoke(Command(resume={first.id: "a"}), config) == ["a", 1, "b", 3, 4]
    assert ran == [1, 3, 4]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_caller_cannot_catch_its_way_past_a_pause(memory, mode):
    sent = []
    approve, send = task(lambda: interrupt("send?")), effect(lambda: sent.append(1))

    def catching(_):
        with contextlib.suppress(BaseException):
            approve().result()
        send()

    async def gathering(_):
        await asyncio.gather(approve(), return_exceptions=True)
        send()

    flow = entrypoint(checkpointer=memory)(catching if mode == "sync" else gathering)
    assert flow.invoke(1, THREAD)["__interrupt__"][0].value == "send?"
    assert sent == []


CRASHING = """
import os, sys, foldline
from foldline.func import entrypoint, task

@task
def step(name):
    print(name, flush=True)
    if name == "second" and "crash" in sys.argv:
        os._exit(9)
    return (name, {1})

@entrypoint(checkpointer=foldline.connect("sqlite:///log.db", lease=0.2))
def flow(_):
    return [step("first").result(), step("second").result()]

print(flow.invoke(1 if "crash" in sys.argv else None, {"configurable": {"thread_id": "t"}}))
"""


def test_after_a_crash_only_the_task_that_was_cut_off_runs_again(tmp_path):
    def run(*args):
        command = [sys.executable, "-c", CRASHING, *args]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True).stdout.splitlines()

    assert run("crash") == ["first", "second"]
    assert run() == ["second", "[('first', {1}), ('second', {1})]"]


def test_a_fork_runs_a_task_again_but_not_its_effect(memory):
    ran = []
    charge = effect(lambda: ran.append("charge"))
    pay = task(lambda: ran.append("task") or charge())
    flow = entrypoint(checkpointer=memory)(lambda _: pay().result())
    flow.invoke(1, THREAD)
    flow.invoke(None, next(state for state in flow.get_state_history(THREAD) if state.next).config)
    assert ran == ["task", "charge", "task"]


def test_a_doubt_in_a_task_stops_the_thread_until_it_is_resolved(memory):
    calls = []

    @effect
    def charge():
        calls.append(1)
        raise ConnectionError

    pay = task(lambda: charge(), retry_policy=QUICK)
    flow = entrypoint(checkpointer=memory)(lambda _: pay().result())
    with pytest.raises(foldline.EffectInDoubt) as raised:
        flow.invoke(1, THREAD)
    memory.resolve(raised.value.key, "receipt")
    assert (flow.invoke(None, THREAD), calls) == ("receipt", [1])


def test_a_retried_task_repeats_only_the_effect_that_surely_failed(memory):
    calls = []

    @effect(fails_on=Declined, key=lambda name: name)
    def call(name):
        calls.append(name)
        if name == "charge" and len(calls) < 4:
            raise Declined
        return name

    pay = task(lambda: [call("reserve"), call("charge")], retry_policy=QUICK)
    assert entrypoint(checkpointer=memory)(lambda _: pay().result()).invoke(1, THREAD) == [
        "reserve",
        "charge",
    ]
    assert calls == ["reserve", "charge", "charge", "charge"]


def test_a_decline_that_the_caller_acted_on_is_not_retried_on_replay(memory):
    calls = []

    @effect(fails_on=Declined)
    def charge(provider):
        calls.append(provider)
        if provider == "a":
            raise Declined

    pay = task(lambda provider: charge(provider), retry_policy=QUICK)

    @entrypoint(checkpointer=memory)
    def flow(_):
        try:
            pay("a").result()
        except Declined:
            pay("b").result()
        return interrupt("ship?")

    flow.invoke(1, THREAD)
    assert flow.invoke(Command(resume="yes"), THREAD) == "yes"
    assert calls == ["a", "a", "a", "b"]


def test_a_decline_that_fails_the_run_is_tried_anew_when_it_is_continued(memory):
    calls = []

    @effect(fails_on=Declined)
    def charge():
        calls.append(1)
        if len(calls) == 1:
            raise Declined
        return "paid"

    flow = entrypoint(checkpointer=memory)(lambda _: task(lambda: charge())().result())
    with pytest.raises(Declined):
        flow.invoke(1, THREAD)
    assert flow.invoke(None, THREAD) == "paid"


def test_abort_in_a_task_compensates(memory):
    undone = []
    book = effect(lambda seat: seat, compensate=lambda result, seat: undone.append(seat))

    @task
    def trip():
        book("12A")
        raise foldline.Abort("no hotel")

    with pytest.raises(foldline.Abort):
        entrypoint(checkpointer=memory)(lambda _: trip().result()).invoke(1, THREAD)
    assert undone == ["12A"]


def test_results_go_by_arguments_and_other_arguments_are_refused(memory, monkeypatch):
    monkeypatch.setattr("foldline.kernel.driver.delivery.GRACE", 0.01)
    order, ran = ["a", "b"], []
    upper = task(lambda name, client: ran.append(name) or name.upper())

    @entrypoint(checkpointer=memory)
    def flow(_):
        results = {name: upper(name, threading.Lock()).result() for name in order}
        interrupt(1), interrupt(2)
        return results

    flow.invoke(1, THREAD)
    order[:] = ["a", "c"]
    with pytest.raises(foldline.EffectConflict, match="other arguments"):
        flow.invoke(Command(resume="x"), THREAD)
    order[:] = ["b", "a"]
    flow.invoke(None, THREAD)
    assert (flow.invoke(Command(resume="y"), THREAD), ran) == ({"a": "A", "b": "B"}, ["a", "b"])


def test_a_chat_that_is_rebuilt_on_replay_is_the_same_argument(memory):
    ran = []
    reply = task(lambda messages: ran.append(1) or ("ai", "hello"))

    @entrypoint(checkpointer=memory)
    def flow(text):
        return reply(foldline.add_messages([], [("user", text)])).result(), interrupt("more?")

    flow.invoke("hi", THREAD)
    assert (flow.invoke(Command(resume="no"), THREAD), ran) == ((("ai", "hello"), "no"), [1])


def test_thousands_of_nested_tasks_share_few_threads(tmp_path):
    used = set()

    @task
    def leaf(n):
        used.add(threading.get_ident())
        return n

    @task
    def branch(n):
        return sum(done.result() for done in concurrent.futures.as_completed(map(leaf, range(n))))

    with foldline.connect(f"sqlite:///{tmp_path}/log.db") as log:
        flow = entrypoint(checkpointer=log)(lambda n: sum(f.result() for f in [branch(20) for _ in range(n)]))
        assert flow.invoke(100, THREAD) == 100 * sum(range(20))
    assert len(used) < 200


def test_thousands_of_async_tasks_run_at_once_and_share_few_threads(tmp_path):
    count, used = 1500, set()
    barrier = asyncio.Barrier(count)
    blocking = task(lambda: used.add(threading.get_ident()))

    @task
    async def meet():
        await barrier.wait()
        await blocking()
        return threading.active_count()

    async def flow(_):
        return max(await asyncio.gather(*(meet() for _ in range(count))))

    before = threading.active_count()
    with foldline.connect(f"sqlite:///{tmp_path}/log.db") as log:
        assert asyncio.run(entrypoint(checkpointer=log)(flow).ainvoke(1, THREAD)) < before + 200


def test_max_concurrency_bounds_tasks_and_nesting_does_not_deadlock():
    running, most = [], []

    @task
    async def descend(depth):
        if depth:
            return sum(await asyncio.gather(descend(depth - 1), descend(depth - 1)))
        running.append(1)
        await asyncio.sleep(0.001)
        most.append(len(running))
        return running.pop()

    @entrypoint()
    async def flow(depth):
        return await descend(depth)

    assert (flow.invoke(4, {"max_concurrency": 1}), max(most)) == (16, 1)


def test_nesting_has_a_limit():
    @task
    async def descend(depth):
        return depth and await descend(depth - 1) + 1

    flow = entrypoint()(lambda depth: descend(depth).result())
    assert flow.invoke(199) == 199
    with pytest.raises(foldline.LimitExceeded, match="200 tasks deep"):
        flow.invoke(200)


def test_a_sync_task_times_out_and_its_retry_counts(memory):
    release, tries = threading.Event(), []

    @task(timeout=0.2, retry_policy=QUICK)
    def fetch():
        tries.append(1)
        return release.wait(30) if len(tries) == 1 else "second"

    flow = entrypoint(checkpointer=memory)(lambda _: fetch().result())
    assert flow.invoke(1, THREAD) == "second"
    release.set()


def test_a_cancelled_future_ends_its_task(memory):
    @entrypoint(checkpointer=memory)
    async def flow(_):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(task(asyncio.sleep)(600), 0.01)
        return "went on"

    assert asyncio.run(flow.ainvoke(1, THREAD)) == "went on"


def test_tasks_that_nobody_waits_for_finish_and_their_failures_are_reported(caplog):
    ran = []

    @task
    def forgotten(n):
        ran.append(1 / n)

    entrypoint()(lambda _: len([forgotten(0), forgotten(1)])).invoke(1)
    assert ran == [1]
    for _ in range(500):  # its thread may hold the future for a moment longer
        gc.collect()
        if caplog.text or threading.Event().wait(0.01):
            break
    assert "task forgotten in node" in caplog.text and "ZeroDivisionError" in caplog.text


def test_requests_workers_and_methods(memory):
    class Desk:
        greeted = 0

        @task
        def greet(self, name):
            self.greeted += 1
            return f"hello {name}"

    desk = Desk()
    flow = entrypoint(checkpointer=memory)(lambda order: desk.greet(order["name"]).result())
    order = {"request_id": "r1", "name": "li"}
    flow.start(order, THREAD)
    assert [flow.invoke(None, THREAD), flow.invoke(order, THREAD), desk.greeted] == [
        "hello li",
        "hello li",
        1,
    ]
    with pytest.raises(foldline.RequestConflict):
        flow.invoke({**order, "name": "wu"}, THREAD)


def test_misuse_is_refused(memory):
    with pytest.raises(foldline.OutsideRun, match="task getpid"):
        task(os.getpid)()
    with pytest.raises(foldline.UnstorableValue, match="the result of task lock"):
        entrypoint(memory)(lambda _: task(threading.Lock, name="lock")().result()).invoke(1, THREAD)
    with pytest.raises(foldline.InvalidArgument, match="no option retries"):
        task(retries=QUICK)
    with pytest.raises(foldline.InvalidArgument, match="RetryPolicy"):
        task(print, retry_policy=3)
    with pytest.raises(foldline.InvalidArgument, match="get_stream_writer"):
        entrypoint()(lambda n: (yield n))
    with pytest.raises(foldline.InvalidArgument, match=r"@entrypoint\(\)"):
        entrypoint(lambda n: n)


def test_a_pause_shows_no_earlier_output_and_state_can_be_edited(memory):
    flow = entrypoint(memory)(lambda n, previous: {"sum": previous["sum"] + interrupt(n)})
    flow.update_state(THREAD, {"sum": 10})
    assert list(flow.invoke(1, THREAD)) == ["__interrupt__"]
    assert flow.invoke(Command(resume=5), THREAD) == {"sum": 15}


def test_a_sync_call_under_a_running_event_loop_waits_for_its_tasks(memory):
    @task
    def double(n):
        return 2 * n

    @entrypoint(checkpointer=memory)
    def flow(n):
        return double(n).result()

    async def notebook_cell():
        return flow.invoke(21, THREAD)

    assert asyncio.run(notebook_cell()) == 42
