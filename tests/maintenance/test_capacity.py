import gc
from contextlib import suppress
from datetime import timedelta

import pytest
from flows import chain, thread

from foldline import (
    EffectConflict,
    EffectInDoubt,
    InvalidArgument,
    NotFound,
    ThreadBlocked,
    ThreadErased,
    Worker,
    effect,
    interrupt,
    verify_export,
)
from foldline.kernel.model.thread import Thread

DAY = 86400


def later(log, monkeypatch, days):
    now = log.event_store.clock.now
    monkeypatch.setattr(log.event_store.clock, "now", lambda: now() + days * DAY * 10**6)


@pytest.mark.parametrize("kind", ["sqlite", "files"])
def test_no_byte_of_an_erased_request_stays_on_disk_or_in_the_process(open_shop, tmp_path, kind):
    shop = open_shop(f"sqlite:///{tmp_path}/log.db" if kind == "sqlite" else (tmp_path / "log").as_uri())

    def stored():
        return b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    for i in range(6):
        shop.order(f"kept{i}", note="public " * 200 * i)
        shop.order(f"t{i}", request="private-request", key=f"private{i}", note="private " * 300 * i)
    shop.log.seal()
    assert b"private" in stored()
    erasure = shop.log.erase_request("private-request", actor="dpo", comment="asked for")
    assert erasure.threads == [f"t{i}" for i in range(6)] and erasure.copies == []
    assert b"private" not in stored() and b"public" in stored()
    gc.collect()
    assert not [o for o in gc.get_objects() if type(o) is Thread and "private" in repr(o)]
    trail = shop.log.audit("private-request")
    assert [(e.type, e.actor, e.comment) for e in trail] == [("Erased", "dpo", "asked for")] * 6
    assert shop.log.erase_request("private-request") == erasure and shop.log.verify().ok


def test_another_connection_does_not_serve_what_it_had_folded(shop, open_shop):
    shop.order("a")
    open_shop(shop.log.url).log.erase("a")
    assert shop.log.thread("a").values == {} and shop.graph.get_state(thread("a")).values == {}
    with pytest.raises(ThreadErased):
        shop.ask("a")


def test_erasure_names_every_thread_with_a_copy_of_a_result(open_shop, log_url):
    shop = open_shop(log_url)
    for name in ("first", "second", "third"):
        shop.order(name, key="k")
    assert shop.log.erase("first").copies == ["second", "third"]
    shop.log.erase("second")
    assert shop.log.erase("first").copies == ["third"]


def test_a_request_takes_no_other_with_it_unasked(shop):
    shop.order("alone", request="r")
    shop.order("shared", request="r")
    shop.order("shared", request="other", key="k")
    with pytest.raises(ThreadBlocked, match="such as other"):
        shop.log.erase_request("r")
    with pytest.raises(NotFound):
        shop.log.erase_request("alone")
    with pytest.raises(NotFound):
        shop.log.erase("unknown")
    assert shop.log.counts()["erased"] == 0
    assert shop.log.erase_request("r", with_others=True).threads == ["alone", "shared"]


def test_prune_archives_old_finished_threads_and_keeps_their_keys(open_shop, log_url, tmp_path, monkeypatch):
    shop = open_shop(log_url).fill()
    log, archive = shop.log, tmp_path / "old.jsonl"
    audit, seal = log.audit("req-paid"), log.seal()
    assert log.prune(timedelta(days=1), archive).archived == 0 and not archive.exists()
    later(log, monkeypatch, 2)
    shop.order("young")
    shop.graph.update_state(thread("copy"), {"n": 6})
    assert log.prune(DAY, archive, graph="other").archived == 0
    pruned = log.prune(DAY, archive, actor="cron")
    assert (pruned.archived, pruned.erased) == (2, 2)
    assert {t.thread_id for t in log.threads("erased")} == {"paid", "long", "gone"}
    assert verify_export(archive).ok and log.verify(seal).ok
    with pytest.raises(EffectConflict):
        shop.order("again", key="paid")
    reader = open_shop("memory:").log
    assert reader.import_(archive).threads == 2 and reader.audit("req-paid") == audit


def test_prune_erases_only_what_the_finished_archive_holds(shop, tmp_path):
    archive = tmp_path / "old.jsonl"
    shop.order("moves")
    shop.order("stays")

    def meanwhile(stage, done, total):
        if (stage, done) == ("Archiving", 1):
            shop.ask("moves", request="new")
        assert shop.log.counts()["erased"] == 0 or verify_export(archive).ok

    pruned = shop.log.prune(0, archive, progress=meanwhile)
    assert (pruned.archived, pruned.erased) == (2, 1)
    assert [shop.log.thread(name).status for name in ("moves", "stays")] == ["waiting", "erased"]


