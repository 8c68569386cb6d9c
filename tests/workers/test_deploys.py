import asyncio
import gc
import itertools
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest
from command import foldline as command
from command import foldline_json
from flows import Declined, State, chain, side_by_side, thread

import foldline
from foldline import END, START, Command, EffectInDoubt, NotFound, Send, StateGraph, effect, interrupt
from foldline.channels import UntrackedValue
from foldline.deploys import check, replay
from foldline.func import entrypoint, task
from foldline.worker import Worker

NUMBERS = itertools.count()


def ask(state):
    return {"value": interrupt("go?")}


def named(name, function):
    def node(state):
        return function(state)

    node.__name__ = name
    return node


def test_check_finds_threads_at_a_node_that_is_gone_unless_it_was_renamed(memory):
    old = chain(memory, ask)
    for name in ("waits", "ended"):
        old.invoke({}, thread(name))
    old.invoke(Command(resume=1), thread("ended"))
    chain(memory, ask, name="other").invoke({}, thread("other"))
    assert check(old).ok
    report = check(chain(memory, named("approve", ask)))
    assert (report.threads, [each.thread_id for each in report.stranded]) == (1, ["waits"])
    assert ("node ask" in report.stranded[0].problems[0], report.unchecked) == (True, {"other": 1})
    renamed = chain(memory, named("approve", ask), renamed_from="ask")
    assert check(renamed).ok
    memory.answer("waits", memory.thread("waits").interrupts[0].id, "yes")
    Worker(renamed).run_due()
    assert memory.thread("waits").values["value"] == "yes"


def test_check_finds_a_dropped_key_in_writes_that_are_not_yet_applied(memory):
    class Narrow(TypedDict, total=False):
        seen: list

    def graph(schema):
        builder = StateGraph(schema).add_node("ask", lambda state: interrupt("?"))
        builder.add_node("side", lambda state: {"value": "x"})
        return builder.add_edge(START, "ask").add_edge(START, "side").compile(memory)

    graph(State).start({"n": 5}, thread("queued"))
    graph(State).invoke({}, thread("waiting"))
    assert check(graph(State)).ok
    assert {each.thread_id: each.problems for each in check(graph(Narrow)).stranded} == {
        name: [f"the state no longer has the key {key!r}, so its value would be dropped"]
        for name, key in [("queued", "n"), ("waiting", "value")]
    }


def test_check_looks_into_subgraphs(memory):
    def around(inner):
        return StateGraph(State).add_node("sub", inner).add_edge(START, "sub").compile(checkpointer=memory)

    around(chain(None, ask)).invoke({}, thread())
    assert "sub/ask" in check(around(chain(None, named("approve", ask)))).stranded[0].problems[0]


@pytest.mark.parametrize(
    "then, now, fails, problem",
    [
        ({"compensate": print}, {"compensate": print}, False, None),
        ({"compensate": print}, {}, False, "no longer has its compensate="),
        ({"compensate": print}, None, False, "may have to be undone, but this code defines no effect"),
        ({"timeout": 5, "reconcile": lambda: 1 / 0}, {}, True, "no longer has its reconcile="),
        ({}, None, False, "node pay would fail with TypeError"),
        ({}, {}, False, None),
    ],
)
def test_check_finds_effects_that_a_live_thread_still_needs(memory, then, now, fails, problem):
    name = f"charge{next(NUMBERS)}"

    def deploy(options):
        charge = None if options is None else effect(name=name, **options)(lambda: 1 / (not fails))
        return chain(memory, named("pay", lambda state: [charge(), interrupt("go?")]))

    with suppress(EffectInDoubt):
        deploy(then).invoke({}, thread())
    gc.collect()
    problems = [problem for each in check(deploy(now)).stranded for problem in each.problems]
    assert [problem in found for found in problems] == ([True] if problem else [])


@pytest.mark.parametrize("decorator", [effect, foldline.transaction])
def test_check_finds_a_compensation_that_no_longer_takes_the_logged_arguments(fresh_url, decorator):
    name, db = f"charge{next(NUMBERS)}", "db, " if decorator is foldline.transaction else ""

    def deploy(parameters):
        undo = eval(f"lambda {db}result, {parameters}: None")
        charge = decorator(eval(f"lambda {db}{parameters}: None"), name=name, compensate=undo)
        return chain(log, named("pay", lambda state: charge(5)), named("ask", lambda state: interrupt("?")))

    with foldline.connect(fresh_url("sqlite")) as log:
        deploy("amount").invoke({}, thread())
        assert check(deploy("amount, currency='EUR'")).ok
        [stranded] = check(deploy("amount, currency")).stranded
    assert "no longer takes the logged arguments: missing a required argument" in stranded.problems[0]


