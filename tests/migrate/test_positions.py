"""A thread stops in LangGraph and is imported. From there it must do what LangGraph does."""

import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage

import foldline
from migrate.conftest import library, thread


class State(TypedDict, total=False):
    trail: Annotated[list, operator.add]
    amount: int


def step(calls, name):
    def node(state):
        calls.append(name)
        return {"trail": [name]}

    return node


def asking(lg, calls, name):
    def node(state):
        answer = lg.interrupt({"from": name, "amount": state.get("amount")})
        calls.append(name)
        return {"trail": [f"{name} {answer}"]}

    return node


def chain(lg, **nodes):
    return lg.StateGraph(State).add_sequence(list(nodes.items())).add_edge(lg.START, next(iter(nodes)))


def order(lg, calls):
    return chain(lg, quote=step(calls, "quote"), ask=asking(lg, calls, "ask"), pay=step(calls, "pay"))


def resume(move, answer):
    return move.old.invoke(library("langgraph").Command(resume=answer), thread())


def test_an_open_question_is_answered_and_its_thread_finishes(move):
    [asked] = move.build(order).invoke({"amount": 5}, thread())["__interrupt__"]
    report = move.run(actor="li")
    [question] = move.assert_same_position().interrupts
    assert (question.value, report.questions) == (asked.value, {"t": {asked.id: question.id}})
    assert move.log.thread("t").status == "waiting"
    assert "node ask runs from its top" in report.notes["t"][0]
    assert {event.actor for event in move.log.events("t")} >= {"li"}
    assert foldline.check(move.new).ok
    assert move.assert_same_ending("yes")["trail"] == ["quote", "ask yes", "pay"]


def test_a_finished_chat_goes_on_with_its_history(move):
    def chat(lg, calls):
        def reply(state):
            return {
                "messages": [AIMessage(f"{len(state['messages'])} so far", id=str(len(state["messages"])))]
            }

        return lg.StateGraph(lg.MessagesState).add_node(reply).add_edge(lg.START, "reply")

    old = move.build(chat)
    for text in ("hello", "again"):
        old.invoke({"messages": [text]}, thread())
    assert (move.run().notes, move.log.thread("t").status) == ({}, "done")
    move.assert_same_position()
    move.new.update_state(thread(), {"messages": ["a note"]})
    assert move.new.get_state(thread()).next == ()
    assert move.new.invoke({"messages": ["more"]}, thread())["messages"][-1].content == "6 so far"


@pytest.mark.parametrize("defer", [False, True])
def test_finished_branches_and_half_filled_joins_are_kept(move, defer):
    def branches(lg, calls):
        def steer(state):
            calls.append("steer")
            return lg.Command(update={"amount": 7}, goto=["extra", lg.Send("extra", {})])

        builder = chain(lg, first=step(calls, "first"), ask=asking(lg, calls, "ask"))
        for name in ("early", "extra"):
            builder.add_node(name, step(calls, name))
        builder.add_node(steer).add_node("join", step(calls, "join"), defer=defer)
        builder.add_node("last", step(calls, "last"), defer=True).add_edge("early", "last")
        builder.add_edge(lg.START, "early").add_edge("first", "steer")
        return builder.add_edge(["early", "ask"], "join")

    move.build(branches).invoke({}, thread())
    assert move.run().ok
    assert move.assert_same_position().values["amount"] == 7
    assert {"join", "last", "extra"} < set(move.assert_same_ending("yes")["trail"])
    assert "steer" not in move.new_calls


def test_each_send_keeps_its_result_or_its_question(move):
    def fan_out(lg, calls):
        def item(state):
            answer = state["amount"] % 2 and lg.interrupt(state["amount"])
            calls.append(state["amount"])
            return {"trail": [[state["amount"], answer]]}

        sends = [lg.Send("item", {"amount": amount}) for amount in range(12)]
        return lg.StateGraph(State).add_node(item).add_conditional_edges(lg.START, lambda state: sends)

    asked = move.build(fan_out).invoke({}, thread())["__interrupt__"]
    ids = move.run().questions["t"]
    move.assert_same_position()
    move.assert_same_ending({question.id: f"ok {question.value}" for question in asked}, ids=ids)
    assert sorted(move.new_calls) == [1, 3, 5, 7, 9, 11]


