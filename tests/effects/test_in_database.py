"""`@transaction`: the application's rows exist exactly when the effect's record does."""

import asyncio
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy
from flows import Crash, Declined, State, chain, thread, types_of
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from stock import KINDS, engine_of, insert, rows, sql, with_stock

import foldline
from foldline import (
    START,
    Abort,
    Command,
    EffectConflict,
    InvalidArgument,
    OutsideRun,
    RetryPolicy,
    Send,
    StateGraph,
    effect,
    interrupt,
    transaction,
)

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)
ONE_KIND = pytest.mark.parametrize("kind", ["sqlite"])
SERVERS = pytest.mark.parametrize("kind", ["postgresql", "mysql"])


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def log(kind, fresh_url):
    with foldline.connect(with_stock(fresh_url(kind))) as opened:
        yield opened


def release(db, result, sku):
    db.cursor().execute(f"DELETE FROM reserved WHERE sku = '{sku}'")


@transaction(compensate=release)
def reserve(db, sku):
    insert(db, sku)
    return {"reserved": sku}


def run(log, body, name="t", **options):
    def node(state):
        return {"value": body()}

    return chain(log, node, **options).invoke({}, thread(name)).get("value")


def test_rows_and_record_are_one_commit_and_a_rerun_finds_the_record(log):
    def order(state):
        return {"seen": [reserve("a"), reserve(sku="a"), interrupt("ok?")]}

    graph = chain(log, order)
    graph.invoke({}, thread())
    assert graph.invoke(Command(resume=1), thread())["seen"] == [{"reserved": "a"}] * 2 + [1]
    assert rows(log.url) == ["a", "a"] and log.verify().ok
    intent, outcome, *_ = (event for event in log.audit("t") if event.key)
    assert (intent.type, outcome.type, intent.position) == (
        "EffectIntended",
        "EffectCompleted",
        outcome.position,
    )
    assert intent.data["transaction"] and intent.data["args"] == [["a"], {}]

    log.cancel("t")
    graph.invoke(None, thread())
    assert rows(log.url) == [] and log.thread("t").status == "cancelled"


def test_a_failure_rolls_back_and_is_replayed_if_it_was_caught(log):
    calls = []

    @transaction
    def sold_out(db):
        calls.append(insert(db, "a"))
        raise Declined("none left")

    @transaction
    def misspelt(db):
        calls.append(insert(db, "a"))
        db.cursor().execute("DELETE FROM no_such_table")

    def order(state):
        with pytest.raises(Declined, match="none left"):
            sold_out()
        with pytest.raises(Exception, match="no_such_table"):
            misspelt()
        return {"seen": [reserve("b"), interrupt("ok?")]}

    graph = chain(log, order)
    graph.invoke({}, thread())
    graph.invoke(Command(resume=1), thread())
    assert (rows(log.url), len(calls)) == (["b"], 2)
    assert [each.status for each in log.thread("t").effects] == ["failed", "failed", "completed"]


@ONE_KIND
@pytest.mark.parametrize("by", ["transaction", "node"])
def test_a_failure_is_retried(log, by):
    failures = [Declined(), Declined()]

    @transaction(retry=AT_ONCE if by == "transaction" else None)
    def flaky(db):
        insert(db, "a")
        if failures:
            raise failures.pop()

    run(log, flaky, retry_policy=AT_ONCE if by == "node" else None)
    assert rows(log.url) == ["a"] and log.thread("t").effects[0].attempts == 3


def test_an_unstorable_result_and_ctrl_c_leave_no_rows_and_no_doubt(log):
    @transaction
    def odd(db, how):
        insert(db, "a")
        if how == "stop":
            raise Crash
        return db

    with pytest.raises(foldline.UnstorableValue):
        run(log, lambda: odd("return"))
    with pytest.raises(Crash):
        run(log, lambda: odd("stop"), "u")
    assert (rows(log.url), log.thread("t").status, log.thread("u").status) == ([], "failed", "ready")


ENDINGS = {
    "commit": lambda db: db.commit(),
    "rollback": lambda db: db.rollback(),
    "COMMIT": lambda db: db.cursor().execute("COMMIT"),
}