def orders(log, calls, *, fee=0, limit=100, prompt="ok?", pays=True, mails=False, label="paid", node="pay"):
    @effect(compensate=lambda receipt, amount: calls.append("refund"))
    def charge(amount):
        calls.append(amount)
        return f"receipt {len(calls)}"

    @effect
    def mail():
        calls.append("mail")

    def approve(state):
        return {"seen": [interrupt(prompt), foldline.uuid4(), foldline.now()]}

    def pay(state):
        receipt = charge(state["n"] + fee) if pays else "receipt 1"
        if mails:
            mail()
        return {"value": (label, receipt)}

    builder = StateGraph(State).add_node(approve).add_node(node, pay, renamed_from={"pay"} - {node})
    builder.add_conditional_edges(START, lambda state: "approve" if state["n"] > limit else node)
    return builder.add_edge("approve", node).compile(checkpointer=log)


@pytest.mark.parametrize(
    "change, difference",
    [
        ({}, None),
        ({"node": "settle"}, None),
        ({"fee": 1}, (2, "pay", "calls effect charge with other arguments", [[500], {}], [[501], {}])),
        ({"limit": 1000}, (0, START, "routes elsewhere", ["approve"], ["pay"])),
        ({"prompt": "sure?"}, (1, "approve", "asks another question", "ok?", "sure?")),
        ({"pays": False}, (2, "pay", "no longer calls effect charge", [[500], {}], None)),
        ({"mails": True}, (2, "pay", "calls effect mail, of which the log has no result", None, [[], {}])),
        (
            {"label": "ok"},
            (2, "pay", "writes value otherwise", *({"value": (x, "receipt 1")} for x in ("paid", "ok"))),
        ),
    ],
)
def test_replay_shows_the_first_difference_and_neither_calls_nor_writes(memory, change, difference):
    calls = []
    graph = orders(memory, calls)
    graph.invoke({"request_id": "r", "n": 500}, thread())
    graph.invoke(Command(resume="yes"), thread())
    graph.invoke({"request_id": "another", "n": 5}, thread())
    end = memory.event_store.backend.feed_end()
    found = replay(orders(memory, calls, **change), "r").difference
    assert (found and (found.step, found.node, found.what, found.recorded, found.replayed)) == difference
    assert (calls, memory.event_store.backend.feed_end()) == ([500, 5], end)


def test_unchanged_code_agrees_wherever_a_run_stands(memory):
    calls = []
    graph = orders(memory, calls)
    graph.start({"n": 500}, thread())
    for move in (
        Worker(graph).run_due,
        lambda: graph.update_state(thread(), {"n": 400}),
        lambda: memory.answer("t", memory.thread("t").interrupts[0].id, "yes"),
        Worker(graph).run_due,
        lambda: graph.invoke(None, list(graph.get_state_history(thread()))[1].config),
        lambda: memory.cancel("t"),
        Worker(graph).run_due,
    ):
        move()
        assert replay(graph, "t").difference is None
    assert (calls, replay(graph, "t").steps) == ([400, "refund"], 4)


def test_replay_gives_failures_doubts_and_deadlines_as_they_came(memory, clock):
    @effect(fails_on=Declined, timeout=5, reconcile=lambda how: calls.append("reconcile") or 1 / 0)
    def charge(how):
        calls.append(how)
        raise Declined if how == "declined" else ConnectionError

    def pay(state):
        foldline.sleep(60)
        late = interrupt("go?", timeout=60, default="late")
        with suppress(Declined):
            charge("declined")
        return {"value": [late, charge("lost")]}

    calls, graph = [], chain(memory, pay)
    graph.start({}, thread())
    for _ in range(3):
        Worker(graph).run_due()
        clock.advance(60)
        assert replay(graph, "t").difference is None
    memory.resolve(memory.thread("t").effects[-1].key, "found")
    assert replay(graph, "t").ok
    Worker(graph).run_due()
    assert (replay(graph, "t").ok, memory.thread("t").values["value"]) == (True, ["late", "found"])
    assert calls == ["declined", "lost", "reconcile"]


