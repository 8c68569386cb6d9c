import json
import tracemalloc
from datetime import UTC, datetime
from decimal import Decimal
from functools import reduce

import pytest
from flows import Crash, chain, thread

import foldline
from foldline import (
    EffectConflict,
    ImportConflict,
    InvalidArgument,
    LogDamaged,
    LogError,
    NotFound,
    ThreadErased,
    verify_export,
)
from foldline.kernel.log.session import edit
from foldline.kernel.model.events import Noted
from foldline.kernel.model.ids import SYSTEM


@pytest.fixture
def file(tmp_path):
    return tmp_path / "all.jsonl"


@pytest.fixture
def source(open_shop):
    return open_shop("memory:").fill()


def rewrite(file, change):
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    file.write_text("".join(json.dumps(line) + "\n" for line in change(lines) or lines))


def index(lines, name, position):
    return next(
        i for i, line in enumerate(lines) if (line.get("thread"), line.get("position")) == (name, position)
    )


def test_a_log_moves_to_any_other_and_all_goes_on(source, open_shop, log_url, file, tmp_path):
    edit(source.log.event_store, SYSTEM + "notes", lambda tx: tx.emit(Noted("topic", 1)))
    seal = source.log.seal()
    exported = source.log.export(file)
    assert verify_export(file, seal).problems == []
    shop = open_shop(log_url)
    log = shop.log
    imported = log.import_(file)
    assert (imported.threads, imported.commits, imported.records) == (7, exported.commits, exported.records)
    again = log.import_(file)
    assert (again.present, again.commits, again.records, imported.rehashed) == (7, 0, 0, False)
    assert log.verify(seal).problems == []
    assert list(log.threads()) == list(source.log.threads()) and log.counts() == source.log.counts()
    assert log.audit("req-paid") == source.log.audit("req-paid")
    assert [event.type for event in log.audit("req-gone")] == ["Erased"]
    assert log.store.get(("users", "1"), "name").value == {"text": "Li Wei"}
    assert log.event_store.load(SYSTEM + "notes").thread.notes == {"topic": 1}
    assert log.event_store.shape(log.event_store.load("paid").thread.shape)
    log.export(tmp_path / "back.jsonl")
    assert sorted(file.read_text().splitlines()[1:-1]) == sorted(
        (tmp_path / "back.jsonl").read_text().splitlines()[1:-1]
    )

    shop.approve("waits")
    log.resolve("doubt:pay", "found")
    assert shop.graph.invoke(None, thread("doubt"))["seen"][-1] == "found"
    assert shop.order("twin", key="long")["seen"][-1] == {"receipt": "receipt-of-long"}
    with pytest.raises(EffectConflict):
        shop.order("ghost", key="gone")
    with pytest.raises(ThreadErased):
        shop.ask("gone")
    assert shop.calls == ["charge waits"]
    assert log.import_(file).present == 7 and log.verify(seal).ok


def test_values_are_readable_in_the_file_and_exact_after_import(shop, file):
    value = (
        Decimal("1.10"),
        float("nan"),
        2**70,
        b"\0",
        {1: "李\u2028\x85\n"},
        datetime(2027, 1, 2, tzinfo=UTC),
        1e300,
        "\ud800",
        reduce(lambda inner, _: [inner], range(190), []),
    )

    def keep(state):
        return {"value": value}

    with foldline.connect("memory:") as log:
        chain(log, keep).invoke({"n": 1}, thread("李 /.."))
        log.export(file)
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    assert lines[-2]["events"][0]["writes"][0][1][:2] == ["1.10", "NaN"] and "李" in file.read_text()
    assert file.stat().st_mode & 0o077 == 0
    shop.log.import_(file)
    assert repr(shop.log.thread("李 /..").values["value"]) == repr(value)


def edit_text(lines):
    lines[index(lines, "paid", 1)]["events"][-1]["type"] = "Other"


def edit_body(lines):
    lines[index(lines, "paid", 2)]["body"] = lines[index(lines, "waits", 2)]["body"]


def drop_commit(lines):
    del lines[index(lines, "paid", 2)]


def swap_commits(lines):
    at = index(lines, "paid", 2)
    lines[at], lines[at + 1] = lines[at + 1], lines[at]