@pytest.mark.parametrize("stop", [{"interrupt_before": ["pay"]}, {"interrupt_after": ["quote"]}])
def test_a_breakpoint_holds_until_someone_continues(move, stop):
    move.build(lambda lg, calls: chain(lg, quote=step(calls, "quote"), pay=step(calls, "pay")), **stop)
    move.old.invoke({}, thread())
    move.run()
    move.assert_same_position()
    assert move.log.thread("t").status == "waiting"
    move.assert_same_ending(None)


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("called", [False, True], ids=["as a node", "in a function"])
def test_a_question_two_subgraphs_down(move, called, durability):
    def nested(lg, calls):
        inner = order(lg, calls).compile()
        node = (lambda state: inner.invoke({"amount": state["amount"] * 2})) if called else inner
        middle = chain(lg, before=step(calls, "before"), inner=node).compile()
        return chain(lg, top=step(calls, "top"), middle=middle, end=step(calls, "end"))

    [asked] = move.build(nested).invoke({"amount": 5}, thread(), durability=durability)["__interrupt__"]
    assert move.run().ok
    assert [question.value for question in move.assert_same_position().interrupts] == [asked.value]
    move.assert_same_ending("yes")
    assert move.new_calls == ["ask", "pay", "end"]


def test_a_breakpoint_in_a_subgraph(move):
    def nested(lg, calls):
        inner = chain(lg, quote=step(calls, "quote"), pay=step(calls, "pay"))
        return chain(lg, inner=inner.compile(interrupt_before=["pay"]))

    move.build(nested).invoke({}, thread())
    move.run()
    assert move.log.thread("t").status == "waiting"
    move.assert_same_ending(None)
    assert move.new_calls == ["pay"]


def test_a_subgraph_that_finished_before_the_question_is_not_run_again(move):
    def program(lg, calls):
        inner = chain(lg, pay=step(calls, "pay")).compile()
        return chain(lg, outer=lambda state: {"trail": [inner.invoke({})["trail"], lg.interrupt("ok?")]})

    move.build(program).invoke({}, thread())
    move.run()
    assert move.assert_same_ending("yes") == {"trail": [["pay"], "yes"]}
    assert move.new_calls == []


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt], ids=["failed", "cut off"])
def test_a_node_that_stopped_after_its_answer_waits_and_is_reported(move, error):
    def program(lg, calls):
        def pay(state):
            lg.interrupt("pay?")
            calls.append("pay")
            if calls is move.old_calls:
                raise error

        return chain(lg, pay=pay)

    move.build(program).invoke({}, thread())
    with pytest.raises(error):
        resume(move, "yes")
    report = move.run()
    assert (report.questions, move.log.thread("t").status) == ({}, "waiting")
    assert "repeating any call" in report.notes["t"][0]
    assert move.new.invoke(None, thread())["__interrupt__"][0].value == "pay?"
    assert move.new_calls == []


def test_an_answer_never_goes_to_an_earlier_question_of_the_node(move):
    def program(lg, calls):
        return chain(lg, ask=lambda state: {"trail": [lg.interrupt("name?"), lg.interrupt("age?")]})

    move.build(program).invoke({}, thread())
    resume(move, "Li")
    report = move.run()
    assert (report.questions, "will ask for it again" in report.notes["t"][0]) == ({}, True)
    assert move.new.invoke(None, thread())["__interrupt__"][0].value == "name?"


def tool_agent(count, sends):
    def program(lg, calls):
        def refund(order: str) -> str:
            """Refunds an order."""
            answer = lg.interrupt(f"refund {order}?")
            calls.append(order)
            return answer

        wanted = [{"name": "refund", "args": {"order": str(n)}, "id": f"call-{n}"} for n in range(count)]
        builder = lg.StateGraph(lg.MessagesState).add_node(lg.ToolNode([refund])).add_edge(lg.START, "model")
        builder.add_node("model", lambda state: {"messages": [AIMessage("", tool_calls=wanted)]})
        return builder.add_conditional_edges(
            "model",
            lambda state: (
                [lg.Send("tools", [call]) for call in state["messages"][-1].tool_calls] if sends else "tools"
            ),
        )

    return program


@pytest.mark.parametrize(("count", "sends"), [(1, False), (2, True)])
def test_a_question_in_a_tool_is_answered_once(move, count, sends):
    move.build(tool_agent(count, sends)).invoke({"messages": []}, thread())
    move.run()
    answers = {question.id: question.value.upper() for question in move.assert_same_position().interrupts}
    chat = move.new.invoke(foldline.Command(resume=answers), thread())["messages"]
    assert [message.content for message in chat[1:]] == ["REFUND 0?", "REFUND 1?"][:count]
    assert move.log.thread("t").status == "done"


