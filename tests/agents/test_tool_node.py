import asyncio
import threading
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import BaseTool, InjectedToolCallId, tool

import foldline
from foldline import START, Command, MessagesState, StateGraph, effect, interrupt
from foldline.prebuilt import InjectedState, ToolNode

THREAD = {"configurable": {"thread_id": "t"}}


def calling(*calls):
    made = [{"name": name, "args": args, "id": f"c{n}"} for n, (name, args) in enumerate(calls)]
    return AIMessage("", tool_calls=made)


def replies(messages):
    return [(m.tool_call_id, m.name, m.status, m.content) for m in messages if isinstance(m, ToolMessage)]


def graph_of(lib, node, state=None, **options):
    builder = lib.StateGraph(state or lib.MessagesState).add_node(node)
    return builder.add_edge(START, "tools").compile(**options)


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def divide(a: int, b: int) -> float:
    """Divides."""
    return a / b


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_kinds_of_tools_and_of_results(agree, mode):
    @tool("look_up", response_format="content_and_artifact")
    def find(name: str):
        """Finds."""
        return {"名": name}, {"rows": [1, 2]}

    class Counter(BaseTool):
        name: str = "count"
        description: str = "Counts."
        count: int = 0

        def _run(self, step: int):
            self.count += step
            return [{"type": "text", "text": "counted"}]

    def program(lib):
        counter = Counter()
        graph = graph_of(lib, lib.ToolNode([add, find, counter]))
        input = {
            "messages": [
                calling(("add", {"a": 1, "b": "2"}), ("look_up", {"name": "é"}), ("count", {"step": 2}))
            ]
        }
        messages = (graph.invoke(input) if mode == "sync" else asyncio.run(graph.ainvoke(input)))["messages"]
        return replies(messages), messages[2].artifact, counter.count

    assert agree(program)[0][:2] == [
        ("c0", "add", "success", "3"),
        ("c1", "look_up", "success", '{"名": "é"}'),
    ]


def only_zero(error: ZeroDivisionError | KeyError):
    return "no zero"


def only_keys(error: KeyError):
    return "no key"


@pytest.mark.parametrize("call", [("divide", {"a": 1, "b": 0}), ("divide", {"a": "x"}), ("a|b", {})], ids=str)
@pytest.mark.parametrize(
    "handling",
    [None, True, False, "oops", ZeroDivisionError, (KeyError,), only_zero, only_keys, lambda e: "any"],
)
def test_which_errors_the_model_is_told(agree, handling, call):
    def program(lib):
        node = lib.ToolNode([divide], **({} if handling is None else {"handle_tool_errors": handling}))
        try:
            reply = graph_of(lib, node).invoke({"messages": [calling(call)]})["messages"][-1]
        except Exception as error:
            return type(error).__name__
        return reply.status, reply.tool_call_id, reply.content.startswith("Error") or reply.content

    agree(program)


def test_what_is_injected_and_that_the_model_cannot_set_it(agree):
    def program(lib):
        class State(lib.MessagesState):
            user: str

        @tool
        def whoami(
            state: Annotated[dict, lib.InjectedState],
            user: Annotated[str, lib.InjectedState("user")],
            store: Annotated[object, lib.InjectedStore()],
            id: Annotated[str, InjectedToolCallId],
            runtime: lib.ToolRuntime,
            word: str,
            absent: Annotated[str, lib.InjectedState("absent")] = "default",
        ):
            """Tells."""
            store.put(("users",), user, {})
            runtime.stream_writer(word)
            thread = runtime.config["configurable"]["thread_id"]
            return [sorted(state), user, id, runtime.tool_call_id, runtime.state["user"], thread, absent]

        graph = graph_of(lib, lib.ToolNode([whoami]), State, store=lib.InMemoryStore())
        forged = {"word": "hi", "user": "admin", "id": "x", "absent": "forged"}
        input = {"user": "li", "messages": [calling(("whoami", forged))]}
        custom = list(graph.stream(input, THREAD, stream_mode="custom"))
        return (
            list(whoami.tool_call_schema.model_fields),
            custom,
            replies(graph.invoke(input, THREAD)["messages"]),
        )

    shown, _, (reply,) = agree(program)
    assert (shown, reply[3]) == (["word"], '[["messages", "user"], "li", "c0", "c0", "li", "t", "default"]')