def test_the_function_cannot_end_its_transaction(log):
    @transaction
    def ending(db, how):
        insert(db, "a")
        ENDINGS[how](db)

    for how in ENDINGS:
        with pytest.raises(Exception, match=r"not authorized|leave commit and rollback|XAER_RMFAIL"):
            run(log, lambda: ending(how), how)  # noqa: B023
        assert (rows(log.url), log.thread(how).status) == ([], "failed")
    assert run(log, lambda: reserve("b")) and rows(log.url) == ["b"]


@pytest.mark.parametrize("kind", ["postgresql"])
@pytest.mark.parametrize("ending", ["ROLLBACK", "COMMIT"])
def test_statements_after_the_end_of_the_transaction_are_not_stored(log, ending):
    @transaction
    def careless(db):
        with suppress(Exception):
            db.execute(ending)
        insert(db, "a")

    with pytest.raises(InvalidArgument, match="leave commit and rollback"):
        run(log, careless, "u")
    assert rows(log.url) == []
    assert run(log, lambda: reserve("b")) and rows(log.url) == ["b"]


@pytest.mark.parametrize("kind", ["postgresql"])
def test_a_deferred_constraint_and_a_swallowed_error_are_failures_of_the_function(log):
    sql(log.url, "ALTER TABLE reserved ADD UNIQUE (sku) DEFERRABLE INITIALLY DEFERRED")

    @transaction
    def twice(db):
        insert(db, "a"), insert(db, "a")

    @transaction
    def careless(db):
        insert(db, "a")
        with suppress(Exception):
            db.execute("DELETE FROM no_such_table")

    for name, function in {"duplicate key": twice, "is aborted": careless}.items():
        with pytest.raises(Exception, match=name):
            run(log, function, name)
        assert (rows(log.url), log.thread(name).effects[0].status) == ([], "failed")


@SERVERS
def test_the_loser_of_a_deadlock_runs_again(log):
    sql(
        log.url,
        "CREATE TABLE counters (id int PRIMARY KEY, n int)",
        "INSERT INTO counters VALUES (1, 0), (2, 0)",
    )
    both, calls = threading.Barrier(2), []

    @transaction
    def transfer(db, first, second):
        calls.append(first)
        db.cursor().execute(f"UPDATE counters SET n = n + 1 WHERE id = {first}")
        if calls.count(first) == 1:
            both.wait(30)
        db.cursor().execute(f"UPDATE counters SET n = n + 1 WHERE id = {second}")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda ids: run(log, lambda: transfer(*ids), str(ids)), [(1, 2), (2, 1)]))
    assert len(calls) == 3 and sql(log.url, "SELECT n FROM counters") == [2, 2]


@pytest.mark.parametrize("mode", ["threads", "asyncio"])
def test_parallel_tasks_beside_other_effects(log, mode):
    note = effect(lambda sku: None, name="note")

    @transaction
    def unless_third(db, sku):
        insert(db, sku)
        if sku % 3 == 0:
            raise Declined

    def one(sku):
        with suppress(Declined):
            unless_third(sku)
        note(sku)

    async def aone(sku):
        with suppress(Declined):
            await unless_third.acall(sku)

    builder = StateGraph(State).add_node("one", one if mode == "threads" else aone)
    builder.add_conditional_edges(START, lambda state: [Send("one", sku) for sku in range(12)])
    graph = builder.compile(log)
    graph.invoke({}, thread()) if mode == "threads" else asyncio.run(graph.ainvoke({}, thread()))
    assert rows(log.url) == sorted(str(sku) for sku in range(12) if sku % 3)
    made = [each for each in log.thread("t").effects if each.name == "unless_third"]
    assert sorted(str(each.args[0]) for each in made if each.status == "completed") == rows(log.url)
    assert log.thread("t").status == "done" and log.verify().ok


@ONE_KIND
def test_acall_leaves_the_event_loop_free(log):
    inside, ticked = threading.Event(), threading.Event()

    @transaction
    def slow(db):
        inside.set()
        return ticked.wait(30)

    async def tick():
        await asyncio.to_thread(inside.wait)
        ticked.set()

    async def node(state):
        return {"value": (await asyncio.gather(slow.acall(), tick()))[0]}

    assert asyncio.run(chain(log, node).ainvoke({}, thread()))["value"] is True