def edit_record(lines):
    next(line for line in lines if "Li Wei" in str(line))["content"] = "Someone else"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (edit_text, "thread paid, commit 1: its text does not match"),
        (edit_body, "thread paid, commit 2: does not match its hash"),
        (drop_commit, "thread paid, commit 3: follows commit 1"),
        (swap_commits, "thread paid, commit 3"),
        (edit_record, "record's text does not match"),
        (lambda lines: [line for line in lines if line.get("thread") != "waits"], "lines were removed"),
        (lambda lines: lines[:-2] + lines[-1:], "lines were removed"),
        (lambda lines: lines[:-3], "cut short"),
        (lambda lines: lines + lines, "goes on after its end"),
        (lambda lines: [*lines[:5], [1, 2], *lines[5:]], "line 6: cannot be read"),
    ],
)
def test_a_changed_file_fails_and_none_of_it_is_imported(source, shop, file, change, words):
    source.log.export(file)
    rewrite(file, change)
    assert words in str(verify_export(file).problems[0])
    with pytest.raises(LogDamaged, match="nothing was imported"):
        shop.log.import_(file)
    assert list(shop.log.feed()) == [] and shop.log.store.search(()) == []


def test_a_file_may_be_saved_again_by_other_tools(source, file):
    source.log.export(file)
    rewrite(file, lambda lines: [dict(sorted(line.items())) for line in lines])
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert verify_export(file).problems == []


def test_a_seal_finds_a_file_that_is_whole_but_older(source, file):
    source.log.export(file)
    source.approve("waits")
    assert [problem.kind for problem in verify_export(file, source.log.seal()).problems] == ["seal"]


@pytest.mark.parametrize("content", [b"", b"\xff\xfe{\0", b"[]", b'{"line":"end"}', b"[" * 9999])
def test_another_kind_of_file_is_refused(file, content):
    file.write_bytes(content)
    with pytest.raises(InvalidArgument, match="not a Foldline export"):
        verify_export(file)


def test_an_export_overwrites_nothing_and_leaves_nothing_if_it_fails(shop, sql, file, db_path):
    shop.order("paid")
    with pytest.raises(InvalidArgument, match="exists"):
        shop.log.export(db_path)
    with pytest.raises(NotFound):
        shop.log.export(file, threads=["paid", "unknown"])
    sql("DELETE FROM foldline_commits WHERE position > 3")
    with pytest.raises(LogDamaged, match="commit 4"):
        shop.log.export(file)
    assert not file.exists()


def test_conflicts_stop_the_import_unless_they_are_skipped(source, shop, file):
    source.log.export(file)
    shop.ask("waits", amount=9)
    shop.order("mine", key="long")
    before = list(shop.log.feed())
    with pytest.raises(ImportConflict, match="nothing was imported"):
        shop.log.import_(file)
    assert list(shop.log.feed()) == before
    imported = shop.log.import_(file, skip_conflicts=True)
    assert sorted(problem.thread_id for problem in imported.problems) == ["long", "waits"]
    assert imported.threads == 4 and shop.log.thread("waits").values["amount"] == 9 and shop.log.verify().ok
    shop.log.erase("paid")
    assert "not brought back" in str(shop.log.import_(file, skip_conflicts=True).problems)
    assert shop.log.thread("paid").status == "erased"


def test_a_later_export_adds_what_is_new(source, shop, file, tmp_path):
    source.log.export(file, threads=["waits"])
    assert shop.log.import_(file).threads == 1
    source.approve("waits")
    source.log.export(tmp_path / "later.jsonl")
    shop.log.import_(tmp_path / "later.jsonl")
    assert shop.log.thread("waits") == source.log.thread("waits") and shop.log.verify().ok


@pytest.mark.parametrize("batches", [1, 3, 4])
def test_an_import_that_is_cut_off_runs_no_half_thread_and_is_finished_later(
    source, shop, file, monkeypatch, batches
):
    source.log.export(file)
    backend, left = shop.log.event_store.backend, iter(range(batches))
    append = backend.append

    def append_a_few(batch):
        if next(left, None) is None:
            raise Crash
        return append(batch)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(backend, "append", append_a_few)
        shop.log.import_(file)
    with pytest.raises(LogError, match="half imported"):
        shop.graph.invoke(None, thread("paid"))
    assert backend.due("orders", 2**62, 9) == [] and shop.log.counts()["running"] == 0
    assert not shop.log.rebuild().ok and "half imported" in str(shop.log.verify().problems[0])
    shop.log.import_(file)
    assert shop.log.verify().ok and shop.log.thread("paid") == source.log.thread("paid") and shop.calls == []


def test_memory_does_not_grow_with_the_log(shop, open_shop, file, tmp_path):
    def blob(state):
        return {"value": str(state["n"]).rjust(100_000)}

    graph = chain(shop.log, blob)
    for n in range(300):
        graph.invoke({"n": n}, thread(f"t{n}"))
    target = open_shop(f"sqlite:///{tmp_path}/other.db").log
    tracemalloc.start()
    try:
        shop.log.export(file)
        assert target.import_(file).threads == 300
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20e6 < file.stat().st_size / 3