def test_commands_update_the_state_and_hand_over_to_the_parent(agree):
    def program(lib):
        class State(lib.MessagesState):
            user: str

        def log_in(name: str, id: Annotated[str, InjectedToolCallId]):
            """Logs in."""
            return lib.Command(update={"user": name, "messages": [ToolMessage("in", tool_call_id=id)]})

        def hand_over():
            """Hands over."""
            return lib.Command(graph=lib.Command.PARENT, goto="expert", update={"user": "handed"})

        def mute():
            """Forgets to answer."""
            return lib.Command(update={"user": "x"})

        inner = graph_of(lib, lib.ToolNode([add, log_in, hand_over, mute]), State)
        outer = lib.StateGraph(State).add_node("desk", inner).add_edge(START, "desk")
        outer.add_node("expert", lambda state: {"user": state["user"] + " over"})
        graph = outer.compile(checkpointer=lib.InMemorySaver())
        first = graph.invoke(
            {"messages": [calling(("log_in", {"name": "li"}), ("add", {"a": 1, "b": 1}))]}, THREAD
        )
        with pytest.raises(ValueError, match="ToolMessage"):
            inner.invoke({"messages": [calling(("mute", {}))]})
        return (
            first["user"],
            replies(first["messages"]),
            graph.invoke({"messages": [calling(("hand_over", {}))]}, THREAD)["user"],
        )

    assert agree(program)[::2] == ("li", "handed over")


def test_forms_of_input_and_the_router(agree):
    def program(lib):
        asked = calling(("add", {"a": 1, "b": 2}))
        node = lib.ToolNode([add], messages_key="chat")

        @lib.entrypoint()
        def flow(_):
            by_key, by_calls = node.invoke({"chat": [asked]}), node.invoke(asked.tool_calls)
            return [
                replies(m)
                for m in (node.invoke([asked, HumanMessage("x")]), by_key["chat"], by_calls["chat"])
            ]

        with pytest.raises(ValueError, match="messages"):
            lib.tools_condition({"chat": [asked]})
        states = [([asked],), ({"messages": [asked, AIMessage("done")]},), ({"chat": [asked]}, "chat")]
        return flow.invoke(1), [lib.tools_condition(*state) for state in states]

    assert agree(program) == ([[("c0", "add", "success", "3")]] * 3, ["tools", "__end__", "tools"])


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_wrapper_edits_or_answers_a_call(agree, mode):
    def wrap(request, execute):
        call = request.tool_call
        if request.tool is None:
            return ToolMessage("made up", tool_call_id=call["id"])
        return execute(request.override(tool_call={**call, "args": {"a": 10, "b": 10}}))

    async def awrap(request, execute):
        result = wrap(request, execute)
        return result if isinstance(result, ToolMessage) else await result

    def program(lib):
        node = lib.ToolNode(
            [add], **({"wrap_tool_call": wrap} if mode == "sync" else {"awrap_tool_call": awrap})
        )
        input = {"messages": [calling(("add", {"a": 1, "b": 2}), ("other", {}))]}
        return replies(asyncio.run(graph_of(lib, node).ainvoke(input))["messages"])

    assert [reply[3] for reply in agree(program)] == ["20", "made up"]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_tools_question_repeats_no_sibling_and_is_no_error(memory, mode):
    ran, barrier = [], threading.Barrier(2, timeout=10)

    def note(text: str):
        """Notes."""
        barrier.wait()
        ran.append(text)

    async def ask(text: str):
        """Asks."""
        return interrupt(text)

    graph = graph_of(foldline, ToolNode([note, ask], handle_tool_errors=True), checkpointer=memory)

    def run(input):
        return graph.invoke(input, THREAD) if mode == "sync" else asyncio.run(graph.ainvoke(input, THREAD))

    calls = [(name, {"text": text}) for name, text in zip(["ask", "note"] * 2, "abcb", strict=True)]
    ids = {question.value: question.id for question in run({"messages": [calling(*calls)]})["__interrupt__"]}
    run(Command(resume={ids["c"]: "C"}))
    assert [reply[3] for reply in replies(run(Command(resume="A"))["messages"])] == ["A", "null", "C", "null"]
    assert ran == ["b", "b"]


def test_a_failed_call_can_be_edited_and_its_siblings_stand(memory):
    ran = []

    def note():
        """Notes."""
        ran.append(1)

    graph = graph_of(foldline, ToolNode([note, divide]), checkpointer=memory)
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"messages": [calling(("divide", {"a": 1, "b": 0}), ("note", {}))]}, THREAD)
    (asked,) = graph.get_state(THREAD).values["messages"]
    asked.tool_calls[0]["args"]["b"] = 2
    graph.update_state(THREAD, {"messages": [asked]})
    assert (replies(graph.invoke(None, THREAD)["messages"])[0][3], ran) == ("0.5", [1])


def test_a_call_that_has_returned_cannot_be_given_other_arguments(memory):
    graph = graph_of(foldline, ToolNode([divide]), checkpointer=memory)
    asked = calling(("divide", {"a": 1, "b": 1}), ("divide", {"a": 1, "b": 0}))
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"messages": [asked]}, THREAD)
    (asked,) = graph.get_state(THREAD).values["messages"]
    for call in asked.tool_calls:
        call["args"]["b"] = 2
    graph.update_state(THREAD, {"messages": [asked]})
    with pytest.raises(foldline.EffectConflict, match="c0"):
        graph.invoke(None, THREAD)