def test_prune_erases_nothing_if_the_archive_fails(shop, tmp_path, monkeypatch):
    shop.order("a")
    (tmp_path / "earlier.jsonl").write_text("kept")
    for path in ("earlier.jsonl", "no/folder.jsonl"):
        with pytest.raises(InvalidArgument):
            shop.log.prune(0, tmp_path / path)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        shop.log.prune(0, tmp_path / "old.jsonl")
    assert shop.log.thread("a").status == "done" and (tmp_path / "earlier.jsonl").read_text() == "kept"


def test_stats_tell_what_takes_the_space(open_shop, log_url):
    shop = open_shop(log_url)
    assert shop.log.stats().total.bytes == 0
    stats = shop.fill().log.stats(largest=2)
    assert next(iter(stats.largest)) == "long" and len(stats.largest) == 2
    assert stats.largest["long"].bytes == sum(
        len(commit.body) for commit in shop.log.event_store.commits("long")
    )
    assert {status: usage.threads for status, usage in stats.statuses.items()} == {
        status: count for status, count in shop.log.counts().items() if count
    }
    assert stats.graphs["orders"].threads == 5 and stats.total.commits == shop.log.verify().commits
    assert set(stats.parts) == {"commits", "snapshots", "indexes", "records"}


@pytest.mark.parametrize(
    "damage", ["UPDATE foldline_commits SET body = x'00c1'", "DELETE FROM foldline_commits"]
)
@pytest.mark.parametrize("which", ["position = 1", "position > 1"])
def test_a_damaged_thread_can_be_erased_and_its_key_is_not_called_again(shop, open_shop, sql, damage, which):
    shop.order("t", note="private")
    sql(f"{damage} WHERE thread_id = 't' AND {which}")
    later = open_shop(shop.log.url)
    assert not later.log.verify().ok
    assert later.log.erase("t", actor="dpo").threads == ["t"]
    assert [(event.type, event.actor) for event in later.log.audit("req-t")] == [("Erased", "dpo")]
    assert later.log.thread("t").status == "erased"
    assert later.log.verify().ok
    with pytest.raises(EffectConflict):
        later.order("again", key="t")
    assert later.calls == []


def test_a_damaged_thread_is_erased_by_request_only_with_whatever_else_it_holds(shop, open_shop, sql):
    shop.order("t")
    sql("UPDATE foldline_commits SET body = x'00c1' WHERE thread_id = 't' AND position = 1")
    log = open_shop(shop.log.url).log
    with pytest.raises(ThreadBlocked, match="with_others"):
        log.erase_request("req-t")
    assert log.erase_request("req-t", with_others=True).threads == ["t"]


def unfinished_order(log, status):
    @effect(compensate=lambda receipt: None)
    def charge():
        if status == "in_doubt":
            raise ConnectionError("no reply")

    def pay(state):
        charge()

    def ship(state):
        if status == "failed":
            raise ConnectionError("the warehouse is closed")
        interrupt("shipped?")

    graph = chain(log, pay, ship)
    with suppress(ConnectionError, EffectInDoubt):
        graph.invoke({"request_id": "r"}, thread())
    if status == "compensating":
        log.cancel("t")
    assert log.thread("t").status == status
    return graph


@pytest.mark.parametrize("status", ["waiting", "failed", "in_doubt", "compensating"])
@pytest.mark.parametrize(("how", "id"), [("erase", "t"), ("erase_request", "r"), ("delete_thread", "t")])
def test_a_paid_unfinished_order_is_erased_only_by_force(shop, status, how, id):
    unfinished_order(shop.log, status)
    with pytest.raises(ThreadBlocked, match=f"is {status}.*charge.*force=True"):
        getattr(shop.log, how)(id)
    assert (shop.log.prune(0, "never.jsonl").erased, shop.log.thread("t").status) == (0, status)
    getattr(shop.log, how)(id, force=True)
    assert shop.log.thread("t").status == "erased"


def test_a_request_is_kept_whole_until_its_paid_order_is_refunded(shop):
    shop.order("finished", request="r")
    graph = unfinished_order(shop.log, "compensating")
    with pytest.raises(ThreadBlocked):
        shop.log.erase_request("r")
    assert shop.log.counts()["erased"] == 0
    Worker(graph).run_due()
    assert shop.log.erase_request("r").threads == ["finished", "t"]


def test_the_calls_of_a_finished_run_do_not_keep_a_later_one_from_being_erased(shop):
    shop.order("t")
    shop.ask("t", request="second")
    assert shop.log.erase("t").threads == ["t"]


def test_a_damaged_unfinished_thread_is_erased_only_by_force(shop, open_shop, sql):
    unfinished_order(shop.log, "waiting")
    sql("UPDATE foldline_commits SET body = x'00c1' WHERE thread_id = 't' AND position = 2")
    log = open_shop(shop.log.url).log
    with pytest.raises(ThreadBlocked, match="damaged and unfinished"):
        log.erase("t")
    assert log.erase("t", force=True).threads == ["t"]
