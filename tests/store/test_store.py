"""The store on every log."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from foldline import connect, generate_key
from foldline.adapters.logs.memory import MemoryBackend
from foldline.kernel.errors import (
    InvalidArgument,
    LimitExceeded,
    LogDamaged,
    LogError,
    LogUnavailable,
    UnstorableValue,
)
from foldline.kernel.log import Backend, EventStore
from foldline.store import _records as records
from foldline.store import log
from foldline.store._versions import MAX_NAME
from foldline.store.base import BaseStore, GetOp, InvalidNamespaceError, PutOp
from foldline.store.log import LogStore
from foldline.store.memory import InMemoryStore
from foldline.testing import VirtualClock

NS = ("users", "1")


@pytest.fixture
def backend(log_url):
    with connect(log_url) as opened:
        yield opened.event_store.backend


@pytest.fixture
def wait(monkeypatch):
    """`wait(minutes)` moves the store's clock."""
    real, ahead = records.now, []
    for module in (records, log):
        monkeypatch.setattr(module, "now", lambda: real() + round(sum(ahead) * 60e6))
    return ahead.append


def store_on(backend, **settings):
    """The store as one more process has it."""
    return LogStore(EventStore(backend), **settings)


def keys(items):
    return [item.key for item in items]


def everything(backend):
    return [record for prefix in (b"s", b"xo", b"xs") for record in backend.scan_records(prefix, b"", 10_000)]


def test_items_are_put_replaced_paged_and_deleted(backend):
    store = store_on(backend)
    value = {
        "price": Decimal("1.50"),
        "file": bytes(range(256)) * 1000,
        "tags": {("a", 1)},
        "text": "\0\ud800",
    }
    store.put(NS, "z", {"n": 0})
    first = store.get(NS, "z")
    store.batch([PutOp(NS, str(n), {"n": n}) for n in range(40, 0, -1)])
    store.put(NS, "z", value)
    item = store_on(backend).get(NS, "z")
    assert (item.namespace, item.key, item.value) == (NS, "z", value)
    assert item.created_at == first.created_at < item.updated_at <= datetime.now(UTC)
    assert keys(store.search(("users",), limit=3)) == ["z", "40", "39"]
    assert keys(store.search(NS, filter={"n": {"$lte": 5}}, offset=1, limit=2)) == ["4", "3"]
    store.batch([PutOp(NS, item.key, None) for item in store.search(NS, limit=100)])
    assert (store.get(NS, "z"), store.list_namespaces(), list(everything(backend))) == (None, [], [])


def test_namespaces_and_keys_that_look_alike_stay_apart(backend):
    store = store_on(backend)
    labels = [
        "1",
        "12",
        "1 ",
        "1.2",
        "1%",
        "1_",
        "%",
        "_",
        "*",
        "1\0",
        "1\1",
        "1\2",
        "a",
        "A",
        "á",
        "用户",
        "\ud800",
    ]
    store.batch([PutOp(("user", label), label, {"text": "hello"}) for label in labels])
    store.batch([PutOp(("keys",), label, {"is": label}) for label in ["", *labels]])
    store.put(("user.1",), "dotted", {})
    for label in labels:
        assert (
            keys(store.search(("user", label)))
            == keys(store.search(("user", label), query="hello"))
            == [label]
        )
        assert store.get(("keys",), label).value == {"is": label}
    assert store.list_namespaces(prefix=("user",)) == sorted(("user", label) for label in labels)
    assert store.list_namespaces(max_depth=1) == [("keys",), ("user",), ("user.1",)]
    longest = "k" * (MAX_NAME - 4)
    store.put(("n",), longest, {}, ttl=1)
    assert keys(store.search(("n",))) == [longest]


def test_items_expire_unless_read_and_are_swept(backend, wait):
    store = store_on(backend, ttl={"default_ttl": 10, "sweep_interval_minutes": None})
    for key in ("got", "found", "peeked"):
        store.put((key,), key, {})
    store.put(("kept",), "kept", {}, ttl=None)
    wait(9)
    assert store.get(("got",), "got")
    assert store.search(("found",))
    assert store.get(("peeked",), "peeked", refresh_ttl=False)
    wait(9)
    assert store.get(("peeked",), "peeked") is None
    assert store.list_namespaces() == [("found",), ("got",), ("kept",)]
    assert (store.sweep_ttl(), store.sweep_ttl()) == (1, 0)
    wait(2)
    assert keys(store.search(())) == ["kept"]
    assert (store.sweep_ttl(), len(everything(backend))) == (2, 2)


