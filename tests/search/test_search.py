import enum
import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from itertools import islice
from typing import TypedDict
from uuid import UUID

import pytest
from command import in_process
from hypothesis import given
from hypothesis import strategies as st

import foldline
from foldline.errors import InvalidArgument, InvalidGraph, SearchIncomplete
from foldline.kernel.log import search
from foldline.kernel.values import freeze, terms
from search.shop import found, on, orders, run


class Tier(enum.Enum):
    GOLD = "gold"


@dataclass
class Customer:
    id: str
    tags: list


def index_of(log):
    return {key: body for key, body in log.event_store.records(search.INDEX) if key[:2] in (b"xe", b"xr")}


def test_a_search_follows_every_commit_and_leaves_nothing_after_erasure(log):
    graph = orders(log)
    run(graph, "a", customer="c1", amount=1200)
    run(graph, "b", customer="c1", amount=50, then="ask")
    run(graph, "c", customer="c2", amount=1000, then="fail")
    run(graph, "d", customer="c1", amount=3000, then="crash")
    graph.start({"customer": "c1", "amount": 7}, on("e"))

    assert found(log, where={"customer": "c1"}) == ["a", "b", "d", "e"]
    assert found(log, where={"customer": "c1"}, newest_first=True) == ["e", "d", "b", "a"]
    assert found(log, where={"customer": "c1", "amount": {"$gte": 1000}}) == ["a", "d"]
    assert found(log, "failed", where={"amount": {"$gte": 1000}}, error="timeout") == ["c"]
    assert found(log, error="ConnectionReset") == ["c"]
    assert found(log, where={"customer": {"$ne": "c1"}}) == ["c"]
    assert found(log, where={"stage": None}) == ["b", "c", "d", "e"]
    counts = {status: count for status, count in log.counts(where={"customer": "c1"}).items() if count}
    assert counts == {"done": 1, "waiting": 1, "failed": 1, "ready": 1}

    log.cancel("d")  # these commits are made without the graph
    graph.update_state(on("b"), {"customer": "c3"})
    assert found(log, "cancelled", where={"customer": "c1"}) == ["d"]
    assert found(log, where={"customer": "c3"}) == ["b"]
    assert found(log, where={"customer": "c1"}) == ["a", "e", "d"]
    assert log.verify().problems == []

    for thread_id in "abcde":
        log.erase(thread_id)
    assert index_of(log) == {}
    assert found(log, where={"customer": "c1"}) == []


NOON = datetime(2027, 3, 1, 12, tzinfo=UTC)
VALUES = {
    "int": 20,
    "float": 19.99,
    "decimal": Decimal("19.990"),
    "negative": -(10**30),
    "true": True,
    "one": 1,
    "digits": "100",
    "padded": "007",
    "word": "Müller",
    "empty": "",
    "date": date(2027, 3, 1),
    "noon": NOON.astimezone(timezone(timedelta(hours=9))),
    "iso": "2027-03-02T00:30:00+02:00",
    "span": timedelta(days=2),
    "uuid": UUID(int=5),
    "enum": Tier.GOLD,
    "list": ["vip", 5, 500],
    "set": {"eu", "vip"},
    "dict": {"a": 1},
    "nan": float("nan"),
    "none": None,
}


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (19.99, "float decimal"),
        (Decimal("20.0"), "int"),
        ("19.99", "float decimal"),
        (1, "one"),
        (True, "true"),
        (100, ""),
        ("7", ""),
        ("007", "padded"),
        ("Müller", "word"),
        ("müller", ""),
        ("Mu\u0308ller", "word"),
        ("", "empty"),
        (None, "none"),
        (NOON, "noon"),
        ("2027-03-01", "date"),
        (str(UUID(int=5)), "uuid"),
        (UUID(int=5), "uuid"),
        ("gold", "enum"),
        (Tier.GOLD, "enum"),
        ("vip", "list set"),
        (["vip", 5, 500], "list"),
        ({"vip", "eu"}, "set"),
        ({"$in": [20, "eu", None]}, "int set none"),
        ({"$in": []}, ""),
        ({"$eq": "vip", "$ne": "eu"}, "list"),
        ({"$gt": 19.99}, "int digits list"),
        ({"$gte": 19.99, "$lte": 20}, "int float decimal"),
        ({"$lt": 0}, "negative"),
        ({"$gt": 5, "$lt": 6}, ""),
        ({"$gte": date(2027, 3, 1), "$lt": date(2027, 3, 2)}, "date noon iso"),
        ({"$gt": "2027-03-01T11:00Z", "$lt": "2027-03-01T13:00Z"}, "noon"),
        ({"$gte": "M", "$lt": "N"}, "word"),
        ({"$gt": timedelta(hours=47)}, "span"),
    ],
)
def test_values_compare_as_people_expect(values_log, wanted, expected):
    assert found(values_log, where={"amount": wanted}) == expected.split()


