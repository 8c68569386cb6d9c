"""Edits and new input lose no work."""

import asyncio

import pytest
from flows import chain, thread

from foldline import FoldlineError, InvalidUpdateError, ThreadBlocked, Worker, interrupt


def double(state):
    return {"value": state["n"] * 2}


@pytest.mark.parametrize("by", ["worker", "caller"])
def test_an_edit_between_start_and_the_first_step_counts(memory, by):
    graph = chain(memory, double)
    graph.start({"n": 10, "seen": ["input"]}, thread())
    graph.update_state(thread(), {"n": 50, "seen": ["edit"]})
    Worker(graph).run_due() if by == "worker" else graph.invoke(None, thread())
    assert memory.thread("t").values == {"n": 50, "value": 100, "seen": ["input", "edit"]}


@pytest.mark.parametrize("ready_after", ["an answer", "a retry", "a stream that was left"])
def test_a_worker_goes_on_with_a_ready_thread_that_was_edited(memory, ready_after):
    def first(state):
        if ready_after == "an answer":
            interrupt("go?")
        if ready_after == "a retry" and state["n"] == 10:
            raise KeyError("price")

    graph = chain(memory, first, double)
    if ready_after == "an answer":
        memory.answer("t", graph.invoke({"n": 10}, thread())["__interrupt__"][0].id, True)
    elif ready_after == "a retry":
        with pytest.raises(KeyError):
            graph.invoke({"n": 10}, thread())
        memory.retry("t")
    else:
        chunks = graph.stream({"n": 10}, thread(), stream_mode="values")
        next(chunks)
        chunks.close()
    assert memory.thread("t").status == "ready"
    graph.update_state(thread(), {"n": 50})
    assert (memory.thread("t").status, memory.thread("t").interrupts) == ("ready", [])
    Worker(graph).run_due()
    assert memory.thread("t").values["value"] == 100


def test_an_edit_of_an_unknown_thread_seeds_it_and_no_worker_runs_it(memory):
    """LangGraph programs load a conversation this way, so a mistyped id cannot be told from a new one."""
    graph = chain(memory, double)
    graph.update_state(thread(), {"n": 10})
    assert Worker(graph).run_due() == 0
    assert graph.invoke(None, thread())["value"] == 20


@pytest.mark.parametrize("edit", [{"valeu": 5}, {"n": 50, "valeu": 5}], ids=["alone", "beside a good key"])
@pytest.mark.parametrize("as_node", [None, "double"])
def test_an_edit_with_a_misspelt_key_is_refused_whole(memory, edit, as_node):
    graph = chain(memory, double)
    graph.invoke({"n": 10}, thread())
    before = graph.get_state(thread())
    with pytest.raises(InvalidUpdateError, match="valeu"):
        graph.update_state(thread(), edit, as_node)
    assert graph.get_state(thread()) == before


def test_an_edit_may_carry_keys_that_are_not_the_state_s(memory):
    """LangGraph programs pass a whole output or request body, and rely on the rest being dropped."""
    graph = chain(memory, double)
    graph.invoke({"n": 10}, thread())
    graph.update_state(thread(), {"n": 50, "__interrupt__": [], "browser_tab": 3})
    assert memory.thread("t").values["n"] == 50


@pytest.mark.parametrize("paid_in", ["an earlier step", "the waiting step"])
def test_new_input_is_refused_while_the_run_has_a_payment_to_compensate(app, paid_in):
    async def settle(state):
        if paid_in == "an earlier step":
            await app.pay("A")

    async def close(state):
        if paid_in == "the waiting step":
            await app.pay("A")
        interrupt("close?")

    graph = app.graph(settle, close)
    app.run(graph, {"n": 1})
    with pytest.raises(ThreadBlocked):
        app.run(graph, {"n": 2})
    assert app.asked == ["close?"]
    app.log.cancel("t")
    Worker(graph).run_due()
    assert (app.thread.status, app.paid, app.refunded) == ("cancelled", ["A"], ["A"])


def test_new_input_is_taken_once_the_paid_run_has_finished(flat):
    async def settle(state):
        await flat.pay(state["n"])

    graph = flat.graph(settle)
    for n in (1, 2):
        flat.run(graph, {"n": n})
    flat.assert_done(None, [1, 2])


def count(state):
    return {"seen": ["counted"]}


@pytest.mark.parametrize("kept", [False, True], ids=["dropped", "kept in a variable"])
@pytest.mark.parametrize("then", ["edit", "continue", "new input"])
@pytest.mark.parametrize("mode", ["values", "updates", ["messages", "updates"]], ids=str)
class TestAfterABreakOutOfAStream:
    def test_the_thread_goes_on_at_once(self, memory, mode, then, kept):
        graph, streams = chain(memory, count, double), []

        def stream():
            chunks = graph.stream({"n": 10}, thread(), stream_mode=mode)
            streams.extend([chunks] * kept)
            return chunks

        for _ in stream():
            break
        if then == "edit":
            graph.update_state(thread(), {"n": 50})
        output = graph.invoke({"n": 50} if then == "new input" else None, thread())
        assert output["value"] == (20 if then == "continue" else 100)

    def test_the_thread_goes_on_at_once_in_the_same_task(self, memory, mode, then, kept):
        graph, streams = chain(memory, count, double), []

        def stream():
            chunks = graph.astream({"n": 10}, thread(), stream_mode=mode)
            streams.extend([chunks] * kept)
            return chunks

        async def main():
            async for _ in stream():
                break
            if then == "edit":
                await graph.aupdate_state(thread(), {"n": 50})
            return await graph.ainvoke({"n": 50} if then == "new input" else None, thread())

        assert asyncio.run(main())["value"] == (20 if then == "continue" else 100)


def test_a_stream_that_was_overtaken_runs_no_node_again(memory):
    graph = chain(memory, count, double)
    chunks = graph.stream({"n": 10}, thread(), stream_mode="values")
    next(chunks)
    ended = graph.invoke(None, thread())
    with pytest.raises(FoldlineError):
        list(chunks)
    assert memory.thread("t").values == ended == {"n": 10, "value": 20, "seen": ["counted"]}