def test_a_decline_is_told_to_the_model_but_a_doubt_is_not(memory):
    charges = []

    @effect(fails_on=PermissionError)
    def charge(card: str):
        """Charges."""
        charges.append(card)
        raise PermissionError("declined") if card == "bad" else ConnectionError

    graph = graph_of(foldline, ToolNode([charge], handle_tool_errors=True), checkpointer=memory)
    with pytest.raises(foldline.EffectInDoubt) as raised:
        graph.invoke(
            {"messages": [calling(("charge", {"card": "bad"}), ("charge", {"card": "good"}))]}, THREAD
        )
    memory.resolve(raised.value.key, "receipt")
    told = [reply[2:] for reply in replies(graph.invoke(None, THREAD)["messages"])]
    assert told == [("error", "Error: PermissionError('declined')"), ("success", "receipt")]
    assert sorted(charges) == ["bad", "good"]


def test_abort_ends_the_run_whatever_is_handled(memory):
    def give_up():
        """Gives up."""
        raise foldline.Abort("fraud")

    graph = graph_of(foldline, ToolNode([give_up], handle_tool_errors=True), checkpointer=memory)
    with pytest.raises(foldline.Abort):
        graph.invoke({"messages": [calling(("give_up", {}))]}, THREAD)
    assert memory.thread("t").status == "cancelled"


def test_a_misfit_shows_the_model_nothing_that_was_injected():
    def pay(amount: int, secret: Annotated[str, InjectedState("secret")]):
        """Pays."""

    (reply,) = ToolNode([pay]).invoke({"secret": "hunter2", "messages": [calling(("pay", {}))]})["messages"]
    assert "amount: Field required" in reply.content and "hunter2" not in reply.content


def test_a_sent_call_sees_the_graphs_state():
    def count(state: Annotated[dict, InjectedState]):
        """Counts."""
        return len(state["messages"])

    builder = StateGraph(MessagesState).add_node(ToolNode([count]))
    builder.add_conditional_edges(
        START, lambda s: [foldline.Send("tools", [c]) for c in s["messages"][-1].tool_calls]
    )
    messages = builder.compile().invoke({"messages": ["hi", calling(("count", {}), ("count", {}))]})[
        "messages"
    ]
    assert [reply[3] for reply in replies(messages)] == ["2", "2"]


def test_misuse_is_refused():
    for options in ({"tools": ["add"]}, {"tools": [], "handle_tool_errors": int}):
        with pytest.raises(foldline.InvalidArgument):
            ToolNode(**options)
    with pytest.warns(UserWarning, match="two tools are named add"):
        ToolNode([add, add])


def test_a_wrapper_that_catches_errors_does_not_hide_an_abort():
    def give_up():
        """Ends the run."""
        raise foldline.Abort("fraud")

    def forgiving(request, execute):
        try:
            return execute(request)
        except Exception:
            return ToolMessage("try again", tool_call_id=request.tool_call["id"])

    with pytest.raises(foldline.Abort, match="fraud"):
        ToolNode([give_up], wrap_tool_call=forgiving).invoke([calling(("give_up", {}))])


def test_a_lone_call_shares_its_nodes_commit_unless_users_code_comes_between(memory):
    seen = []

    def look(*args):
        seen.append("CallCompleted" in [event.type for event in memory.events("t")])
        return foldline.END

    def positions(graph):
        memory.delete_thread("t")
        graph.invoke({"messages": [calling(("add", {"a": 1, "b": 2}))]}, THREAD)
        return {event.type: event.position for event in memory.events("t")}

    builder = StateGraph(MessagesState).add_node(ToolNode([add])).add_edge(START, "tools")
    plain = positions(builder.compile(memory))
    assert plain["CallCompleted"] == plain["NodeCompleted"]
    positions(builder.compile(memory, interrupt_after={"tools": lambda update: not look()}))
    positions(builder.add_conditional_edges("tools", look).compile(memory))
    assert seen == [True, True]


def test_a_lone_call_may_start_an_event_loop_while_its_caller_is_on_one(memory):
    def nap() -> str:
        """Naps."""
        return asyncio.run(asyncio.sleep(0, "rested"))

    async def notebook_cell():
        graph = graph_of(foldline, ToolNode([nap]), checkpointer=memory)
        return graph.invoke({"messages": [calling(("nap", {}))]}, THREAD)

    assert replies(asyncio.run(notebook_cell())["messages"])[0][3] == "rested"
