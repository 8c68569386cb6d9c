import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest
from flows import thread
from msgspec.structs import replace

from foldline import EffectConflict, InvalidArgument
from foldline.kernel.log.port import Append
from foldline.kernel.model.ids import key_label


def places(report):
    return [(problem.kind, problem.thread_id, problem.position) for problem in report.problems]


def test_a_sound_log_verifies_and_its_seal_outlasts_appends_and_erasures(open_shop, log_url):
    shop = open_shop(log_url)
    log, stages = shop.log, []
    empty = log.seal()
    seal = shop.fill().log.seal()
    report = log.verify(seal, progress=lambda *call: stages.append(call))
    assert (report.problems, report.threads, report.erased) == ([], 6, [])
    assert stages[-1] == ("Verifying", 6, 6) and seal == log.seal() != empty
    shop.approve("waits")
    shop.order("later")
    log.erase("waits")
    log.delete_thread("long")
    shop.ask("long")
    report = log.verify(seal.upper() + "\n")
    assert report.ok and sorted(report.erased) == ["long", "waits"]
    assert log.verify(empty).ok and log.verify(log.seal()).erased == []
    rebuilt = log.rebuild()
    assert (rebuilt.ok, rebuilt.threads, rebuilt.repaired) == (True, 7, 0) and log.verify(seal).ok


@pytest.mark.parametrize(
    ("statements", "position"),
    [
        (["UPDATE foldline_commits SET body = CAST(body || 'x' AS BLOB) WHERE {} AND position = 2"], 2),
        (["UPDATE foldline_commits SET hash = zeroblob(32) WHERE {} AND position = 2"], 2),
        (["DELETE FROM foldline_commits WHERE {} AND position = 1"], 2),
        (["DELETE FROM foldline_commits WHERE {} AND position = 3"], 4),
        (["DELETE FROM foldline_commits WHERE {} AND position > 3"], 4),
        (["DELETE FROM foldline_commits WHERE {}"], 1),
        (["UPDATE foldline_commits SET position = 5 - position WHERE {} AND position IN (2, 3)"], 2),
    ],
)
@pytest.mark.parametrize("name", ["paid", "long"])
def test_damage_to_commits_is_found_and_rebuild_does_not_hide_it(shop, sql, statements, position, name):
    shop.order(name, note="x" * 6000 * (name == "long"))
    shop.order("other")
    for statement in statements:
        sql(statement.format(f"thread_id = '{name}'"))
    assert places(shop.log.rebuild()) == [("commit", name, position)]
    report = shop.log.verify()
    assert not report and not report.ok and places(report) == [("commit", name, position)]


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("DELETE FROM foldline_heads", "head"),
        ("UPDATE foldline_heads SET status = 'done' WHERE thread_id = 'waits'", "head"),
        ("UPDATE foldline_heads SET status = 'lost', graph = 'other', wake_at = 5", "head"),
        ("UPDATE foldline_heads SET position = 1", "head"),
        ("DELETE FROM foldline_labels", "index"),
        ("DELETE FROM foldline_claims", "index"),
        ("UPDATE foldline_claims SET thread_id = 'waits'", "index"),
        ("UPDATE foldline_snapshots SET body = CAST(body || 'x' AS BLOB)", "snapshot"),
        ("UPDATE foldline_snapshots SET position = position + 1", "snapshot"),
    ],
)
def test_a_wrong_index_is_found_and_rebuilt(shop, sql, open_shop, statement, kind):
    log = shop.fill().log
    tables = [f"SELECT * FROM foldline_{name} ORDER BY 1, 2" for name in ("heads", "labels", "claims")]
    before = [sql(table) for table in tables]
    sql(statement)
    assert {problem.kind for problem in log.verify().problems} == {kind}
    rebuilt = log.rebuild()
    assert rebuilt.problems == [] and rebuilt.repaired
    assert log.verify().problems == [] and [sql(table) for table in tables] == before
    again = open_shop(log.url)
    again.order("twin", key="long")
    with pytest.raises(EffectConflict):
        again.order("ghost", key="gone")
    assert again.calls == []


def test_wrong_heads_and_claims_are_rebuilt_on_every_log(open_shop, log_url):
    shop = open_shop(log_url)
    shop.order("a")
    shop.ask("b")
    log, backend, claim = shop.log, shop.log.event_store.backend, key_label("a:pay")
    a, b = backend.head("a"), backend.head("b")
    backend.append([Append(a.position, replace(a, status="ready", wake_at=1), None, releases=[claim])])
    backend.append([Append(b.position, b, None, claims=[claim], snapshot=b"noise")])
    assert sorted(places(log.verify())) == [
        ("head", "a", None),
        ("index", "a", None),
        ("snapshot", "b", None),
    ]
    assert log.rebuild().repaired == 2 and log.verify().ok
    assert (backend.head("a"), backend.claimant(claim), backend.due("orders", 9, 9)) == (a, "a", [])


def test_a_head_that_mongodb_has_lost_comes_back_by_import(open_shop, fresh_url, tmp_path):
    shop, other = open_shop(fresh_url("mongodb")), open_shop("memory:").log
    shop.order("a")
    with pytest.importorskip("pymongo").MongoClient(shop.log.url) as client:
        client.get_database().foldline_heads.delete_many({})
    assert "export the log" in shop.log.rebuild().problems[0].message
    shop.log.export(tmp_path / "all.jsonl")
    other.import_(tmp_path / "all.jsonl")
    assert other.thread("a").status == "done" and other.verify().ok


