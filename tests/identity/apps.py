"""One program text, run as sync code, as async code and by a worker, in a node, a task or a subgraph.

Test code is written as coroutines. In the sync variants nothing in them suspends, so they are
driven to their end without an event loop.
"""

import asyncio
import functools
import inspect
from contextlib import suppress

from flows import Declined, State, chain, thread

from foldline import Command, EffectConflict, StateGraph, Worker, effect, task


def receipts(*rows):
    return {row: f"receipt of {row}" for row in rows}


class App:
    place = "node"

    def __init__(self, log, driver):
        self.log, self.driver = log, driver
        self.paid, self.refunded = [], []

        def refund(receipt, row):
            self.refunded.append(row)

        async def charge(row):
            self.paid.append(row)
            return f"receipt of {row}"

        self.pay = self.effect(charge, compensate=refund, fails_on=Declined)

    # Building

    def native(self, body):
        """The coroutine function as it is, or as a plain function."""
        if self.driver == "async":
            return body

        def run(*args, **kwargs):
            try:
                body(*args, **kwargs).send(None)
            except StopIteration as end:
                return end.value
            raise AssertionError(f"{body.__name__} suspended in a sync program")

        functools.update_wrapper(run, body)
        run.__signature__ = inspect.signature(body)
        del run.__wrapped__
        return run

    def effect(self, body, **options):
        made = effect(self.native(body), **options)

        async def call(*args):
            return await made(*args) if self.driver == "async" else made(*args)

        return call

    def task(self, body, **options):
        made = task(self.native(body), **options)
        return lambda *args: self.result(made(*args))

    async def result(self, future):
        return await future if self.driver == "async" else future.result()

    async def invoke(self, graph, *args):
        return await graph.ainvoke(*args) if self.driver == "async" else graph.invoke(*args)

    def subgraph(self, *bodies, checkpointer=None, name=None):
        return chain(checkpointer, *map(self.native, bodies), name=name)

    def graph(self, *bodies, name="app"):
        return chain(self.log, *map(self.node, bodies), name=name)

    def node(self, body):
        if self.place == "node":
            return self.native(body)
        if self.place == "task":
            inner = self.task(body, name="work")
        else:
            graph = StateGraph(State).add_node("work", self.native(body)).set_entry_point("work").compile()
            inner = functools.partial(self.invoke, graph)

        async def node(state):
            return await inner({key: value for key, value in state.items() if key != "seen"})

        node.__name__ = body.__name__
        return self.native(node)

    # Running. Each gives the thread as an operator then sees it.

    @property
    def thread(self):
        return self.log.thread("t")

    @property
    def asked(self):
        return [question.value for question in self.thread.interrupts]

    def run(self, graph, input=None, config=None):
        """A conflict is not raised, since a worker raises none: it is the thread's error."""
        with suppress(EffectConflict):
            if self.driver == "async":
                asyncio.run(graph.ainvoke(input, config or thread()))
            elif self.driver == "worker" and isinstance(input, dict):
                graph.start(input, config or thread())
                Worker(graph).run_due()
            else:
                graph.invoke(input, config or thread())
        return self.thread

    def answer(self, graph, shown, answer=True):
        """Answers, by its id, the open question that shows this value."""
        [id] = [question.id for question in self.thread.interrupts if question.value == shown]
        if self.driver != "worker":
            return self.run(graph, Command(resume={id: answer}))
        self.log.answer("t", id, answer)
        Worker(graph).run_due()
        return self.thread

    # Judging

    def assert_done(self, value, paid):
        ended = self.thread
        assert (ended.status, ended.error) == ("done", None)
        assert (ended.values.get("value"), sorted(self.paid)) == (value, sorted(paid))

    def assert_done_or_conflict(self, value, paid, *, paid_before):
        """Each call got its own record, or the run stopped before any new call."""
        if self.conflicted:
            assert sorted(self.paid) == sorted(paid_before)
        else:
            self.assert_done(value, paid)

    @property
    def conflicted(self):
        return self.thread.status == "failed" and "EffectConflict" in self.thread.error