def test_readers_always_see_an_item_that_writers_race_to_replace(backend):
    store_on(backend).put(NS, "k", {"n": -1})

    def work(worker):
        store = store_on(backend)
        for n in range(12):
            if worker % 2:
                store.put(NS, "k", {"n": n})
            else:
                assert store.get(NS, "k") is not None
                assert keys(store.search(NS)) == ["k"]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert store_on(backend).get(NS, "k").value == {"n": 11}
    assert len(everything(backend)) == 4  # its body, its place in the list, and two entries for `n`


def test_a_put_replaces_what_another_process_wrote_since_this_one_saw_the_item(backend):
    ours, theirs = store_on(backend), store_on(backend)
    ours.put(NS, "k", {"n": 1})
    theirs.delete(NS, "k")
    theirs.put(NS, "k", {"n": 2})
    created = theirs.get(NS, "k").created_at
    ours.put(NS, "k", {"n": 3})
    assert [(item.value, item.created_at) for item in theirs.search(NS)] == [({"n": 3}, created)]
    assert len(everything(backend)) == 4
    theirs.delete(NS, "k")
    ours.put(NS, "k", {"n": 4})
    assert theirs.get(NS, "k").created_at > created
    store_on(backend).delete(NS, "k")
    assert not everything(backend)


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_put_calls_a_sql_server_once_if_the_item_is_new_or_was_seen(kind, fresh_url, monkeypatch):
    with connect(fresh_url(kind)) as opened:
        store, backend = opened.store, opened.event_store.backend
        store_on(backend).batch([PutOp(NS, key, {"n": 0}) for key in ("got", "unseen")])
        store.put(NS, "put", {"n": 0})
        store.get(NS, "got")
        calls, attempt = [], backend._attempt
        with monkeypatch.context() as patch:
            patch.setattr(backend, "_attempt", lambda *args: calls.append(key) or attempt(*args))
            for key in ("new", "put", "got", "unseen"):
                store.put(NS, key, {"n": 1})
    assert calls == ["new", "put", "got", "unseen", "unseen"]


class Watched(MemoryBackend):
    """Counts the records it hands out, and lets a test act just before a write."""

    blocking = True
    update_records = Backend.update_records  # not under one lock, so that another writer can get in

    def __init__(self):
        super().__init__()
        self.handed_out, self.threads, self.before_write = 0, set(), []

    def scan_records(self, *args):
        self.threads.add(threading.current_thread())
        found = super().scan_records(*args)
        self.handed_out += len(found)
        return found

    def scan_keys(self, scans):
        pages = super().scan_keys(scans)
        self.handed_out += sum(map(len, pages))
        return pages

    def put_records(self, changes):
        if self.before_write:
            self.before_write.pop()()
        super().put_records(changes)


@pytest.mark.parametrize(("minutes", "act"), [(2, LogStore.sweep_ttl), (0, lambda store: store.get(NS, "k"))])
def test_a_sweep_or_a_refresh_never_undoes_a_put(minutes, act, wait):
    backend = Watched()
    store = store_on(backend)
    store.put(NS, "k", {"v": "old"}, ttl=1)
    wait(minutes)
    backend.before_write.append(lambda: store_on(backend).put(NS, "k", {"v": "new"}))
    act(store_on(backend))
    wait(60)
    assert [item.value for item in (store.get(NS, "k"), *store.search(NS))] == [{"v": "new"}] * 2


def test_two_writers_that_create_one_item_leave_one():
    backend = Watched()
    backend.before_write.append(lambda: store_on(backend).put(NS, "k", {"by": "second"}))
    store = store_on(backend)
    store.put(NS, "k", {"by": "first"})
    assert store.search(NS) == [store.get(NS, "k")]
    assert len(everything(backend)) == 2


def test_a_write_is_tried_again_when_the_database_was_out_of_reach():
    def fail():
        raise LogUnavailable

    backend = Watched()
    backend.before_write.append(fail)
    store_on(backend).put(NS, "k", {})
    assert keys(store_on(backend).search(NS)) == ["k"]


def test_a_put_whose_reply_was_lost_leaves_one_item():
    def write_and_fail(changes):
        del backend.put_records
        backend.put_records(changes)
        raise LogUnavailable

    backend = Watched()
    backend.put_records = write_and_fail
    store_on(backend).put(NS, "k", {"n": 1})
    assert (store_on(backend).get(NS, "k").value, len(everything(backend))) == ({"n": 1}, 2)