def test_long_threads_get_their_snapshots_back_and_short_ones_get_none(shop, open_shop, sql, tmp_path):
    open_shop("memory:").fill().log.export(tmp_path / "all.jsonl")
    shop.log.import_(tmp_path / "all.jsonl")
    assert sql("SELECT thread_id FROM foldline_snapshots") == [("long",)]
    sql("DELETE FROM foldline_snapshots")
    assert shop.log.rebuild().ok and shop.log.verify().ok
    assert sql("SELECT thread_id FROM foldline_snapshots") == [("long",)]


def test_a_forged_snapshot_with_a_good_checksum_is_found(shop, sql):
    shop.order("long", note="x" * 6000)
    ((snapshot,),) = sql("SELECT body FROM foldline_snapshots")
    forged = snapshot[32:].replace(b"xxxx", b"yyyy", 1)
    sql("UPDATE foldline_snapshots SET body = ?", sha256(forged).digest() + forged)
    assert places(shop.log.verify()) == [("snapshot", "long", None)]
    assert shop.log.rebuild().repaired == 1 and shop.log.thread("long").values["seen"][0] == "x" * 6000


def test_two_threads_that_used_one_key_are_reported(shop, sql):
    shop.order("a", key="k")
    sql("DELETE FROM foldline_claims")
    shop.order("b", key="k")
    (problem,) = shop.log.rebuild().problems
    assert problem.thread_id == "a" and "called twice" in problem.message


def cut_short(sql):
    sql("DELETE FROM foldline_commits WHERE thread_id = 'paid' AND position > 2")


def rehash(sql):
    hash = sha256(b"paid").digest()
    for seq, body in sql("SELECT seq, body FROM foldline_commits WHERE thread_id = 'paid' ORDER BY position"):
        body = body.replace(b"checked", b"bribed!")
        hash = sha256(hash + body).digest()
        sql("UPDATE foldline_commits SET body = ?, hash = ? WHERE seq = ?", body, hash, seq)


def remove(sql):
    for table in ("commits", "heads", "labels", "claims"):
        sql(f"DELETE FROM foldline_{table} WHERE thread_id = 'paid'")


@pytest.mark.parametrize("forge", [cut_short, rehash, remove])
def test_only_a_seal_finds_a_thorough_forgery(shop, open_shop, sql, forge):
    shop.order("paid")
    shop.order("other")
    seal = shop.log.seal()
    forge(sql)
    assert shop.log.rebuild(force=True).ok and shop.log.verify().ok
    assert [place[:2] for place in places(shop.log.verify(seal))] == [("seal", "paid")]
    if forge is not remove:
        open_shop(shop.log.url).log.erase("paid")
        assert [place[:2] for place in places(shop.log.verify(seal))] == [("seal", "paid")]


def test_a_seal_whose_list_is_gone_or_changed_fails(shop, sql):
    shop.order("paid")
    seal = shop.log.seal()
    assert places(shop.log.verify("0" * 32)) == [("seal", None, None)]
    sql("UPDATE foldline_records SET body = CAST(body || 'x' AS BLOB) WHERE hex(record_key) LIKE '7A%'")
    assert places(shop.log.verify(seal)) == [("seal", None, None)]
    with pytest.raises(InvalidArgument, match="not a seal"):
        shop.log.verify("")


def test_maintenance_beside_live_writers_finds_and_does_no_harm(open_shop, core_url, tmp_path):
    shop, stop = open_shop(core_url), threading.Event()
    log = shop.log

    def write(name):
        for i in range(12):
            shop.order(name, request=f"{name}{i}", key=f"{name}{i}", note="x" * 900)
            shop.order(f"{name}-{i}", note="x" * 5000)
            log.erase(f"{name}-{i}")

    def look():
        seal, rounds = log.seal(), 0
        while not stop.is_set() or not rounds:
            rounds += 1
            assert log.verify(seal).problems == []
            rebuilt = log.rebuild()
            assert (rebuilt.problems, rebuilt.repaired) == ([], 0)
            log.export(tmp_path / f"{rounds}.jsonl")
            seal = log.seal()

    with ThreadPoolExecutor(3) as pool:
        looker = pool.submit(look)
        try:
            list(pool.map(write, "ab"))
        finally:
            stop.set()
        looker.result()
    assert len(shop.calls) == len(set(shop.calls)) == 48 and log.verify().ok
    assert len(shop.graph.get_state(thread("a")).values["seen"]) == 36


def test_a_thread_that_ends_and_is_erased_during_a_verification_is_not_missed(shop, monkeypatch):
    shop.ask("moving")
    log, backend = shop.log, shop.log.event_store.backend
    seal, heads, feed = log.seal(), backend.heads, backend.feed

    def ending(status, **query):
        if status == "waiting":  # the threads that are done have been listed
            monkeypatch.setattr(backend, "heads", heads)
            shop.approve("moving")
        return heads(status, **query)

    def erasing(*page):
        monkeypatch.setattr(backend, "feed", feed)
        log.erase("moving")
        return feed(*page)

    monkeypatch.setattr(backend, "heads", ending)
    monkeypatch.setattr(backend, "feed", erasing)
    report = log.verify(seal)
    assert (report.problems, report.erased) == ([], ["moving"])
