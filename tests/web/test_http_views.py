"""The inbox, checkpoints with the way taken, and statistics."""

import csv
import io
import json

import pytest
from flows import State, chain, side_by_side, thread
from hypothesis import given
from hypothesis import strategies as st

from foldline import (
    END,
    START,
    Command,
    EffectInDoubt,
    RetryPolicy,
    Send,
    StateGraph,
    effect,
    interrupt,
    sleep,
)
from foldline.projections.brief import ROOM, brief


def taken(checkpoint):
    return {(e["source"], e["target"]): e["taken"] for e in checkpoint["graph"]["edges"] if e["taken"]}


def standing(checkpoint):
    return {node["name"]: node["standing"] for node in checkpoint["graph"]["nodes"] if node["standing"]}


def inbox(api, **query):
    found, page = [], {"next": ""}
    while page["next"] is not None:
        page = api.get("/api/inbox", params={"after": page["next"], **query}).json()
        found += [case["thread_id"] for case in page["cases"]]
    return found


def counter(log, steps):
    builder = (
        StateGraph(State).add_node("count", lambda state: {"n": state["n"] + 1}).add_edge(START, "count")
    )
    builder.add_conditional_edges("count", lambda state: END if state["n"] % steps == 0 else "count")
    return builder.compile(checkpointer=log)


def test_the_inbox_has_what_needs_a_person_and_no_sleeper(api, shop, monkeypatch):
    def nap(state):
        sleep(3600)

    def ask(state):
        interrupt("?")

    def pay(state):
        effect(lambda: 1 / 0)()

    chain(shop.log, nap).invoke({"n": 1}, thread("asleep"))
    for id, n, value in [
        ("z", 500, ""),
        ("y", 500, ""),
        ("doubt", 1, "doubt"),
        ("fail", 1, "fail"),
        ("ok", 1, ""),
    ]:
        shop.order(id, n, value)
    with pytest.raises(EffectInDoubt):
        side_by_side(shop.log, ask, pay).invoke({"n": 1}, thread("both"))
    assert inbox(api, limit=1) == ["z", "y", "both"]
    assert inbox(api, need="resolve") == ["doubt", "both"]
    assert api.get("/api/inbox?need=retry").json()["cases"][0]["failed_nodes"] == ["ship"]
    monkeypatch.setattr("foldline.web.cases._SECONDS", 0)
    assert [case["thread_id"] for case in api.get("/api/inbox").json()["cases"]] == ["z"]
    assert inbox(api) == ["z", "y", "both"]


def test_pages_of_an_audit_agree_with_the_log_and_read_only_what_they_show(api, shop, monkeypatch):
    def same(request_id):
        whole = [(e.type, e.thread_id, e.position, e.request_id) for e in shop.log.audit(request_id)]
        pages = [api.get(f"/api/audit/{request_id}?offset={n}&limit=3").json() for n in range(0, 30, 3)]
        assert {page["total"] for page in pages} == {len(whole)} != {0}
        events = (event for page in pages for event in page["events"])
        assert [(e["type"], e["thread_id"], e["position"], e["request_id"]) for e in events] == whole

    for thread_id, request_id in [("a", "r"), ("a", "other"), ("b", "r"), ("a", None)]:
        shop.order(thread_id, request_id=request_id)
        same("r")
    same("other"), same("a")
    shop.log.erase("a")
    same("r"), same("a")

    counter(shop.log, 3000).invoke({"n": 0, "request_id": "long"}, thread("c") | {"recursion_limit": 4000})
    api.get("/api/audit/long")
    backend, read, commits = shop.log.event_store.backend, shop.log.event_store.backend.read, []
    monkeypatch.setattr(backend, "read", lambda *a: commits.extend(page := read(*a)) or page)
    assert len(api.get("/api/audit/long?limit=10").json()["events"]) == 10
    assert len(commits) < 100