def test_the_store_waits_for_its_database_as_long_as_the_log_does():
    def fail():
        raise LogUnavailable

    backend, clock = Watched(), VirtualClock()
    store, began = LogStore(EventStore(backend, clock=clock)), clock.time
    backend.before_write += [fail] * 100
    with pytest.raises(LogUnavailable):
        store.put(NS, "k", {})
    assert 30 <= (clock.time - began).total_seconds() < 32


def test_use_of_the_store_sweeps_it(wait):
    backend = MemoryBackend()
    store = store_on(backend)
    store.batch([PutOp(NS, str(n), {}, ttl=1) for n in range(600)])
    wait(6)
    for _ in range(3):
        store.get(("elsewhere",), "k")
    assert not everything(backend)


def test_a_page_or_a_listing_reads_little_of_a_large_store():
    backend = Watched()
    store = store_on(backend)
    store.batch([PutOp((label,), str(n), {"n": n}) for label in "ab" for n in range(1500)])
    backend.handed_out = 0
    assert len(store.search(())) == len(store.search(("b",), filter={"n": {"$gt": 3}})) == 10
    assert store.list_namespaces() == [("a",), ("b",)]
    assert backend.handed_out < 100


def test_async_names_stay_off_the_event_loop():
    backend = Watched()
    store = store_on(backend)

    async def use():
        await store.aput(NS, "k", {"text": "tea"})
        seen = (
            (await store.aget(NS, "k")).value,
            keys(await store.asearch(NS)),
            await store.alist_namespaces(),
        )
        await store.adelete(NS, "k")
        return *seen, await store.abatch([GetOp(NS, "k")])

    assert asyncio.run(use()) == ({"text": "tea"}, ["k"], [NS], [None])
    assert threading.current_thread() not in backend.threads


def test_values_are_sealed():
    with connect("memory:", key=generate_key()) as encrypted:
        store, backend = encrypted.store.configured(ttl={"default_ttl": 5}), encrypted.event_store.backend
        store.put(NS, "k", {"text": "secret"})
        assert keys(store.search(NS, query="secret")) == ["k"]
        assert not any(b"secret" in key + value for key, value in everything(backend))
        with pytest.raises(LogError, match="pass its key"):
            store_on(backend).get(NS, "k")


def test_a_damaged_item_is_named_and_can_be_put_again():
    backend = MemoryBackend()
    store = store_on(backend)
    store.put(NS, "k", {"n": 1})
    backend.put_records({key: body[:-1] for key, body in backend.scan_records(b"si", b"", 1)})
    with pytest.raises(LogDamaged, match="item 'k'"):
        store.get(NS, "k")
    store.put(NS, "k", {"n": 2})
    assert store.get(NS, "k").value == {"n": 2}


def test_an_item_is_a_copy():
    store, value = InMemoryStore(), {"tags": ["a"]}
    store.put(NS, "k", value)
    value["tags"].append("b")
    store.get(NS, "k").value["tags"].append("c")
    assert store.get(NS, "k").value == {"tags": ["a"]}


@pytest.mark.parametrize(
    ("op", "error"),
    [
        (PutOp("users", "k", {}), InvalidNamespaceError),
        (PutOp((), "k", {}), InvalidNamespaceError),
        (PutOp(("users", ""), "k", {}), InvalidNamespaceError),
        (GetOp(("users", 1), "k"), InvalidNamespaceError),
        (PutOp(NS, "k" * 1000, {}), LimitExceeded),
        (PutOp(NS, "k", "text"), InvalidArgument),
        (PutOp(NS, "k", {"f": print}), UnstorableValue),
        (PutOp(NS, "k", {}, ttl=-1), InvalidArgument),
        (PutOp(NS, "k", {}, index="text"), InvalidArgument),
        (PutOp(NS, "k", {}, index=["a[x]"]), InvalidArgument),
        ("get", InvalidArgument),
    ],
)
def test_a_batch_with_a_bad_operation_changes_nothing(op, error):
    store = InMemoryStore()
    with pytest.raises(error):
        store.batch([PutOp(NS, "good", {}), op])
    assert store.search(()) == []


@pytest.mark.parametrize(
    "settings", [{"ttl": {"default": 1}}, {"ttl": {"default_ttl": 0}}, {"index": {"dims": 3}}]
)
def test_a_bad_setting_is_refused(settings):
    with pytest.raises(InvalidArgument):
        InMemoryStore(**settings)


def test_a_store_of_ones_own_needs_only_batch():
    class Echo(BaseStore):
        def batch(self, ops):
            return list(ops)

    assert asyncio.run(Echo().aget(NS, 7)) == GetOp(NS, "7")
    with pytest.raises(InvalidArgument, match="cannot expire"):
        Echo().put(NS, "k", {}, ttl=1)
