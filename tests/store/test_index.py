"""A filtered search gives what a test of every item would, and reads little."""

import enum
import math
import random
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from fractions import Fraction

import pytest

from foldline import connect, generate_key
from foldline.store import _candidates, _records, _versions
from foldline.store import log as store_log
from foldline.store._filters import compile_filter
from foldline.store.base import PutOp


class Colour(enum.StrEnum):
    RED = "x"


LONG = "a text that is longer than a term "
NUMBERS = [0, -0.0, 1, 1.0, True, False, -1, 2, 2.5, -2.5, 2**53, 2**53 + 1, 10**400, math.inf, math.nan]
TEXTS = [
    "",
    "x",
    "x\0",
    "y",
    "é",
    "\ud800",
    "1",
    "1.0",
    " 2",
    "10",
    "-3",
    "0",
    "9a",
    ":",
    "/",
    "nan",
    "Infinity ",
    "x\0a",
    "x\1",
    LONG + "1",
    LONG + "2",
]
OTHERS = [None, Decimal(1), Fraction(5, 2), Colour.RED, b"1", date(2024, 1, 1), [1], (1,), [], 1 + 0j]
NAMESPACES = [("a",), ("a", "b"), ("a", "c"), ("ab",)]
KEYS = [*map(str, range(30)), "k" * 970]


def scalar(rng):
    value = rng.choice(rng.choice([NUMBERS, NUMBERS[:8], TEXTS, TEXTS, OTHERS]))
    return float("nan") if value is math.nan else value  # `in` would find the same object


def fields(rng, depth=0):
    value = {name: scalar(rng) for name in "pq" if rng.random() < 0.85}
    if depth < 2 and rng.random() < 0.7:
        value["in"] = rng.choice([dict, dict, dict, OrderedDict])(fields(rng, depth + 1))
    return value | rng.choice([{}] * 20 + [{1: 1}, {"in": 1}, {f"wide{n}": None for n in range(70)}])


def condition(rng):
    kind = rng.randrange(6)
    if kind < 2:
        return scalar(rng)
    if kind == 2:
        return {rng.choice(["$in", "$in", "$nin"]): [scalar(rng) for _ in range(rng.randrange(4))]}
    names = ["$gt", "$gte", "$lt", "$lte"] * 2 + ["$eq", "$ne"]
    return {name: scalar(rng) for name in rng.sample(names, rng.choice([1, 1, 2]))}


def a_filter(rng, depth=0):
    names = rng.sample(["p", "q", "in"] if depth < 2 else "pq", rng.choice([1, 1, 2]))
    return {name: a_filter(rng, depth + 1) if name == "in" else condition(rng) for name in names}


def addresses(items):
    return [(item.namespace, item.key) for item in items]


def compare_with_a_scan(log, seed, searches, monkeypatch):
    rng, time, items = random.Random(seed), _records.now(), {}
    for module in (_records, store_log):
        monkeypatch.setattr(module, "now", lambda: time)
    monkeypatch.setattr(_candidates, "_FIRST_PAGE", 2)
    monkeypatch.setattr(_candidates, "_ENTRIES_PER_ITEM", 3)
    monkeypatch.setattr(_candidates, "_LARGEST_PAGE", 32)
    stores, found = [log.store.configured(), log.store.configured()], 0
    for turn in range(4):
        time += 60_000_000
        items = {address: item for address, item in items.items() if item[1] > turn}
        ops = {}
        for _ in range(60):
            address = rng.choice(NAMESPACES), rng.choice(KEYS)
            value = None if rng.random() < 0.15 else fields(rng)
            ops[address] = PutOp(*address, value, ttl=rng.choice([None, None, 0.5, 1.5]))
        rng.choice(stores).batch(ops.values())
        for address, op in ops.items():
            if op.value is None:
                items.pop(address, None)
            else:
                items[address] = op.value, turn + (op.ttl or math.inf)
        for _ in range(searches):
            filter, prefix = a_filter(rng), rng.choice([(), ("a",), *NAMESPACES])
            offset, limit, passes = rng.choice([0, 0, 2]), rng.choice([1, 3, 200]), compile_filter(filter)
            under = sorted((at for at in items if at[0][: len(prefix)] == prefix), key=lambda at: at[0])
            right = [at for at in under if passes(items[at][0])][offset : offset + limit]
            options = {"filter": filter, "offset": offset, "limit": limit, "refresh_ttl": False}
            assert addresses(rng.choice(stores).search(prefix, **options)) == right, (prefix, options)
            found += bool(right)
    assert found > searches
    log.store.batch([PutOp(*address, None) for address in items])
    log.store.sweep_ttl()
    assert not [key for prefix in (b"s", b"xo", b"xs") for key in log.event_store.records(prefix)]


def test_every_log_finds_what_a_scan_finds(log, monkeypatch):
    compare_with_a_scan(log, 0, 25, monkeypatch)