def test_the_path_taken_and_each_steps_change(api, shop):
    id = shop.order("t", 500).interrupts[0].id
    waiting = api.get("/api/threads/t/checkpoint").json()
    assert taken(waiting) == {(START, "check"): 1, ("check", "approve"): 1}
    assert standing(waiting) == {"approve": "waiting"}
    shop.graph.invoke(Command(resume={id: "approved"}), thread())
    done = api.get("/api/threads/t/checkpoint").json()
    assert set(taken(done)) - set(taken(waiting)) == {("approve", "pay"), ("pay", "ship"), ("ship", END)}
    assert done["changes"] == [{"key": "n", "kind": "changed", "before": 500, "after": 0, "by": ["ship"]}]
    earlier = api.get("/api/threads/t/checkpoint?number=3").json()
    assert earlier["changes"] == [
        {"key": "seen", "kind": "appended", "before": None, "after": ["approved"], "by": ["approve"]}
    ]
    assert (earlier["ran"], earlier["current"], standing(earlier)) == (["approve"], False, {"pay": "next"})

    shop.order("t", value="doubt")
    again = api.get("/api/threads/t/checkpoint").json()
    assert taken(again) == {(START, "check"): 1, ("check", "pay"): 1}
    assert standing(again) == {"pay": "in_doubt"}
    shop.order("stopped", 500)
    shop.log.cancel("stopped")
    assert standing(api.get("/api/threads/stopped/checkpoint").json()) == {"approve": "cancelled"}


def test_a_fan_out_into_a_subgraph_is_counted(api, log):
    def ask(state):
        interrupt("?") if state["n"] else None

    builder = StateGraph(State).add_node("inner", lambda state: chain(None, ask).invoke(state) and None)
    builder.add_conditional_edges(START, lambda state: [Send("inner", {"n": n}) for n in (0, 0, 1)])
    builder.compile(checkpointer=log).invoke({"n": 0}, thread())
    now = api.get("/api/threads/t/checkpoint").json()
    assert (taken(now), standing(now)) == ({(START, "inner"): 1}, {"inner": "waiting"})
    assert {node["name"]: node["visits"] for node in now["graph"]["nodes"]}["inner"] == 2


def test_checkpoints_and_events_of_a_long_forked_thread_match_the_librarys(api, log, monkeypatch):
    monkeypatch.setattr("foldline.web.histories._SNAPSHOT_EVERY", 300)
    graph = counter(log, 30)
    graph.invoke({"n": 0}, thread())
    assert taken(api.get("/api/threads/t/checkpoint").json())["count", "count"] == 29
    graph.invoke(None, graph.update_state(list(graph.get_state_history(thread()))[-5].config, {"n": 55}))
    assert (
        taken(api.get("/api/threads/t/checkpoint").json())["count", "count"] == 3 + 1 + 4
    )  # the edit is one
    for number, snapshot in enumerate(reversed(list(graph.get_state_history(thread())))):
        shown = api.get("/api/threads/t/checkpoint", params={"number": number}).json()
        assert (shown["values"], tuple(shown["next"])) == (snapshot.values, snapshot.next)
        assert shown["id"] == snapshot.config["configurable"]["checkpoint_id"]
    events = [(event.type, event.position, event.checkpoint) for event in log.events("t")]
    for offset in range(len(events) + 2):
        page = api.get("/api/threads/t/events", params={"offset": offset, "limit": 3}).json()
        assert [(e["type"], e["position"], e["checkpoint"]) for e in page["events"]] == events[offset:][:3]
    assert api.get("/api/threads/t/events?limit=5").json()["offset"] == len(events) - 5


def test_nothing_that_was_erased_is_served_from_memory(api, shop, monkeypatch):
    monkeypatch.setattr("foldline.web.histories._SNAPSHOT_EVERY", 1)
    shop.order("t", 500, "private")
    paths = ["/api/inbox", "/api/threads/t", "/api/threads/t/events", "/api/threads/t/checkpoint?number=1"]
    assert all("private" in api.get(path).text for path in paths)
    shop.log.delete_thread("t")
    assert not any("private" in api.get(path).text for path in paths)
    shop.order("t", 500, "new")
    assert all("new" in api.get(path).text for path in paths)


def test_a_huge_value_is_cut_only_when_asked(api, shop):
    shop.order("t", 500, "长" * 1_000_000)
    for path in ("threads/t", "threads/t/events", "threads/t/checkpoint", "audit/t"):
        assert len(api.get(f"/api/{path}").content) > 3_000_000
        cut = api.get(f"/api/{path}?brief=true")
        assert len(cut.content) < 200_000
        assert "more characters" in cut.text


@given(
    st.lists(st.sampled_from([1, 5, 11, 70]), max_size=3),
    st.sampled_from(["x", "y" * 500, 1.5]),
    st.booleans(),
)
def test_brief_values_are_small_and_marked(widths, value, keyed):
    for width in widths[:2] + [2] * len(widths):
        value = {str(key): value for key in range(width)} if keyed else [value] * width
    cut = brief(value)
    assert len(json.dumps(cut)) < 2 * ROOM
    assert cut == value or "…" in str(cut)