@pytest.fixture(scope="module")
def values_log():
    with foldline.connect("memory:") as log:
        graph = orders(log)
        for name, value in VALUES.items():
            run(graph, name, amount=value)
        yield log


numbers = st.integers() | st.floats(allow_nan=False) | st.decimals(allow_nan=False)


@given(numbers, numbers)
def test_the_terms_of_numbers_sort_as_the_numbers_do(a, b):
    first, second = (terms.term_of(freeze(each)) for each in (a, b))
    a, b = (Decimal(repr(each)) if isinstance(each, float) else each for each in (a, b))
    assert (first < second, first == second) == (a < b, a == b)
    assert first == second or not second.startswith(first)


def test_scalars_of_numpy_and_pandas_are_found_by_plain_values(memory):
    import numpy
    import pandas

    graph = orders(memory)
    run(graph, "a", amount=numpy.int64(3), customer=pandas.Timestamp(NOON))
    assert found(memory, where={"amount": 3, "customer": NOON}) == ["a"]


def test_a_path_reaches_into_objects_and_lists(memory):
    graph = orders(memory, search=["customer.id", "customer.tags", "amount.sku"])
    run(graph, "a", customer=Customer("c1", ["vip"]), amount=[{"sku": "x"}, {"sku": "y"}])
    run(graph, "b", customer={"id": "c2"})
    assert found(memory, where={"customer": {"id": "c1", "tags": "vip"}, "amount.sku": "y"}) == ["a"]
    assert found(memory, where={"customer.id": "c2"}) == ["b"]


@pytest.mark.parametrize("newest_first", [False, True])
def test_pages_of_long_results_are_whole_and_in_order(memory, newest_first):
    graph = orders(memory)
    for number in range(700):
        graph.start({"customer": f"c{number % 10 // 9}", "amount": number}, on(f"t{number}"))
    for number in range(0, 700, 70):
        memory.cancel(f"t{number}")
    every = found(memory, newest_first=newest_first)
    for status, where, test in [
        (None, {"customer": "c0"}, lambda n: n % 10 < 9),
        (None, {"customer": {"$in": ["c0", "c1"]}, "amount": {"$lt": 600}}, lambda n: n < 600),
        (None, {"amount": {"$gte": 100}}, lambda n: n >= 100),
        (None, {"customer": {"$ne": "c1"}}, lambda n: n % 10 < 9),
        ("cancelled", {"customer": "c0"}, lambda n: n % 70 == 0),
    ]:
        pages, last = [], None
        while page := list(
            islice(memory.threads(status, where=where, newest_first=newest_first, after=last), 290)
        ):
            pages, last = pages + [thread.thread_id for thread in page], page[-1]
        assert pages == [each for each in every if test(int(each[1:]))]
        assert sum(memory.counts(status, where=where).values()) == len(pages)


def test_a_search_for_one_value_lists_threads_as_they_stand_from_its_entries_alone(log, monkeypatch):
    graph = orders(log)
    for name, then in {"a": "ask", "b": "fail", "c": "ask"}.items():
        run(graph, name, customer="c1", then=then)
    graph.start({"customer": "c1"}, on("d"), delay=60)
    log.cancel("c")
    listed, backend, keys = list(log.threads()), log.event_store.backend, []
    read = backend.get_records
    monkeypatch.setattr(backend, "get_records", lambda wanted: keys.extend(wanted) or read(wanted))
    assert list(log.threads(where={"customer": "c1"})) == listed and listed[2].wake_at
    assert found(log, "waiting", where={"customer": {"$in": ["c1", "c2"]}})[0] == "a"
    assert not [key for key in keys if key.startswith(search.ROWS)]


def test_the_longest_thread_id_and_a_long_value_fit(log):
    name, text = "😀" * 255, "x" * 5000
    run(orders(log), name, customer=text, amount=10**900)
    assert found(log, where={"customer": text, "amount": {"$gt": 10**899}}) == [name]