def test_replay_shows_that_a_fix_gets_past_a_failure_and_that_a_node_is_gone(memory):
    broken = chain(memory, named("divide", lambda state: {"n": 1 // state["n"]}))
    with pytest.raises(ZeroDivisionError):
        broken.invoke({"n": 0}, thread())
    assert replay(broken, "t").ok
    found = replay(chain(memory, named("divide", lambda state: {"n": 0})), "t").difference
    assert (found.recorded[:24], found.replayed) == ("raises ZeroDivisionError", "returns")
    found = replay(chain(memory, ask), "t").difference
    assert (found.what, found.recorded, found.replayed) == ("is followed by other nodes", ["divide"], ["ask"])


@pytest.mark.parametrize("keeps_state", [None, True])
def test_replay_follows_fan_outs_async_nodes_and_subgraphs(memory, keeps_state):
    @effect
    async def quote(n):
        calls.append(n)
        return n * 2

    def deploy(extra=0, name="price"):
        async def price(state):
            return {"seen": [*await asyncio.gather(quote(state["n"]), quote(-1)), interrupt("ok?") + extra]}

        inner = (
            StateGraph(State, output_schema=TypedDict("Seen", {"seen": list}))
            .add_node(name, price, renamed_from={"price"} - {name})
            .add_edge(START, name)
        )
        builder = StateGraph(State).add_node("sub", inner.compile(checkpointer=keeps_state))
        builder.add_conditional_edges(START, lambda state: [Send("sub", {"n": n}) for n in range(state["n"])])
        return builder.compile(checkpointer=memory)

    calls, graph = [], deploy()
    for question in graph.invoke({"n": 1 if keeps_state else 3}, thread())["__interrupt__"]:
        assert replay(graph, "t").difference is None
        graph.invoke(Command(resume={question.id: 7}), thread())
    assert memory.thread("t").status == "done"
    made = len(calls)
    assert replay(graph, "t").difference is replay(deploy(name="cost"), "t").difference is None
    assert (replay(deploy(extra=1), "t").difference.node, len(calls)) == ("sub/price", made)


def test_replay_notices_a_reducer_that_changed_and_passes_over_invented_message_ids(memory):
    def deploy(schema):
        builder = StateGraph(schema).add_node("say", lambda state: {"messages": [("ai", "hello")]})
        return builder.add_edge(START, "say").add_edge("say", END).compile(checkpointer=memory)

    deploy(foldline.MessagesState).invoke({"messages": [("user", "hi")]}, thread())
    assert replay(deploy(foldline.MessagesState), "t").difference is None
    adding = side_by_side(memory, named("add", lambda state: {"seen": [2]}))
    adding.invoke({"seen": [1]}, thread("u"))
    plain = StateGraph(TypedDict("Plain", {"seen": list})).add_node("add", lambda state: {"seen": [2]})
    found = replay(plain.add_edge(START, "add").compile(checkpointer=memory), "u").difference
    assert (found.recorded, found.replayed) == ({"seen": [1, 2]}, {"seen": [2]})


def test_replay_passes_a_subgraphs_breakpoint_and_agrees_on_a_refused_key(memory):
    charge = effect(key=lambda amount: "one")(lambda amount: amount)
    inner = StateGraph(State).add_node("pay", lambda state: {"value": charge(state["n"])})
    inner = inner.add_edge(START, "pay").compile(interrupt_before=["pay"])
    graph = StateGraph(State).add_node("sub", inner).add_edge(START, "sub").compile(checkpointer=memory)
    for n in (1, 2):
        graph.invoke({"n": n}, thread(n))
        with suppress(foldline.EffectConflict):
            graph.invoke(None, thread(n))
        assert replay(graph, str(n)).difference is None
    assert (memory.thread("1").status, memory.thread("2").status) == ("done", "failed")


def test_replay_compares_values_that_are_not_stored_only_by_whether_they_are_written(memory):
    class Connected(TypedDict, total=False):
        client: Annotated[object, UntrackedValue]

    class Inner(TypedDict, total=False):
        cursor: object

    inner = StateGraph(Inner).add_node("open", lambda state: {"cursor": object()}).add_edge(START, "open")

    def graph(node):
        builder = StateGraph(Connected).add_sequence([("connect", node), ("inner", inner.compile(False))])
        return builder.add_edge(START, "connect").compile(memory)

    connecting = graph(lambda state: {"client": object()})
    connecting.invoke({}, thread())
    assert replay(connecting, "t").ok
    assert replay(graph(lambda state: {}), "t").difference.what == "writes client otherwise"


def test_replay_follows_a_renamed_node_in_a_subgraph_that_a_node_calls(memory):
    charge = effect(lambda: 5, name="charge")

    def graph(name, **options):
        builder = StateGraph(State).add_node(name, lambda state: {"n": charge()}, **options)
        inner = builder.add_conditional_edges(START, lambda state: name).compile()
        return chain(memory, lambda state: inner.invoke({}))

    graph("pay").invoke({}, thread())
    assert replay(graph("settle", renamed_from="pay"), "t").ok


def test_replay_runs_no_task(memory):
    @task
    def fetch(n):
        calls.append(n)
        return n

    def deploy(*numbers):
        @entrypoint(checkpointer=memory)
        def flow(input):
            return [fetch(n).result() for n in numbers]

        return flow

    calls = []
    deploy(1).invoke(0, thread())
    assert replay(deploy(1), "t").difference is None
    assert ("calls task fetch" in replay(deploy(1, 2), "t").difference.what, calls) == (True, [1])


def test_replay_writes_to_no_store_and_no_other_thread(memory):
    def remember(state, store):
        store.put(("notes",), "given", {"n": state["n"]})
        memory.store.put(("notes",), "reached", {})
        return {"value": store.get(("notes",), "given").value}

    def delegate(state):
        other.invoke({}, thread("other"))

    other = chain(memory, named("count", lambda state: {"seen": [1]}), name="other")
    builder = StateGraph(State).add_sequence([remember, delegate]).add_edge(START, "remember")
    graph = builder.compile(checkpointer=memory, store=memory.store)
    graph.invoke({"n": 1}, thread())
    for key in ("given", "reached"):
        memory.store.delete(("notes",), key)
    found = replay(graph, "t").difference
    assert (found.node, "a replay writes nothing" in found.replayed) == ("delegate", True)
    assert (memory.store.search(("notes",)), memory.thread("other").values["seen"]) == ([], [1])


def test_replay_takes_a_namespace_as_a_list_as_the_store_does(memory):
    def remember(state, store):
        store.put(["notes"], "k", {"n": 1})
        item = store.get(["notes"], "k")
        return {"value": (item.namespace, item.value)}

    builder = StateGraph(State).add_node(remember).add_edge(START, "remember")
    graph = builder.compile(checkpointer=memory, store=memory.store)
    graph.invoke({}, thread())
    assert replay(graph, "t").ok


def test_replay_of_an_unknown_request_or_another_graphs_is_refused(memory):
    chain(memory, ask, name="other").invoke({}, thread())
    for request, message in [("nothing", "no request"), ("t", "ran in graph other")]:
        with pytest.raises(NotFound, match=message):
            replay(chain(memory, ask), request)


APP = """
from typing import TypedDict
from foldline import START, StateGraph, interrupt
State = TypedDict("State", {{"value": str}})
def node(state):
    print("a stray line")
    return {{"value": interrupt({prompt!r})}}
graph = StateGraph(State).add_node({name!r}, node).add_edge(START, {name!r}).compile()
"""


def test_the_commands_fail_on_what_they_find(tmp_path):
    url = f"sqlite:///{tmp_path}/log.db"
    with foldline.connect(url) as log:
        chain(log, ask).invoke({}, thread())
    (tmp_path / "same.py").write_text(APP.format(name="ask", prompt="go?"))
    (tmp_path / "renamed.py").write_text(APP.format(name="approve", prompt="go?"))
    (tmp_path / "reworded.py").write_text(APP.format(name="ask", prompt="sure?"))
    place = {"cwd": tmp_path, "FOLDLINE_LOG": url}
    assert "1 live thread checked, 0 would" in command("check", "same:graph", **place).stdout
    assert "needs node ask" in command("check", "renamed:graph", code=1, **place).stdout
    assert foldline_json("replay", "t", "same:graph", **place)["ok"] is True
    shown = command("replay", "t", "reworded:graph", code=1, **place).stdout
    assert shown == 'step 1 of thread t: ask asks another question\n  recorded: "go?"\n  replayed: "sure?"\n'


def test_replay_with_its_arguments_in_the_commands_order_says_so():
    with pytest.raises(foldline.InvalidArgument, match="then a request id"):
        foldline.replay("req-1", chain(None, lambda state: None))
