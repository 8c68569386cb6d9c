"""What the port promises, on every log."""

import multiprocessing
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from logs.appends import commit, follow, ids, step, store
from msgspec.structs import replace

from foldline.adapters.logs.urls import open_backend
from foldline.kernel.errors import LogError
from foldline.kernel.log.port import MAX_RECORD_KEY, Refusal

MOVED, CLAIMED = Refusal.MOVED, Refusal.CLAIMED
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


def tail(backend, thread_id):
    found = backend.tail(thread_id)
    return found.snapshot, list(found.commits)


def together(count, work):
    barrier = Barrier(count)

    def run(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def fork(work, *arguments):
    process = FORK.Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def exit_codes(processes):
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_an_empty_log_has_nothing(backend):
    assert backend.append([]) == []
    assert tail(backend, "t") == (None, [])
    assert backend.head("t") is backend.claimant("c") is backend.lease("o") is None
    assert not backend.read("t", 0, 9) and not backend.feed(0, 9) and not backend.labelled("l")
    assert not backend.heads("done", limit=9) and not backend.due("g", 2**62, 9) and not backend.counts()
    assert not backend.get_records([b"k"]) and not backend.get_records([])
    assert not backend.scan_records(b"", b"", 9)
    backend.drop_snapshot("t")
    backend.put_records({})


def test_commits_come_back_in_order_and_in_pages(backend):
    last = step("t", 12, status="waiting", graph="", since=2**60, owner="me", wake_at=2**61 + 1)
    store(backend, *(step("t", n) for n in range(1, 12)), last, step("u"))
    commits = [commit("t", n) for n in range(1, 13)]
    assert tail(backend, "t") == (None, commits)
    assert list(backend.read("t", 0, 2**31)) == commits
    assert list(backend.read("t", 8, 3)) == commits[8:11]
    assert not backend.read("t", 12, 3)
    assert backend.head("t") == last.head
    assert {type(value) for c in backend.read("t", 0, 1) for value in (c.hash, c.body)} == {bytes}


def test_bodies_are_any_bytes(backend):
    bodies = [b"\0", bytes(range(256)), b"'; --\\%s?$1:1", random.Random(0).randbytes(3 * 2**20)]
    store(backend, *(step("t", n, body) for n, body in enumerate(bodies, 1)))
    assert [c.body for c in backend.tail("t").commits] == bodies
    store(backend, step("t", 5, snapshot=bodies[-1]))
    assert tail(backend, "t") == (bodies[-1], [])


def test_a_stale_writer_is_refused_and_changes_nothing(backend):
    store(backend, step("t", 1), step("t", 2))
    extras = {"labels": ["l"], "claims": ["c"], "snapshot": b"s", "erase": True, "status": "done"}
    for stale in (step("t", 1, **extras), step("t", 2, **extras), step("t", 4, **extras), step("u", 2)):
        assert backend.append([stale]) == [MOVED]
    assert backend.append([step("t", 2, reindex=False)]) == [MOVED]
    assert tail(backend, "t") == (None, [commit("t", 1), commit("t", 2)])
    assert backend.head("t") == step("t", 2).head and backend.head("u") is None
    assert not backend.labelled("l") and backend.claimant("c") is None
    assert len(follow(backend)) == 2


@pytest.mark.parametrize("shape", [{"reindex": False}, {}, {"labels": ["l"]}, {"claims": ["c"]}])
def test_a_writer_with_another_history_of_the_same_length_is_refused(backend, shape):
    store(backend, step("a"), step("t"), step("z"))
    other = step("t", 2, expected_hash=bytes(32), **shape)
    assert backend.append([other]) == backend.append([step("t", 3, **shape)]) == [MOVED]
    batch = [step("a", 2, reindex=False), other, step("z", 2, reindex=False)]
    assert backend.append(batch) == [None, MOVED, None]
    assert backend.head("t") == step("t").head and len(follow(backend)) == 5
    store(backend, step("t", 2, **shape), step("t", 3, expected_hash=None, **shape))


def test_without_reindex_the_head_still_moves(backend):
    same = {"status": "ready", "since": 7, "owner": "me", "wake_at": 9}
    store(backend, step("t", 1, **same))
    assert ids(backend.heads("ready", limit=9)) == ["t"]
    second = step("t", 2, reindex=False, **same)
    store(backend, second)
    assert [backend.head("t")] == list(backend.heads("ready", limit=9)) == [second.head]
    assert list(backend.due("g", 9, 9)) == [second.head]
    store(backend, step("t", 3, reindex=False, labels=["l"], claims=["c"], snapshot=b"s", **same))
    assert (list(backend.labelled("l")), backend.claimant("c"), tail(backend, "t")) == (
        ["t"],
        "t",
        (b"s", []),
    )


def test_an_append_without_a_body_only_rewrites_the_indexes(backend):
    store(backend, step("t"))
    again = replace(
        step("t", status="done", expected=1, labels=["l"], claims=["c"], snapshot=b"s"), body=None
    )
    store(backend, again, again)
    assert backend.head("t") == again.head and dict(backend.counts()) == {"done": 1}
    assert (list(backend.labelled("l")), backend.claimant("c"), tail(backend, "t")) == (
        ["t"],
        "t",
        (b"s", []),
    )
    assert [c for _, c in follow(backend)] == list(backend.read("t", 0, 9)) == [commit("t", 1)]


def test_a_batch_is_decided_append_by_append_in_order(backend):
    store(backend, step("holder", claims=["held"]), step("old"))
    batch = [
        (step("z", claims=["new"]), None),
        (step("old"), MOVED),
        (step("y", claims=["free", "new"], labels=["l"]), CLAIMED),
        (step("x", claims=["held"]), CLAIMED),
        (step("holder", 2, releases=["held"]), None),
        (step("b", claims=["held", "free"]), None),
        (step("a"), None),
    ]
    assert backend.append([append for append, _ in batch]) == [outcome for _, outcome in batch]
    assert [backend.claimant(claim) for claim in ("new", "held", "free")] == ["z", "b", "b"]
    assert backend.head("y") is backend.head("x") is None and not backend.labelled("l")
    assert sorted(c.thread_id for _, c in follow(backend)) == ["a", "b", "holder", "holder", "old", "z"]


def test_a_large_batch(backend):
    store(backend, step("t700"))
    refusals = backend.append([step(f"t{n}") for n in range(1100)])
    assert refusals == [MOVED if n == 700 else None for n in range(1100)]
    assert dict(backend.counts()) == {"running": 1100}


def test_claims(backend):
    store(backend, step("t", 1, claims=["c", "c"]), step("t", 2, claims=["c", "C", "c "]), step("u"))
    assert backend.append([step("u", 2, claims=["d", "c"], status="done")]) == [CLAIMED]
    assert backend.append([step("u", 3, claims=["c"])]) == [MOVED]
    assert backend.head("u") == step("u").head and backend.claimant("d") is None
    store(backend, step("u", 2, releases=["c", "unknown"]))
    assert backend.claimant("c") == "t"
    store(backend, step("t", 3, releases=["c"]), step("u", 3, claims=["c"]))
    assert [backend.claimant(claim) for claim in ("c", "C", "c ")] == ["u", "t", "t"]


def test_many_heads_are_read_at_once(backend):
    appends = [step(f"t{number}", status="done") for number in range(3)]
    backend.append(appends)
    found = backend.heads_of(["t2", "T1", *map(str, range(1200)), "t0"])
    assert sorted(found, key=lambda head: head.thread_id) == [appends[0].head, appends[2].head]


def test_labels(backend):
    odd = ['a"b\\,{c}', "NULL", "x" * 64, "L", "l "]
    store(backend, step("t", 1, labels=["l", "l"]), step("t", 2, labels=["l"]), step("u", labels=["l", *odd]))
    assert sorted(backend.labelled("l")) == ["t", "u"]
    assert [list(backend.labelled(label)) for label in odd] == [["u"]] * len(odd)


def test_a_snapshot_replaces_the_commits_before_it(backend):
    store(backend, step("t", 1, snapshot=b"one"), step("t", 2), step("t", 3, snapshot=b"three"), step("t", 4))
    assert tail(backend, "t") == (b"three", [commit("t", 4)])
    assert len(backend.read("t", 0, 9)) == 4
    backend.drop_snapshot("t")
    assert tail(backend, "t") == (None, [commit("t", n) for n in range(1, 5)])


def test_erasure_keeps_the_fence_and_the_claims(backend):
    store(backend, step("u", labels=["l"], snapshot=b"u"))
    store(backend, step("t", 1, labels=["l", "m"], claims=["c"], snapshot=b"s"), step("t", 2))
    cursor = follow(backend)[-1][0]
    store(backend, step("t", 3, erase=True, status="erased", labels=["n"]))
    assert tail(backend, "t") == (None, [commit("t", 3)])
    assert list(backend.read("t", 0, 9)) == list(backend.read("t", 2, 9)) == [commit("t", 3)]
    assert [list(backend.labelled(label)) for label in "lmn"] == [["u"], [], ["t"]]
    assert backend.claimant("c") == "t" and tail(backend, "u") == (b"u", [])
    assert [c for _, c in follow(backend, limit=1)] == [commit("u", 1), commit("t", 3)]
    assert [c for _, c in follow(backend, cursor)] == [commit("t", 3)]
    assert backend.append([step("t", 1)]) == backend.append([step("t", 3)]) == [MOVED]


def test_cursors_are_not_used_again_after_the_newest_commits_are_erased(backend):
    store(backend, step("t", 1), step("t", 2))
    cursor = follow(backend)[-1][0]
    store(backend, replace(step("t", 2, expected=2, erase=True), body=None), step("u"))
    assert tail(backend, "t") == (None, [])
    assert [c for _, c in follow(backend, cursor)] == [commit("u", 1)]


def test_a_thread_may_begin_past_position_one(backend):
    store(backend, step("t", 5, expected=0), step("t", 6))
    assert tail(backend, "t") == (None, [commit("t", 5), commit("t", 6)])
    assert list(backend.read("t", 5, 9)) == [commit("t", 6)]


def test_ids_are_compared_exactly(backend):
    names = [
        "a",
        "A",
        "a ",
        " a",
        "á",
        "a\u0301",
        "ß",
        "ss",
        "1",
        "01",
        "1.0",
        ".",
        "..",
        "../a",
        "a/b",
        "a:b",
    ]
    names += ["订单", "%", "_", "*", "'", '"', "\\", "$a", "{a}", "?", "\uffff", "😀", "😁", "😀" * 255]
    assert backend.append([step(name, graph=name, wake_at=1, labels=["l"]) for name in names]) == [None] * 30
    for name in names:
        assert tail(backend, name) == (None, [commit(name, 1)])
        assert ids(backend.heads("running", graph=name, limit=9)) == ids(backend.due(name, 1, 9)) == [name]
    assert ids(backend.heads("running", limit=99)) == sorted(backend.labelled("l")) == sorted(names)


def test_the_indexes_agree_with_the_heads(backend):
    chance, heads = random.Random(1), {}
    for position in (1, 2, 3):
        batch = [
            step(
                f"t{n}",
                position,
                status=chance.choice(["ready", "waiting", "done"][position - 1 :] if n % 2 else ["waiting"]),
                graph=chance.choice(["", "g", "h"]),
                since=2**55 + chance.randrange(5),
                wake_at=chance.choice([None, 2**55 + chance.randrange(1000) * 100 + n]),
            )
            for n in range(30)
        ]
        assert not any(backend.append(batch))
        heads = sorted((append.head for append in batch), key=lambda head: (head.since, head.thread_id))
        assert dict(backend.counts()) == Counter(head.status for head in heads)
    for graph in (None, "", "g"):
        for before in (None, 2**55 + 3):
            for newest_first in (False, True):
                query = {"graph": graph, "before": before, "newest_first": newest_first, "limit": 4}
                found = []
                while page := backend.heads("waiting", after=found[-1] if found else None, **query):
                    assert len(page) <= 4
                    found += page
                wanted = [h for h in heads if h.status == "waiting" and graph in (None, h.graph)]
                wanted = [h for h in wanted if before is None or h.since < before]
                assert wanted and found == wanted[:: -1 if newest_first else 1]
    waking = sorted((h for h in heads if h.graph == "g" and h.wake_at), key=lambda head: head.wake_at)
    assert list(backend.due("g", 2**62, 99)) == waking
    assert list(backend.due("g", waking[1].wake_at, 99)) == list(backend.due("g", 2**62, 2)) == waking[:2]


def test_a_page_follows_a_head_that_has_since_changed(backend):
    store(backend, step("a"), step("b"), step("c"))
    (first,) = backend.heads("running", limit=1)
    store(backend, step("a", 2, status="done"))
    assert ids(backend.heads("running", after=first, limit=9)) == ["b", "c"]


def test_the_feed_resumes_from_any_cursor(backend):
    start = backend.feed_end()
    commits = [commit(thread_id, n) for n in (1, 2, 3) for thread_id in "ba"]
    store(backend, *(step(c.thread_id, c.position) for c in commits))
    found = follow(backend, start, limit=4)
    cursors = [cursor for cursor, _ in found]
    assert [c for _, c in found] == commits and cursors == sorted(set(cursors)) and cursors[0] > 0
    assert list(backend.feed(cursors[1], 3)) == found[2:5]
    end = backend.feed_end()
    store(backend, step("c"))
    assert [c for _, c in follow(backend, end)] == [commit("c", 1)]


def test_leases(backend):
    backend.beat("me", 100)
    backend.beat("other", 100)
    lease = backend.lease("me")
    assert 60e6 < lease.expires_at - lease.now <= 100e6 and abs(lease.now / 1e6 - time.time()) < 600
    backend.beat("me", 0.001)
    time.sleep(0.02)
    lease = backend.lease("me")
    assert lease is None or lease.expires_at < lease.now
    backend.beat("me", 100)
    backend.beat("me", 0)
    assert backend.lease("me") is None and backend.lease("other") is not None


def test_listening_ends_by_itself(backend):
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(backend.listen, seconds) for seconds in (0.01, 0.02, 0, 0.01)]
        assert [wait.result(timeout=30) for wait in waits] == [None] * 4


