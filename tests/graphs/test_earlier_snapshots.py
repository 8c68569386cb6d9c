"""A long thread's past is folded from a snapshot nearby, which is erased, verified and rebuilt with it."""

import random
from functools import partial
from hashlib import sha256
from typing import TypedDict

import pytest

from foldline import END, START, StateGraph, connect, generate_key
from foldline.graph import _past_checkpoints as past

STEPS = 1500


class State(TypedDict):
    n: int
    note: str


def thread(name="t", **more):
    return {"configurable": {"thread_id": name, **more}, "recursion_limit": 2 * STEPS}


def at(n, name="t"):
    """The checkpoint at which the count was `n`."""
    return thread(name, checkpoint_id=f"{n + 2:012}")


def counted(log, steps=STEPS, name="t", note="<secret>", **options):
    builder = StateGraph(State).add_node("add", lambda s: {"n": s["n"] + 1, "note": note})
    builder.add_edge(START, "add").add_conditional_edges("add", lambda s: "add" if s["n"] < steps else END)
    graph = builder.compile(log, search=["note"])  # so that an erasure has other records to delete too
    graph.invoke({"n": 0}, thread(name), **options)
    return graph


def kept(log):
    return dict(log.event_store.records(b"xp"))


def commits_read(log, call):
    """By a process that has kept nothing of the thread."""
    backend, pages = log.event_store.backend, []
    read = backend.read
    past._KEPT.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "read", lambda *args: pages.append(read(*args)) or pages[-1])
        call()
    return sum(map(len, pages))


@pytest.mark.parametrize("key", [None, generate_key()], ids=["plain", "encrypted"])
def test_a_past_checkpoint_a_page_of_history_and_a_fork_read_only_the_commits_nearby(key):
    with connect("memory:", key=key) as log:
        graph = counted(log)
        history = list(graph.get_state_history(thread()))[::-1]
        assert [state.values.get("n") for state in history] == [None, *range(STEPS + 1)]

        def check(n):
            assert graph.get_state(at(n)) == history[n + 1]
            assert list(graph.get_state_history(thread(), before=at(n), limit=3)) == history[: n + 1][:-4:-1]

        for n in [0, 1, *range(1000, 1140), *random.Random(0).sample(range(STEPS), 20)]:
            assert commits_read(log, partial(check, n)) < 400
        assert commits_read(log, lambda: graph.update_state(at(1100), {"note": "fork"})) < 200
        assert graph.get_state(thread()).values == {"n": 1100, "note": "fork"}
        assert list(graph.get_state_history(thread(), filter={"step": 7}, limit=1)) == [history[8]]
        bodies = sum(len(commit.body) for commit in log.event_store.commits("t"))
        assert sum(map(len, kept(log).values())) < bodies / 8


def test_every_log_keeps_them_and_erases_them_with_the_thread(log):
    graph = counted(log, 300)
    assert kept(log) and graph.get_state(at(290)).values["n"] == 290 and log.verify().ok
    log.delete_thread("t")
    assert not kept(log)
    assert graph.get_state(at(290)).values == {}


def test_those_of_a_damaged_thread_are_erased():
    with connect("memory:") as log:
        counted(log, 300)
        backend = log.event_store.backend
        backend.drop_snapshot("t")
        log.event_store.cache.take("t")
        del backend._streams["t"][5]
        log.erase(thread_id="t")
        assert not kept(log)


def test_erasure_leaves_none_of_them_in_a_sqlite_file(tmp_path):
    with connect(f"sqlite:///{tmp_path}/log") as log:
        for n in range(12):
            counted(log, 300, f"t{n}", f"<secret {n}>", durability="exit")
        assert len(kept(log)) >= 12
        for n in random.Random(0).sample(range(12), 12):
            log.delete_thread(f"t{n}")
            assert b"<secret %d>" % n not in b"".join(file.read_bytes() for file in tmp_path.iterdir())
            assert all(record.startswith(bytes(1024)) for record in kept(log).values())


def test_a_damaged_one_is_passed_over_and_a_forged_one_is_found_and_rebuilt():
    with connect("memory:") as log:
        graph, right = counted(log, 300), kept(log)
        log.event_store.backend.put_records({key: record[:-1] for key, record in right.items()})
        assert graph.get_state(at(200)).values == {"n": 200, "note": "<secret>"}
        forged = {key: record[33:].replace(b"secret", b"forged") for key, record in right.items()}
        log.event_store.backend.put_records({k: b"\1" + sha256(v).digest() + v for k, v in forged.items()})
        assert [problem.kind for problem in log.verify().problems] == ["snapshot"]
        assert log.rebuild().repaired == 1 and log.verify().ok
        assert kept(log) == right


def test_an_imported_thread_gets_them_from_a_rebuild(tmp_path):
    with connect("memory:") as source, connect("memory:") as log:
        counted(source, 300)
        source.export(file := tmp_path / "log.jsonl")
        log.import_(file)
        assert not kept(log)
        assert log.rebuild().ok and kept(log) == kept(source)


def test_the_first_look_at_a_past_checkpoint_reads_little_beyond_it():
    with connect("memory:") as log:
        graph = counted(log)
        log.event_store.backend.put_records(dict.fromkeys(kept(log)))  # so that it is folded from the start
        assert commits_read(log, lambda: graph.get_state(at(200))) < 230