def test_statistics_count_per_node_and_find_the_start_of_an_old_wait(api, shop, monkeypatch):
    clock, hour = shop.log.event_store.clock, 3600 * 10**6
    now = clock.now()
    monkeypatch.setattr("foldline.web.activity._STRIDE", 5)
    monkeypatch.setattr(clock, "now", lambda: now - 30 * hour)
    id = shop.order("old", 500).interrupts[0].id
    monkeypatch.setattr(clock, "now", lambda: now - 2 * hour)
    for value in ("", "fail", "doubt"):
        shop.order(f"t{value}", value=value)
    monkeypatch.setattr(clock, "now", lambda: now)
    assert sum(api.get("/api/statistics").json()["series"]["finished"]) == 1
    shop.graph.invoke(Command(resume={id: "approved"}), thread("old"))

    day = api.get("/api/statistics").json()
    nodes = {node["node"]: node for node in day["nodes"]}
    assert {name: (n["completed"], n["failed"], n["in_doubt"]) for name, n in nodes.items()} == {
        "check": (3, 0, 0), "approve": (1, 0, 0), "pay": (3, 0, 1), "ship": (2, 1, 0),
    }  # fmt: skip
    assert nodes["approve"]["waits"] == {"count": 1, "median": 108_000, "p95": 108_000, "longest": 108_000}
    assert (day["whole"], day["series"]["finished"][-5:]) == (True, [1, 0, 0, 0, 1])
    assert api.get("/api/statistics?graph=other").json()["nodes"] == []


def test_statistics_say_when_they_cover_only_a_part_and_then_reach_further(api, shop, monkeypatch):
    monkeypatch.setattr("foldline.web.activity._STRIDE", 10)
    monkeypatch.setattr("foldline.web.activity._SECONDS", 0)
    for number in range(10):
        shop.order(f"t{number}")
    part = api.get("/api/statistics").json()
    assert not part["whole"]
    assert 0 < sum(part["series"]["finished"]) < 10
    monkeypatch.setattr("foldline.web.activity._SECONDS", 60)
    assert sum(api.get("/api/statistics").json()["series"]["finished"]) == 10


def test_a_handled_failure_and_an_unfilled_join_take_no_edge(api, log):
    def pay(state):
        raise RuntimeError("declined")

    builder = StateGraph(State).add_node(pay, error_handler=lambda state: Command(goto="apologise"))
    for name in ("pack", "receipt", "ship", "apologise"):
        builder.add_node(name, lambda state: None)
    builder.add_edge(START, "pay").add_edge(START, "pack").add_edge("pay", "receipt")
    builder.add_edge(["pay", "pack"], "ship").compile(checkpointer=log).invoke({"n": 1}, thread())
    end = api.get("/api/threads/t/checkpoint").json()
    assert set(taken(end)) == {(START, "pay"), (START, "pack"), ("pay", "apologise"), ("apologise", END)}
    assert standing(end) == {"pay": "handled"}


def test_only_the_winner_of_an_any_of_join_takes_its_edge(api, log):
    builder = StateGraph(State).add_node("slow", lambda state: interrupt("?"))
    builder.add_node("fast", lambda state: None).add_node("after", lambda state: None)
    builder.add_edge(START, "slow").add_edge(START, "fast").add_edge(["slow", "fast"], "after", any=True)
    builder.compile(checkpointer=log).invoke({"n": 1}, thread())
    end = api.get("/api/threads/t/checkpoint").json()
    assert set(taken(end)) == {(START, "slow"), (START, "fast"), ("fast", "after"), ("after", END)}
    assert standing(end) == {"slow": "skipped"}


def test_a_write_in_a_half_finished_step_is_credited_to_its_node(api, log):
    def ask(state):
        return {"value": interrupt("?")}

    def count(state):
        return {"n": 2}

    def written(part):
        return [(c["key"], c["after"], c["by"]) for c in api.get("/api/threads/t/checkpoint").json()[part]]

    graph = side_by_side(log, ask, count)
    graph.invoke({"n": 1}, thread())
    assert (written("changes"), written("pending")) == ([("n", 1, [START])], [("n", 2, ["count"])])
    graph.invoke(Command(resume="yes"), thread())
    assert (written("changes"), written("pending")) == ([("n", 2, ["count"]), ("value", "yes", ["ask"])], [])


def test_a_failure_in_a_subgraph_names_the_inner_node_and_the_send_around_it(log):
    def label(state):
        return state["value"]["zip"] and None

    builder = StateGraph(State).add_node("ship", chain(None, label))
    builder.add_conditional_edges(START, lambda s: [Send("ship", {"value": v}) for v in ({"zip": 1}, {})])
    with pytest.raises(KeyError):
        builder.compile(checkpointer=log).invoke({"n": 1}, thread())
    (failure,) = log.thread("t").failures
    assert (failure.path, failure.node, failure.argument) == (("ship",), "label", {"value": {}})
    assert failure.error.type == "KeyError"