def test_records(backend):
    longest = b"\xff" * MAX_RECORD_KEY
    keys = [b"\0", b"%", b"A", b"a", b"a\0", b"a\0\0", b"a ", b"a\xff", b"a\xff\xff", b"b", b"\xff", longest]
    records = {key: key[::-1] * 3 for key in keys} | {b"b": b""}
    backend.put_records(dict.fromkeys([*keys, b"gone"], b"old"))
    backend.put_records(records | {b"gone": None, b"never": None})
    assert dict(backend.get_records([*keys, b"gone", *(b"%d" % n for n in range(1200))])) == records
    for prefix in (b"", b"a", b"a\0", b"a\xff", b"\xff", b"%", b"_", longest):
        for after in (b"", b"a", b"a\xff", longest):
            wanted = [(key, records[key]) for key in keys if key.startswith(prefix) and key > after]
            assert list(backend.scan_records(prefix, after, 99)) == wanted
            assert list(backend.scan_records(prefix, after, 2)) == wanted[:2]
            assert backend.count_records(prefix, after) == len(wanted)
            for before in (b"", b"a\0", b"b", longest):
                below = [(key, value) for key, value in wanted if key < before]
                assert list(backend.scan_records(prefix, after, 99, before)) == below
                assert backend.count_records(prefix, after, before) == len(below)
    scans = [
        (p, after, n, before)
        for p in (b"", b"a", longest)
        for after in (b"", b"a")
        for n in (2, 99)
        for before in (None, b"b")
    ]
    assert backend.scan_keys(scans) == [[key for key, _ in backend.scan_records(*scan)] for scan in scans]