@SERVERS
def test_a_cancel_during_the_function_rolls_it_back(log):
    @transaction
    def overtaken(db):
        insert(db, "a")
        with foldline.connect(log.url) as other, ThreadPoolExecutor(1) as pool:
            pool.submit(other.cancel, "t").result()

    with pytest.raises(foldline.RunCancelled):
        run(log, overtaken)
    assert (rows(log.url), log.thread("t").effects) == ([], [])


@SERVERS
def test_an_application_that_locks_the_row_and_then_signals_meets_no_deadlock(log):
    sql(log.url, "INSERT INTO reserved VALUES ('a')")
    locked, inside, calls = threading.Event(), threading.Event(), []

    def route():
        with engine_of(log.url).begin() as tx:
            tx.exec_driver_sql("UPDATE reserved SET sku = 'b'")
            locked.set()
            assert inside.wait(30)
            time.sleep(0.2)
            log.signal("t", "renamed", tx=tx)

    @transaction
    def rename(db):
        calls.append(pool.submit(log.signal, "t", "noise").result())
        inside.set()
        db.cursor().execute("UPDATE reserved SET sku = CONCAT(sku, 'c')")

    def order():
        foldline.uuid4(), rename()
        return foldline.receive("renamed").name

    with ThreadPoolExecutor(2) as pool:
        routed = pool.submit(route)
        assert locked.wait(30) and run(log, order) == "renamed"
        routed.result()
    assert (len(calls), rows(log.url), types_of(log).count("ValueRecorded")) == (1, ["bc"], 1)
    assert log.verify().ok


@pytest.mark.parametrize("kind", ["postgresql"])
def test_it_gives_way_to_an_application_that_signals_and_then_locks_the_row(log):
    sql(log.url, "INSERT INTO reserved VALUES ('a')")
    signalled, routes = threading.Event(), []

    def route():
        with engine_of(log.url).begin() as tx:
            log.signal("t", "renamed", tx=tx)
            signalled.set()
            tx.exec_driver_sql("UPDATE reserved SET sku = sku || 'b'")

    @transaction
    def rename(db):
        db.execute("UPDATE reserved SET sku = sku || 'c'")
        if not routes:
            routes.append(pool.submit(route))
            assert signalled.wait(30)
            time.sleep(0.1)

    with ThreadPoolExecutor(1) as pool:
        run(log, rename)
        routes[0].result()
    assert rows(log.url) == ["abc"]


@ONE_KIND
def test_a_node_that_times_out_stores_nothing(log):
    @transaction
    def slow(db):
        insert(db, "a")
        time.sleep(0.6)

    async def node(state):
        await slow.acall()

    with pytest.raises(foldline.NodeTimeoutError):
        asyncio.run(chain(log, node, timeout=0.1).ainvoke({}, thread()))
    assert (rows(log.url), log.thread("t").status) == ([], "failed")


class Base(DeclarativeBase):
    pass


class Reserved(Base):
    __tablename__ = "reserved"
    sku: Mapped[str] = mapped_column(primary_key=True)


def test_a_sqlalchemy_session(log):
    def remove(session, count, sku):
        session.delete(session.get(Reserved, sku))

    @transaction(session=True, compensate=remove)
    def add(session, sku):
        session.add(Reserved(sku="never"))
        session.flush()
        session.rollback()
        session.add(Reserved(sku=sku))
        if sku == "bad":
            session.commit()
            raise Declined
        return len(session.scalars(sqlalchemy.select(Reserved)).all())

    def order():
        with suppress(Declined):
            add("bad")
        assert [add("a"), add("b"), reserve("c")] == [1, 2, {"reserved": "c"}]
        assert rows(log.url) == ["a", "b", "c"]
        raise Abort("no")

    with pytest.raises(Abort):
        run(log, order)
    assert rows(log.url) == []


def test_it_can_start_another_thread_in_the_same_commit(log):
    shipping = chain(log, lambda state: None, name="shipping")

    @transaction
    def ship(db, name):
        shipping.start({}, thread(name), tx=db)
        if name == "lost":
            raise Declined

    def order():
        with suppress(Declined):
            ship("lost")
        ship("parcel")

    run(log, order)
    assert sorted(each.thread_id for each in log.threads()) == ["parcel", "t"]