def test_statistics_count_a_failed_thread_once_and_its_attempts_apart(api, log):
    def flaky(state):
        raise ConnectionError

    graph = chain(log, flaky, retry_policy=RetryPolicy(max_attempts=3, initial_interval=0.001, jitter=False))
    for id, input in [("a", {"n": 1}), ("a", None), ("b", {"n": 1})]:
        with pytest.raises(ConnectionError):
            graph.invoke(input, thread(id))
    day = api.get("/api/statistics").json()
    assert sum(day["series"]["failed"]) == log.counts()["failed"] == 2
    assert [(node["failed"], node["failed_attempts"]) for node in day["nodes"]] == [(2, 9)]


def test_search_takes_an_id_as_it_is_before_it_trims_it_and_reads_in_pages(api, shop, monkeypatch):
    def found(text, **more):
        return api.get("/api/search", params={"text": text, **more}).json()

    for id in ("a", "a ", "ab", "b", "a%"):
        shop.order(id)
    assert [found(text)["text"] for text in ("a ", "\ta\r\n", '"b"', "\u200bab")] == ["a ", "a", "b", "ab"]
    assert found("a%")["threads"] == []
    monkeypatch.setattr("foldline.web.search._SCAN_SECONDS", 0)
    ids, page = [], {"next": ""}
    while page["next"] is not None:
        page = found("a", after=page["next"])
        ids += [each["thread_id"] for each in page["threads"]]
    assert ids == ["a%", "ab", "a "]


def test_a_run_that_other_input_replaced_is_not_given_the_later_runs_status(api, shop):
    shop.order("t", 500, request_id="first")
    shop.order("t", request_id="second")
    statuses = [api.get(f"/api/audit/{id}").json()["runs"][0]["status"] for id in ("first", "second")]
    assert statuses == ["replaced", "done"]


def test_the_csv_has_the_subgraphs_path_and_its_json_parses_to_the_data(api, log):
    texts = ["a;=1+1", 'b; "-2', "c\n@d", "\u202ee;\\;＝"]

    def write(state):
        return {"value": texts}

    builder = StateGraph(State).add_node("outer", chain(None, write)).add_edge(START, "outer")
    builder.compile(checkpointer=log).invoke({"n": 1}, thread())
    text = api.get("/api/audit/t/csv").text
    (row,) = (row for row in csv.DictReader(io.StringIO(text)) if row["node"] == "write")
    assert (row["path"], json.loads(row["data"])["writes"]) == ("outer", {"value": texts})
    cells = [cell for row in csv.reader(io.StringIO(text), delimiter=";") for cell in row]
    assert not [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@＝"))]


def test_every_view_shows_a_changed_question_and_its_unused_answer(api, log):
    rows = [{"sku": "a", "count": 1}, {"sku": "b", "count": 1}]
    graph = chain(log, lambda state: interrupt({"rows": rows}) and None)
    old = graph.invoke({"n": 1}, thread())["__interrupt__"][0].id
    log.answer("t", old, "yes", "li")
    rows[1]["count"] = True
    (asked,) = graph.invoke(None, thread())["__interrupt__"]
    new = asked.id
    assert (asked.previous.id, repr(asked.previous.value["rows"][1]["count"])) == (old, "1")
    assert "before=1, after=True" in repr(log.thread("t"))
    changes = [{"path": ["value", "rows", 1, "count"], "kind": "changed", "before": 1, "after": True}]

    again = log.thread("t").asked_again[new]
    assert (again.replaces, again.answer, again.actor, len(again.changes)) == (old, "yes", "li", 1)
    for seen in (api.get("/api/threads/t").json(), api.get("/api/inbox").json()["cases"][0]):
        assert seen["asked_again"][new]["changes"] == changes
    log.answer("t", new, "yes", "li")
    graph.invoke(None, thread())
    for events in (
        [(event.type, event.data) for event in log.audit("t")],
        [(event.type, event.data) for event in log.events("t")],
        [(event["type"], event["data"]) for event in api.get("/api/audit/t").json()["events"]],
        [
            (row["type"], json.loads(row["data"]))
            for row in csv.DictReader(api.get("/api/audit/t/csv").iter_lines())
        ],
    ):
        assert [data.get("unused") for kind, data in events if kind == "Resumed"] == [True, None]
        assert [data.get("changes") for kind, data in events if kind == "Interrupted"] == [None, changes]