def test_an_update_is_made_from_the_records_that_are_there_whatever_seemed_likely(backend):
    def update(found):
        numbers = [int(value) for _, value in found]
        n = b"%d" % (sum(numbers) + 1)
        return dict.fromkeys([key for key, _ in found]) | {b"a'\0\xff" + n: n, b"z" + n: b""}

    backend.put_records({b"`": b"100", b"b": b"100"})
    found, wrong = [], [(b"a?", b"50")]
    for n, (is_known, more) in enumerate([(0, wrong), (1, []), (0, []), (0, wrong), (1, wrong)], 1):
        found = list(backend.update_records(b"a", update, found * is_known + more))
        assert found == [(b"a'\0\xff%d" % n, b"%d" % n)]
    assert list(backend.update_records(b"a", lambda found: dict.fromkeys(dict(found)), [])) == []
    assert list(backend.update_records(b"a", lambda found: {}, [])) == []
    assert list(dict(backend.scan_records(b"", b"", 99))) == [b"`", b"b", b"z1", b"z2", b"z3", b"z4", b"z5"]


def test_of_two_updates_at_once_one_is_given_the_records_of_both(backend):
    together = threading.Barrier(2)

    def add(prefix, name):
        together.wait(timeout=30)
        return len(backend.update_records(prefix, lambda found: {prefix + name: b"-"}, []))

    with ThreadPoolExecutor(2) as pool:
        for n in range(10):
            assert max(pool.map(add, [b"%d" % n] * 2, [b"a", b"b"])) == 2