def test_a_key_that_is_declared_later_is_refused_until_rebuild(log):
    run(orders(log, search=[]), "old", customer="c1", then="ask")
    run(orders(log), "new", customer="c1")
    with pytest.raises(SearchIncomplete, match="foldline rebuild"):
        log.threads(where={"customer": "c1"})
    assert log.rebuild().indexed == 1
    assert found(log, where={"customer": "c1"}) == ["old", "new"]
    assert log.verify().problems == []


def test_older_code_that_outlives_a_rebuild_is_noticed(fresh_url, monkeypatch):
    url = fresh_url("sqlite")
    with foldline.connect(url) as old_process, foldline.connect(url) as log:
        old = orders(old_process, search=[])
        run(old, "a", customer="c1", then="ask")
        orders(log)
        log.rebuild()
        old.update_state(on("a"), {"customer": "c2"})  # the thread itself knows its keys by now
        assert found(log, where={"customer": "c2"}) == ["a"]

        run(old, "b", customer="c2")
        with pytest.raises(SearchIncomplete):
            log.threads(where={"customer": "c2"})
        log.rebuild()
        assert found(log, where={"customer": "c2"}) == ["a", "b"]

        later = log.event_store.clock.now() + 3600 * 10**6
        monkeypatch.setattr(type(log.event_store.clock), "now", lambda _: later)
        assert found(log, where={"customer": "c2"}) == ["a", "b"]
        assert list(log.event_store.records(b"xw")) == []  # searches no longer read the feed
        run(old, "c", customer="c2")
        with pytest.raises(SearchIncomplete):
            log.threads(where={"customer": "c2"})


def test_an_interrupted_rebuild_leaves_searches_refused(memory):
    for name in "ab":
        run(orders(memory, search=[]), name, customer="c1")
    orders(memory)

    def stop(stage, done, total):
        if stage == "Rebuilding":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        memory.rebuild(progress=stop)
    with pytest.raises(SearchIncomplete):
        memory.threads(where={"customer": "c1"})
    memory.rebuild()
    assert found(memory, where={"customer": "c1"}) == ["a", "b"]


def test_a_graph_that_has_the_key_and_does_not_index_it_is_not_passed_over(memory):
    class Other(TypedDict, total=False):
        stage: str

    run(orders(memory), "order", customer="c1")
    run(orders(memory, [], "reports", Other), "report")
    assert found(memory, where={"customer": {"$ne": "c2"}}) == ["order"]
    run(orders(memory, [], "refunds"), "refund", customer="c1")
    with pytest.raises(SearchIncomplete, match="graph refunds has the key 'customer'"):
        memory.threads(where={"customer": "c1"})
    assert found(memory, graph="orders", where={"customer": "c1"}) == ["order"]
    memory.rebuild(search=["customer"])
    assert found(memory, where={"customer": "c1"}) == ["order", "refund"]


def test_a_start_in_the_applications_transaction_is_indexed_with_it(tmp_path):
    url = f"sqlite:///{tmp_path}/log.db"
    with foldline.connect(url) as log, closing(sqlite3.connect(tmp_path / "log.db")) as db:
        for name, end in (("undone", db.rollback), ("kept", db.commit)):
            orders(log).start({"customer": "c1"}, on(name), tx=db)
            end()
    with foldline.connect(url) as log:
        assert found(log, where={"customer": "c1"}) == ["kept"]


def test_verify_finds_and_rebuild_repairs_a_damaged_index(log):
    graph = orders(log)
    for name in "abc":
        run(graph, name, customer=name)
    right = index_of(log)
    lost = next(key for key, body in right.items() if body == b"a")
    stray = next(key for key, body in right.items() if body == b"c").replace(b"xe", b"xe!", 1)
    log.event_store.backend.put_records({lost: None, search.row_key("b"): b"junk", stray: b"c"})
    assert {problem.thread_id for problem in log.verify().problems} >= {"a", "b"}
    assert log.rebuild().repaired == 3
    assert index_of(log) == right
    log.event_store.backend.put_records({stray: b"c"})
    assert [problem.thread_id for problem in log.verify().problems] == ["c"]


