"""Graphs that a node calls: with objects in their state, with a saver of their own, in the background."""

import asyncio
import operator
import subprocess
import sys
import threading
from typing import Annotated, Any, TypedDict

import pytest

import foldline
from foldline import START, Command, effect, interrupt

THREAD = {"configurable": {"thread_id": "1"}}


class Count(TypedDict):
    n: Annotated[int, operator.add]


class Work(TypedDict):
    client: Any
    result: Any


class Result(TypedDict):
    result: Any


class Client:
    def __init__(self, account="shop"):
        self.account, self.lock = account, threading.Lock()

    def fetch(self):
        return f"from {self.account}"


def chain(lib, schema, *nodes, saver=None):
    builder = lib.StateGraph(schema).add_sequence([(f"n{index}", node) for index, node in enumerate(nodes)])
    return builder.add_edge(START, "n0").compile(saver)


def fetch(state):
    return {"result": state["client"].fetch()}


def test_a_child_without_a_checkpointer_holds_any_object(agree):
    def program(lib):
        given = chain(lib, Work, lambda state: state, fetch, saver=False)
        made = chain(lib, Work, lambda state: {"client": Client("its own")}, fetch, saver=False)

        def node(state):
            output = given.invoke({"client": (client := Client())})
            return {"result": [output["result"], output["client"] is client]}

        return [
            chain(lib, Result, n, saver=lib.InMemorySaver()).invoke({"result": 0}, THREAD)
            for n in (node, made)
        ]

    assert agree(program) == [{"result": ["from shop", True]}, {"result": "from its own"}]


def test_an_object_in_a_childs_input_is_there_again_after_each_pause(memory):
    paid = []
    pay = effect(lambda account: paid.append(account), name="pay")

    def ask(state):
        interrupt("Go on?")
        return state

    child = chain(foldline, Work, lambda state: pay(state["client"].account), ask, ask, fetch, saver=False)
    graph = chain(foldline, Result, lambda state: child.invoke({"client": Client()}), saver=memory)
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume=1), THREAD)
    assert graph.invoke(Command(resume=1), THREAD) == {"result": "from shop"} and paid == ["shop"]


def test_calls_that_differ_only_in_their_object_keep_their_own_records(memory):
    paid, accounts = [], ["a", "b"]
    pay = effect(lambda account: paid.append(account) or f"paid {account}", name="pay")
    child = chain(foldline, Work, lambda state: {"result": pay(state["client"].account)}, saver=False)

    def node(state):
        receipts = [child.invoke({"client": Client(account)})["result"] for account in accounts]
        interrupt("Go on?")
        return {"result": receipts}

    graph = chain(foldline, Result, node, saver=memory)
    graph.invoke({}, THREAD)
    accounts.reverse()
    assert graph.invoke(Command(resume=1), THREAD) == {"result": ["paid b", "paid a"]} and paid == ["a", "b"]


@pytest.mark.parametrize("uses_it", [False, True])
def test_an_object_that_a_childs_node_made_is_lost_in_a_pause(memory, uses_it):
    last = fetch if uses_it else lambda state: {**state, "result": "fine"}
    nodes = (lambda state: {"client": Client()}, lambda state: {"result": interrupt("Go on?")}, last)
    graph = chain(foldline, Result, chain(foldline, Work, *nodes, saver=False), saver=memory)
    graph.invoke({}, THREAD)
    if uses_it:
        with pytest.raises(foldline.UnavailableValue, match="'client' could not be stored"):
            graph.invoke(Command(resume=1), THREAD)
    else:
        assert graph.invoke(Command(resume=1), THREAD) == {"result": "fine"}


def test_a_child_with_a_checkpointer_still_refuses_an_object(memory):
    child = chain(foldline, Work, fetch)
    with pytest.raises(foldline.UnstorableValue):
        chain(foldline, Result, lambda state: child.invoke({"client": Client()}), saver=memory).invoke(
            {}, THREAD
        )


@pytest.mark.parametrize(("own_config", "counts"), [(True, [1, 2]), (False, [1, 1])])
def test_a_child_uses_its_own_saver_if_it_is_given_a_config_of_its_own(agree, own_config, counts):
    def program(lib):
        child = chain(lib, Count, lambda state: {"n": 1}, saver=lib.InMemorySaver())

        def node(state, config):
            return {"result": child.invoke({"n": 0}, THREAD if own_config else config)["n"]}

        graph = chain(lib, Result, node, saver=lib.InMemorySaver())
        return [graph.invoke({"result": 0}, THREAD)["result"] for _ in "12"]

    assert agree(program) == counts


@pytest.mark.parametrize("logged", [False, True])
@pytest.mark.parametrize("in_thread", [False, True])
def test_a_graph_that_starts_after_its_node_has_returned_runs_by_itself(agree, logged, in_thread):
    async def program(lib):
        child, over, jobs = chain(lib, Count, lambda state: {"n": 1}), asyncio.Event(), []

        async def background():
            if not in_thread:
                return await child.ainvoke({"n": 1})
            await over.wait()
            return await asyncio.to_thread(child.invoke, {"n": 1})

        async def node(state):
            jobs.append(asyncio.create_task(background()))
            return {"result": "started"}

        graph = chain(lib, Result, node, saver=lib.InMemorySaver() if logged else None)
        output = await graph.ainvoke({"result": 0}, THREAD)
        over.set()
        return output, await jobs[0]

    assert agree(program) == ({"result": "started"}, {"n": 2})


UNDER_GEVENT = """
from gevent import monkey
monkey.patch_all()
import asyncio, gevent, foldline
from typing import TypedDict

@foldline.effect
async def pay(n):
    await asyncio.sleep(0.01)
    return n + 1

@foldline.task
def add(n):
    return n + 1

async def first(state):
    return {"n": await add(await pay(state["n"]))}

def second(state):
    return {"n": add(child.invoke(state)["n"]).result()}

def builder(*nodes):
    return foldline.StateGraph(TypedDict("State", {"n": int})).add_sequence(nodes).set_entry_point("first")

child, graph = builder(first).compile(), builder(first, second).compile(foldline.connect("sqlite:///log.db"))
threads = ({"configurable": {"thread_id": str(number)}} for number in range(9))
jobs = [gevent.spawn(graph.invoke, {"n": 0}, next(threads)) for _ in range(4)]
assert [job.get() for job in jobs] == [{"n": 5}] * 4
assert asyncio.run(graph.ainvoke({"n": 0}, next(threads))) == {"n": 5}
assert graph.invoke({"n": 0}, next(threads)) == {"n": 5}
"""


def test_async_nodes_run_under_gevent(tmp_path):
    done = subprocess.run([sys.executable, "-c", UNDER_GEVENT], cwd=tmp_path, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()