def test_records_are_written_with_their_commit_or_not_at_all(backend):
    def records():
        return dict(backend.scan_records(b"", b"", 99))

    odd = bytes(range(256))
    store(backend, step("t", claims=["c"], records={b"a": b"1", b"b": b"", odd: odd, b"never": None}))
    assert records() == {b"a": b"1", b"b": b"", odd: odd}
    changes = {b"a": None, b"b": b"2", b"c": b"3"}
    assert backend.append([step("t", records=changes)]) == [MOVED]
    assert backend.append([step("u", claims=["c"], records=changes)]) == [CLAIMED]
    assert records() == {b"a": b"1", b"b": b"", odd: odd}
    store(backend, step("t", 2, reindex=False, records=changes))
    assert records() == {b"b": b"2", b"c": b"3", odd: odd}
    batch = [
        step("z", records={b"b": b"first", b"d": b"4"}),
        step("y", records={b"b": b"second", b"d": None}),
        step("t", records={b"b": b"refused"}),
    ]
    assert backend.append(batch) == [None, None, MOVED]
    store(backend, replace(step("t", 2, expected=2, records={odd: None}), body=None))
    assert records() == {b"b": b"second", b"c": b"3"}


def test_a_single_record_or_label_is_written_with_its_commit_or_not_at_all(backend):
    store(backend, step("t", wake_at=5, records={b"a": b"1"}))
    for extra in ({"records": {b"a": b"2"}}, {"records": {b"a": None}}, {"labels": ["l"]}):
        assert backend.append([step("t", **extra)]) == backend.append([step("t", 3, **extra)]) == [MOVED]
    assert dict(backend.get_records([b"a"])) == {b"a": b"1"} and not backend.labelled("l")
    store(backend, step("t", 2, records={b"a": b""}), step("t", 3, labels=["l"]), step("t", 4, labels=["l"]))
    assert dict(backend.get_records([b"a"])) == {b"a": b""} and list(backend.labelled("l")) == ["t"]
    store(backend, step("t", 5, reindex=False, records={b"a": None}))
    assert not backend.get_records([b"a"]) and len(follow(backend)) == 5