def test_an_export_has_no_index_and_an_import_fills_it(log, memory, tmp_path):
    graph = orders(memory)
    run(graph, "a", customer="c1", then="ask")
    memory.export(tmp_path / "early")
    graph.update_state(on("a"), {"customer": "c2"})
    others = [key for key, _ in memory.event_store.records(b"") if key[:1] not in (search.INDEX, b"k")]
    assert memory.export(tmp_path / "late").records == len(others)
    log.import_(tmp_path / "early")
    assert found(log, where={"customer": "c1"}) == ["a"]
    log.import_(tmp_path / "late")
    assert index_of(log) == index_of(memory)

    run(orders(memory, search=[]), "b", customer="c2")
    memory.export(tmp_path / "unindexed")
    log.import_(tmp_path / "unindexed")
    with pytest.raises(SearchIncomplete):
        log.threads(where={"customer": "c2"})


def test_an_encrypted_log_finds_equal_values_through_a_rotation(tmp_path):
    url, old, new = f"sqlite:///{tmp_path}/log.db", foldline.generate_key(), foldline.generate_key()
    for name, keys in {"a": [old], "b": [old, new], "c": [new, old]}.items():
        with foldline.connect(url, key=keys) as log:
            run(orders(log), name, customer="c1", amount=12345, then="ask")
    with foldline.connect(url, key=[new, old]) as log:
        log.cancel("a")
        assert found(log, where={"customer": "c1", "amount": Decimal("12345.0")}) == ["b", "c", "a"]
        with pytest.raises(InvalidArgument, match=r"encrypted log .* \$gte"):
            log.threads(where={"amount": {"$gte": 5}})
        assert log.verify().problems == []
        index = index_of(log)
        assert terms.term_of(12345) not in b"".join([*index, *index.values()])
        log.export(tmp_path / "export")
    with foldline.connect("memory:", key=new) as fresh:
        fresh.import_(tmp_path / "export", key=[new, old])
        assert found(fresh, where={"customer": "c1"}) == ["b", "c", "a"]
        assert not [key for key in index_of(fresh) if key in index and key.startswith(search.ENTRIES)]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"custmer": "c1"}, "no graph indexes the key 'custmer' .indexed: amount, customer, stage"),
        ({"amount": {"$like": 1}}, "no operator '.like'"),
        ({"amount": {"$in": 1}}, "takes a list"),
        ({"amount": {"$gt": None}}, "takes a number"),
        ({"amount": {}}, "no value"),
        ({"amount": object()}, "cannot search amount"),
        ({"amount": float("nan")}, "cannot search amount"),
        ({"$or": []}, "names state keys"),
        ("customer", "is a dict"),
    ],
)
def test_a_wrong_filter_is_refused_at_the_call(values_log, where, message):
    with pytest.raises(InvalidArgument, match=message):
        values_log.threads(where=where)


@pytest.mark.parametrize("bound", ["1,000", "n/a", date(2027, 3, 1)])
def test_a_bound_that_compares_with_no_value_is_refused(memory, bound):
    run(orders(memory), "a", amount=5000)
    with pytest.raises(InvalidArgument, match="amount holds numbers"):
        memory.threads(where={"amount": {"$gte": bound}})


def test_wrong_keys_are_refused_by_compile(memory):
    with pytest.raises(InvalidGraph, match="Did you mean 'customer'"):
        orders(memory, search=["custmer"])
    with pytest.raises(InvalidArgument, match=r"write \['customer'\]"):
        orders(memory, search="customer")


def test_the_command_line_searches_and_counts(fresh_url):
    url = fresh_url("sqlite")
    with foldline.connect(url) as log:
        graph = orders(log)
        run(graph, "a", customer=7, amount=Decimal("10.50"))
        run(graph, "b", customer="7", amount=2000, then="fail")

    def listed(*options):
        return [
            each["thread_id"] for each in json.loads(in_process("list", "--log", url, "--json", *options))
        ]

    assert listed("--where", "customer=7") == ["b", "a"]
    assert listed("--where", "amount>10", "--where", "amount <= 10.5") == ["a"]
    assert listed("--where", '{"customer": 7}') == ["a"]
    assert listed("--error", "slow") == ["b"]
    assert in_process("list", "--log", url, "--count", "--where", "stage=null").split()[2:] == [
        *("failed", "1", "all", "1")
    ]
    for wrong in ("customer=", "customer", "{}", "amount=>5", "{'customer': 7}"):
        in_process("list", "--log", url, "--where", wrong, code=2)
