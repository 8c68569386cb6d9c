"""Coroutines and threads of one node get their own `uuid4()` and `now()` back, in whatever order they ask."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import count

import pytest
from flows import chain, thread, types_of

import foldline
from foldline import Command, RetryPolicy, check, effect, interrupt, replay


class Shop:
    """Rows get their values in the order of `self.order`, which a test changes between attempts."""

    def __init__(self, log):
        self.log, self.order, self.paid, self.attempts = log, "ABC", {}, count()

        @effect
        def charge(row, *values):
            assert row not in self.paid
            self.paid[row] = list(values)

        self.charge = charge

    def graph(self, pay_rows):
        async def pay_all(state):
            self.ready = {row: threading.Event() for row in self.order}
            self.ready[self.order[0]].set()
            values = await pay_rows()
            interrupt("close?")
            return {"value": dict(values)}

        return chain(self.log, pay_all)

    def pay(self, row):
        assert self.ready[row].wait(10)
        values = [foldline.uuid4(), foldline.now(), foldline.uuid4()]
        for following in self.order.partition(row)[2][:1]:
            self.ready[following].set()
        self.charge(row, *values)
        return row, values

    async def apay(self, row):
        await asyncio.to_thread(self.ready[row].wait, 10)
        return self.pay(row)

    def assert_replays(self, pay_rows, order="CBA"):
        graph = self.graph(pay_rows)
        asyncio.run(graph.ainvoke({}, thread()))
        self.order = order
        assert check(graph).ok
        assert asyncio.run(graph.ainvoke(Command(resume=True), thread()))["value"] == self.paid
        assert len({values[0] for values in self.paid.values()}) == len(order)
        assert replay(graph, "t").ok


@pytest.fixture
def shop(memory):
    return Shop(memory)


def test_gathered_coroutines(shop):
    shop.assert_replays(lambda: asyncio.gather(*map(shop.apay, "ABC")))
    assert types_of(shop.log).count("ValueRecorded") == 9


def test_a_task_group_whose_coroutines_are_wrapped(shop):
    async def limited(limit, work):
        async with limit:
            return await work

    async def pay_rows():
        limit = asyncio.Semaphore(3)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(limited(limit, shop.apay(row))) for row in "ABC"]
        return [task.result() for task in tasks]

    shop.assert_replays(pay_rows)


def test_coroutines_that_differ_only_in_their_function(shop):
    async def first():
        return await shop.apay("A")

    async def second():
        return await shop.apay("B")

    shop.order = "AB"
    shop.assert_replays(lambda: asyncio.gather(first(), second()), "BA")


def test_a_coroutine_beside_the_nodes_own_code(shop):
    async def pay_rows():
        beside = asyncio.create_task(shop.apay("A"))
        return [await shop.apay("B"), await beside]

    shop.order = "AB"
    shop.assert_replays(pay_rows, "BA")


def test_threads_of_asyncio(shop):
    shop.assert_replays(lambda: asyncio.gather(*(asyncio.to_thread(shop.pay, row) for row in "ABC")))


def test_threads_of_a_pool(shop):
    async def pay_rows():
        with ThreadPoolExecutor(3) as pool:
            return [job.result() for job in [pool.submit(copy_context().run, shop.pay, row) for row in "ABC"]]

    shop.assert_replays(pay_rows)


def test_threads_that_have_yet_to_start_keep_their_values_when_a_shared_argument_changes(shop):
    def one(row, token):
        return shop.pay(row)

    async def pay_rows():
        token = next(shop.attempts)
        with ThreadPoolExecutor(1) as pool:
            jobs = [pool.submit(copy_context().run, one, row, token) for row in shop.order]
            return [job.result() for job in jobs]

    shop.assert_replays(pay_rows)


@pytest.mark.parametrize("order", ["ABC", "CBA"])
def test_arguments_that_differ_in_each_attempt_or_cannot_be_logged(shop, order):
    async def one(row, token, done, loop):
        done.append(await shop.apay(row))

    async def pay_rows():
        token, done, loop = next(shop.attempts), [], []
        loop.append(loop)
        await asyncio.gather(*(one(row, token, done, loop) for row in "ABC"))
        return done

    shop.assert_replays(pay_rows, order)


def test_a_coroutine_that_had_no_value_yet_leaves_the_others_theirs(memory):
    paid, attempts = [], count()

    @effect
    async def charge(row, id):
        paid.append(row)

    async def one(row, attempt):
        await asyncio.sleep(0.02 * ((row == "A") == bool(attempt)))
        if row == "B" and not attempt:
            raise ConnectionError
        id = foldline.uuid4()
        await charge(row, id)

    async def pay_all(state):
        attempt = next(attempts)
        await asyncio.gather(one("A", attempt), one("B", attempt))

    graph = chain(memory, pay_all, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    asyncio.run(graph.ainvoke({}, thread()))
    assert paid == ["A", "B"]


def test_workers_that_share_a_queue_get_the_values_in_order(shop):
    async def worker(number, rows, done, pauses):
        for row in rows:
            done.append(shop.pay(row))
            if pauses:
                await asyncio.sleep(0)

    async def pay_rows():
        rows, done, pauses = iter("ABCDE"), [], not shop.paid
        await asyncio.gather(*(worker(number, rows, done, pauses) for number in range(2)))
        return done

    shop.order = "ABCDE"
    shop.assert_replays(pay_rows, "ABCDE")


@pytest.mark.parametrize("gathered_first", [False, True])
def test_a_deploy_may_move_the_calls_into_coroutines_or_out_of_them(shop, gathered_first):
    async def pay_rows():
        if gathered_first == bool(shop.paid):
            return [await shop.apay(row) for row in "ABC"]
        return await asyncio.gather(*map(shop.apay, "ABC"))

    shop.assert_replays(pay_rows, "ABC")