def test_sizes_name_the_four_parts(backend):
    store(backend, step("t", body=os.urandom(50_000), snapshot=b"s"))
    sizes = backend.sizes()
    assert set(sizes) == {"commits", "snapshots", "indexes", "records"}
    assert all(type(size) is int and size >= 0 for size in sizes.values()) and sizes["commits"] > 0


def test_a_foreign_transaction_is_refused(backend):
    with pytest.raises(LogError, match="tx="):
        backend.append_within(object(), step("t"))
    assert backend.head("t") is None


def test_of_racing_writers_one_wins(backend):
    for position in (1, 2, 3):
        refusals = together(6, lambda n, at=position: backend.append([step("t", at, b"%d" % n)])[0])
        assert Counter(refusals) == {None: 1, MOVED: 5}
        assert backend.tail("t").commits[-1].body == b"%d" % refusals.index(None)
    refusals = together(6, lambda n: backend.append([step(f"u{n}", claims=["c"])])[0])
    assert Counter(refusals) == {None: 1, CLAIMED: 5}
    assert backend.claimant("c") == f"u{refusals.index(None)}" and dict(backend.counts()) == {"running": 2}


def test_racing_batches_in_opposite_orders_all_end(backend):
    for position in (1, 2):
        batch = [step(f"t{n}", position) for n in range(20)]
        results = together(4, lambda n, batch=batch: backend.append(batch[:: 1 if n % 2 else -1]))
        assert Counter(refusal for result in results for refusal in result) == {None: 20, MOVED: 60}