@ONE_KIND
def test_an_effect_and_a_transaction_can_undo_each_other(log):
    told = []
    tell = effect(lambda result, sku: told.append(sku), name="tell")
    first = transaction(compensate=tell, name="first")(lambda db, sku: insert(db, sku))
    second = effect(lambda sku: None, name="second", compensate=transaction(release))

    def order():
        first("a"), second("a")
        raise Abort("no")

    with pytest.raises(Abort):
        run(log, order)
    assert (told, rows(log.url)) == (["a"], [])


@ONE_KIND
def test_check_and_replay_touch_no_rows_and_changed_arguments_conflict(log):
    def graph_of(sku):
        def order(state):
            return {"seen": [reserve(sku), interrupt("ok?"), reserve("z")]}

        return chain(log, order, name="orders")

    graph_of("a").invoke({}, thread())
    assert foldline.check(graph_of("a")).ok and not foldline.check(graph_of("b")).ok
    with pytest.raises(EffectConflict):
        graph_of("b").invoke(Command(resume=1), thread())
    graph_of("a").invoke(None, thread())
    assert rows(log.url) == ["a", "z"]
    graph_of("a").invoke({}, thread("u"))
    assert foldline.replay(graph_of("a"), "u").ok and not foldline.replay(graph_of("b"), "u").ok
    assert rows(log.url) == ["a", "a", "z"]


def test_records_are_encrypted_and_exported(tmp_path):
    url, key = with_stock(f"sqlite:///{tmp_path}/log.db"), foldline.generate_key()
    secret = transaction(name="secret")(lambda db, card: insert(db, "a") or card)
    with foldline.connect(url, key=key) as log, foldline.connect("memory:", key=key) as copy:
        run(log, lambda: secret("4242-4242"))
        log.export(tmp_path / "all.jsonl")
        assert not any(b"4242-4242" in path.read_bytes() for path in tmp_path.iterdir())
        copy.import_(tmp_path / "all.jsonl", key=key)
        assert copy.thread("t").effects == log.thread("t").effects


def test_other_logs_refuse_it_whatever_the_node_catches():
    def order():
        with suppress(Exception):
            reserve("a")

    log = foldline.connect("memory:")
    with pytest.raises(InvalidArgument, match="needs a log on MySQL, SQLite or PostgreSQL"):
        run(log, order)
    assert log.thread("t").status == "failed" and "EffectIntended" not in types_of(log)


@ONE_KIND
def test_misuse(log):
    async def coroutine(db): ...

    def method(self, db): ...

    for function, options, message in [
        (coroutine, {}, r"await coroutine\.acall"),
        (method, {}, "connection as its first"),
        (lambda: None, {}, "connection as its first"),
        (lambda db: None, {"timeout": 1}, "no option timeout"),
        (lambda db: None, {"session": "yes"}, "True or False"),
        (lambda db, sku: None, {"compensate": lambda db, result: None}, "must take the result and the arg"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            transaction(function, **options)
    with pytest.raises(OutsideRun):
        reserve("a")
    with pytest.raises(OutsideRun, match="inside an effect"):
        run(log, transaction(name="outer")(lambda db: reserve("a")))
    with pytest.raises(InvalidArgument, match="leave commit"):
        run(log, transaction(name="closing")(lambda db: db.close()), "u")
    assert run(log, lambda: reserve("b"), "v") and rows(log.url) == ["b"]


def test_a_sandbox_injects_each_fault_at_each_point():
    def scenario(sandbox):
        db = sqlite3.connect(":memory:", check_same_thread=False)
        db.execute("CREATE TABLE reserved (sku text)")
        sandbox.db = db

        def order(state):
            reserve("a"), reserve("b")

        sandbox.invoke(chain(sandbox.log, order), {}, thread())
        return db.execute("SELECT * FROM reserved").fetchall()

    trials = foldline.crash_everywhere(scenario)
    results = [trial.result for trial in trials]
    for at in range(len(trials) - 1):
        for kind in ("outage", "ctrl_c", "stall"):
            results.append(scenario(foldline.testing.Sandbox([foldline.testing.Fault(at, kind)])))
    assert len(trials) > 8 and all(result == [("a",), ("b",)] for result in results)