@pytest.mark.parametrize("seed", range(1, 5))
def test_many_filters_find_what_a_scan_finds(seed, monkeypatch):
    with connect("memory:", key=generate_key() if seed == 1 else None) as log:
        compare_with_a_scan(log, seed, 300, monkeypatch)


def test_an_item_is_found_while_a_writer_moves_it_between_terms(log):
    def write():
        for n in range(40):
            log.store.put(("a",), "k", {"n": [1, 2, Decimal(1)][n % 3]})

    log.store.put(("a",), "k", {"n": 1})
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            assert len(log.store.search(("a",), filter={"n": {"$in": [1, 2]}})) == 1
    writing.result()


def test_the_store_works_through_a_pooler(postgres_server):
    with postgres_server.pgbouncer() as url, connect(url) as log:
        fill(log, 50)
        log.store.put(("users", "0"), "0", {"n": 50})
        assert searched(log, {"n": {"$gte": 48}}) == ([48, 49, 50], 3)


def fill(log, size=1000):
    values = ({"n": n, "kind": "note", "at": f"day {n:04}", "meta": {"tag": n % 500}} for n in range(size))
    log.store.batch([PutOp(("users", str(v["n"] % 3)), str(v["n"]), v) for v in values])


def searched(log, filter, **options):
    """The numbers that a search finds, and how many bodies it asks for."""
    backend, asked = log.event_store.backend, []
    get = backend.get_records
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "get_records", lambda keys: asked.extend(keys) or get(keys))
        items = log.store.configured().search(("users",), filter=filter, **options)
    return sorted(item.value["n"] for item in items), len(asked)


@pytest.mark.parametrize(
    ("filter", "numbers"),
    [
        ({"n": 900.0}, [900]),
        ({"kind": "note", "n": 900}, [900]),
        ({"meta": {"tag": 499}}, [499, 999]),
        ({"n": {"$in": [5, 900, 5000]}}, [5, 900]),
        ({"kind": "note", "n": {"$gte": 900, "$lte": 902}}, [900, 901, 902]),
        ({"at": {"$gte": "day 0998"}}, [998, 999]),
    ],
)
def test_only_the_items_that_match_are_read(filter, numbers):
    with connect("memory:") as log:
        fill(log)
        assert searched(log, filter) == (numbers, len(numbers))
        assert searched(log, filter, query="note") == (numbers, 2 * len(numbers))


@pytest.mark.parametrize("bound", [{"n": {"$gte": 38}}, {"day": {"$gt": "2024-38"}}])
def test_a_range_in_one_namespace_reads_no_entries_of_others(bound, monkeypatch):
    with connect("memory:") as log:
        values = [{"n": n, "day": f"2024-{n + 1:02}"} for n in range(40)]
        log.store.batch([PutOp((f"user {u}",), str(v["n"]), v) for u in range(50) for v in values])
        backend, pages = log.event_store.backend, []
        scan = backend.scan_keys
        monkeypatch.setattr(backend, "scan_keys", lambda scans: pages.extend(scan(scans)) or scan(scans))
        assert [item.key for item in log.store.search(("user 7",), filter=bound)] == ["38", "39"]
        assert sum(map(len, pages)) < 20


def test_an_import_indexes_items_unless_the_log_is_encrypted(tmp_path):
    with connect("memory:") as source:
        fill(source, 50)
        source.export(file := tmp_path / "log.jsonl")
    with connect("memory:") as plain, connect("memory:", key=generate_key()) as encrypted:
        for log in (plain, encrypted):
            log.import_(file)
            log.store.put(("users",), "new", {"n": 50, "kind": "note"})
        encrypted.rebuild()
        assert (searched(plain, {"n": 7}), searched(encrypted, {"n": 7})) == (([7], 1), ([7], 51))
        assert not any(b"note" in key + value for key, value in encrypted.event_store.records(b""))
        assert not list(encrypted.event_store.records(_versions.ENTRIES))


def test_an_import_does_not_bring_back_the_value_that_an_item_had(tmp_path):
    with connect("memory:") as log:
        fill(log, 1)
        log.export(file := tmp_path / "log.jsonl")
        log.store.put(("users", "0"), "0", {"n": 1})
        log.import_(file)
        assert (searched(log, None)[0], searched(log, {"n": 0})[0]) == ([1], [])


def test_a_rebuild_restores_the_index_and_drops_the_entries_of_a_damaged_item():
    with connect("memory:") as log:
        fill(log, 20)
        backend, records = log.event_store.backend, log.event_store.records
        backend.put_records({key: body[:-1] for key, body in backend.scan_records(b"si", b"", 1)})
        log.store.put(("users", "0"), "0", {"n": -1})
        assert searched(log, {"kind": "note", "n": 0})[0] == []
        backend.put_records({key: None for key, _ in records(_versions.ENTRIES) if b"day 0007" in key})
        log.rebuild()
        assert searched(log, {"at": "day 0007"}) == ([7], 1)
        assert searched(log, {"n": 0}) == ([], 0)