def test_readers_see_whole_appends_and_the_feed_misses_none(backend):
    def write(thread_id):
        store(
            backend, *(step(thread_id, n, snapshot=b"%d" % n if n % 3 == 0 else None) for n in range(1, 31))
        )

    seen = []
    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, thread_id) for thread_id in "abcd"]
        while not all(writer.done() for writer in writers):
            seen += backend.feed(seen[-1][0] if seen else 0, 50)
            snapshot, commits = tail(backend, "a")
            assert [c.position - int(snapshot or 0) for c in commits] in ([], [1], [1, 2])
        for writer in writers:
            writer.result()
    seen += follow(backend, seen[-1][0] if seen else 0)
    for thread_id in "abcd":
        assert [c.position for _, c in seen if c.thread_id == thread_id] == list(range(1, 31))


def test_reading_never_creates_a_log(log_url):
    for _ in range(2):
        with pytest.raises(LogError, match="no log"):
            open_backend(log_url, create=False)


def test_what_was_acknowledged_survives_a_kill(durable_url, opened):
    def write_and_die():
        backend = open_backend(durable_url)
        store(backend, step("t", 1, labels=["l"], claims=["c"], snapshot=b"s"))
        store(backend, step("t", 2, records={b"j": b"w"}))
        backend.put_records({b"k": b"v"})
        backend.beat("me", 100)
        os.kill(os.getpid(), signal.SIGKILL)

    assert exit_codes([fork(write_and_die)]) == [-signal.SIGKILL]
    backend = opened(durable_url, create=False)
    assert tail(backend, "t") == (b"s", [commit("t", 2)]) and backend.lease("me")
    assert (list(backend.labelled("l")), backend.claimant("c")) == (["t"], "t")
    assert dict(backend.get_records([b"j", b"k"])) == {b"j": b"w", b"k": b"v"}
    store(backend, step("t", 3))


def test_ten_processes_set_up_one_log_and_race_on_one_thread(durable_url, opened):
    barrier = FORK.Barrier(10)

    def work(number):
        barrier.wait()
        backend, won = open_backend(durable_url), 0
        while won < 3:
            head = backend.head("t")
            won += backend.append([step("t", head.position + 1 if head else 1, b"%d" % number)]) == [None]
        backend.close()

    assert exit_codes([fork(work, number) for number in range(10)]) == [0] * 10
    commits = opened(durable_url).tail("t").commits
    assert [c.position for c in commits] == list(range(1, 31))
    assert Counter(c.body for c in commits) == {b"%d" % number: 3 for number in range(10)}


def test_an_open_log_works_on_both_sides_of_a_fork(durable_url, opened):
    backend = opened(durable_url)
    store(backend, step("before"))
    backend.beat("parent", 100)

    def work(thread_id):
        for position in range(1, 11):
            store(backend, step(thread_id, position))
            backend.beat(thread_id, 100)
            assert backend.head(thread_id).position == position

    children = [fork(work, "a"), fork(work, "b"), fork(backend.close)]
    work("parent")
    assert exit_codes(children) == [0, 0, 0]
    store(backend, step("after"))
    assert len(follow(backend)) == 32