def asking_in_a_task(lg, calls):
    ask = lg.task(name="ask")(lambda: lg.interrupt("refund 0?"))
    return chain(lg, outer=lambda state: {"trail": [ask().result()]})


@pytest.mark.parametrize("program", [tool_agent(2, False), asking_in_a_task], ids=["tools", "task"])
def test_a_question_whose_asker_is_unknown_is_asked_again(move, program):
    move.build(program).invoke({}, thread())
    report = move.run()
    assert (report.questions, "will ask it again" in report.notes["t"][0]) == ({}, True)
    assert "refund 0?" in [asked.value for asked in move.new.invoke(None, thread())["__interrupt__"]]


def test_an_update_that_came_with_an_answer_is_kept(move):
    def program(lg, calls):
        return chain(lg, ask=lambda state: {"trail": [lg.interrupt("name?"), lg.interrupt("age?")]})

    move.build(program).invoke({"amount": 1}, thread())
    move.old.invoke(library("langgraph").Command(resume="Li", update={"amount": 2}), thread())
    move.run()
    assert move.new.get_state(thread()).values["amount"] == 2


@pytest.mark.parametrize("every", [3, 100])
def test_a_delta_channel_is_rebuilt_from_its_writes(move, every):
    def program(lg, calls):
        channel = lg.DeltaChannel(lambda old, writes: sum(writes, old), snapshot_frequency=every)
        state = TypedDict("Deltas", {"trail": Annotated[list, channel]})  # noqa: UP013
        builder = lg.StateGraph(state)
        for name in "abc":
            builder.add_node(name, step(calls, name)).add_edge(lg.START, name)
        return builder

    old = move.build(program)
    for turn in range(4):
        old.invoke({"trail": [turn]}, thread())
    move.run()
    assert len(move.assert_same_position().values["trail"]) == 16


def test_a_delta_channel_that_lost_its_reducer_is_reported(move):
    def program(lg, calls):
        channel = lg.DeltaChannel(lambda old, writes: sum(writes, old))
        kind = Annotated[list, channel] if calls is move.old_calls else list
        state = TypedDict("Deltas", {"trail": kind})  # noqa: UP013
        return lg.StateGraph(state).add_node("a", step(calls, "a")).add_edge(lg.START, "a")

    move.build(program).invoke({}, thread())
    assert "'trail', for which graph" in move.run().skipped["t"]


def test_an_entrypoint_keeps_its_question_and_its_previous_value(move):
    def program(lg, calls):
        def total(amount, *, previous=None):
            return (previous or 0) + amount * lg.interrupt(f"times {amount}?")

        return lambda checkpointer: lg.entrypoint(checkpointer)(total)

    move.build(program).invoke(2, thread())
    resume(move, 10)
    move.run()
    assert (move.log.thread("t").status, move.new.get_state(thread()).values) == ("done", 20)
    move.old.invoke(3, thread())
    assert move.run().imported == ["t"]
    assert move.assert_same_ending(100) == 320


def paying_in_a_task(lg, calls):
    pay = lg.task(name="pay")(lambda: calls.append("pay"))
    return chain(lg, outer=lambda state: {"trail": [pay().result(), lg.interrupt("ok?")]})


def paying_in_two_subgraphs(lg, calls):
    inner = chain(lg, pay=step(calls, "pay")).compile()
    return chain(lg, outer=lambda state: {"trail": [inner.invoke({}), inner.invoke({}), lg.interrupt("ok?")]})


@pytest.mark.parametrize("program", [paying_in_a_task, paying_in_two_subgraphs])
def test_finished_work_that_would_run_again_needs_consent(move, program):
    move.build(program).invoke({}, thread())
    assert "cannot be brought" in move.run().skipped["t"]
    assert list(move.log.threads()) == []
    assert "will be repeated" in move.run(rerun=True).notes["t"][-1]
    assert move.log.thread("t").status == "waiting"


def test_a_subgraph_with_a_memory_of_its_own_is_reported(move):
    move.build(lambda lg, calls: chain(lg, inner=chain(lg, pay=step(calls, "pay")).compile(True)))
    move.old.invoke({}, thread())
    assert "subgraph inner keeps state" in move.run(rerun=True).skipped["t"]
