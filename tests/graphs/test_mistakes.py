"""A new user's mistakes get an error that names the cause. No argument is ignored."""

import operator
import threading
from typing import Annotated, TypedDict

import pytest
from flows import State, chain, thread

import foldline
from foldline import START, CachePolicy, Command, RetryPolicy, Send, StateGraph
from foldline.cache.memory import InMemoryCache


def node(state):
    return {"n": 1}


async def coroutine(state):
    return {}


def generator(state):
    yield {}


def builder(action=node, **options):
    return StateGraph(State).add_node("a", action, **options).add_edge(START, "a")


def logged(action=node):
    return builder(action).compile(foldline.connect("memory:"))


def schema(hint):
    return StateGraph(TypedDict("Schema", {"key": hint}))


def cached(**options):
    return builder(cache_policy=CachePolicy(**options)).compile(cache=InMemoryCache())


MISTAKES = {
    "a schema is": lambda: StateGraph({"n": int}),
    "must take two values": lambda: schema(Annotated[list, operator.neg]),
    "only one has keys": lambda: StateGraph(dict, input_schema=State).compile(),
    "of StateGraph: schema": lambda: StateGraph(State, schema=dict),
    "of add_node: retries": lambda: builder(retries=RetryPolicy()),
    "of compile: saver": lambda: builder().compile(saver=None),
    "needs a function": lambda: StateGraph(State).add_node("a"),
    "must be a function": lambda: builder({"n": 1}).compile(),
    "compile it first": lambda: builder(builder()).compile(),
    "cannot be a generator": lambda: builder(generator).compile(),
    "must take the state": lambda: builder(lambda: None).compile(),
    "'user', which nothing fills": lambda: builder(lambda state, user: None).compile(),
    "expected the name of a node": lambda: builder().add_edge("a", node),
    r"name of a node, not \['a'\]": lambda: builder().add_edge(START, ["a"]),
    "Did you mean 'approve'": lambda: builder().add_node("approve", node).add_edge("a", "aprove").validate(),
    "router .* must be a function": lambda: builder().add_conditional_edges("a", {"x": "a"}).compile(),
    "is a RetryPolicy": lambda: builder(retry_policy=3),
    "retries cannot be": lambda: builder(retry_policy=RetryPolicy(max_attempts="3")),
    "retry_on of node a": lambda: builder(retry_policy=RetryPolicy(retry_on="KeyError")),
    "must be a CachePolicy": lambda: builder(cache_policy=60),
    "ttl of a CachePolicy": lambda: CachePolicy(ttl=-1),
    "must be a cache": lambda: builder().compile(cache={}),
    "has no cache": lambda: builder().compile().clear_cache(),
    "clear_cache names 'b'": lambda: cached().clear_cache(["b"]),
    "must return text or bytes": lambda: cached(key_func=len).invoke({}),
    "give its CachePolicy a key_func": lambda: cached().invoke({"value": threading.Lock()}),
    "timeout must be seconds": lambda: builder(timeout="5s"),
    "use foldline.connect": lambda: builder().compile("sqlite:///log.db"),
    "breakpoints are names": lambda: builder().compile(interrupt_before=node),
    "a plain function": lambda: builder().compile(interrupt_before={"a": coroutine}),
    "needs a thread": lambda: logged().invoke({}),
    "a config is a dict": lambda: logged().invoke({}, "t"),
    "'configurable' in a config": lambda: logged().invoke({}, {"configurable": "t"}),
    "'tags' in a config": lambda: logged().invoke({}, thread() | {"tags": "x"}),
    "max_concurrency must be": lambda: logged().invoke({}, thread() | {"max_concurrency": 0}),
    "unsupported argument: thread_id": lambda: logged().invoke({}, thread(), thread_id="t"),
    "unsupported argument: mode": lambda: next(logged().stream({}, thread(), mode="values")),
    "must be a RunControl": lambda: logged().invoke({}, thread(), control=True),
    "version is": lambda: logged().invoke({}, thread(), version="v3"),
    "stream_mode cannot be 'tools'": lambda: next(logged().stream({}, thread(), stream_mode="tools")),
    "print_mode cannot be True": lambda: logged().invoke({}, thread(), print_mode=True),
    "output_keys names 'x'": lambda: logged().invoke({}, thread(), output_keys="x"),
    "the input must be a dict": lambda: logged().invoke("hello", thread()),
    "has no checkpoint '7a'": lambda: logged().invoke(None, thread(checkpoint_id="7a")),
    "forget an await": lambda: logged(lambda state: _Awaitable()).invoke({}, thread()),
    "only Command.PARENT": lambda: logged(lambda state: Command(graph="other")).invoke({}, thread()),
    "has no parent": lambda: logged(lambda state: Command(graph=Command.PARENT)).invoke({}, thread()),
    "value for 'value' that cannot be logged": lambda: logged(lambda s: {"value": node}).invoke({}, thread()),
    "sends a a value that cannot": lambda: logged(lambda state: Send("a", node)).invoke({}, thread()),
    "not a Command": lambda: logged(lambda s: chain(None, node).invoke(Command(resume=1))).invoke(
        {}, thread()
    ),
    "a list of inputs": lambda: builder().compile().batch({"n": 1}),
    "1 inputs but 2 configs": lambda: logged().batch([{}], [thread(), thread("u")]),
    "limit must be": lambda: logged().get_state_history(thread(), limit=-1),
    "list of StateUpdate": lambda: logged().bulk_update_state(thread(), [{"n": 1}]),
    "cannot address a parent": lambda: logged().update_state(thread(), Command(graph=Command.PARENT)),
    "step_timeout is not": lambda: setattr(builder().compile(), "step_timeout", 1),
    "a copy cannot change name": lambda: builder().compile().copy({"name": "other"}),
    "has no log": lambda: builder().compile().get_state(thread()),
}


class _Awaitable:
    def __await__(self):
        yield


@pytest.mark.parametrize("message", MISTAKES)
def test_the_error_says_what_is_wrong(message):
    with pytest.raises(foldline.FoldlineError, match=message):
        MISTAKES[message]()
