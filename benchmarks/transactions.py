"""Five transactions in a row, each an UPDATE of the application's table, beside DBOS.

Both keep that table in the database of their own records, at READ COMMITTED on PostgreSQL. DBOS gives a
function a SQLAlchemy session, so Foldline is timed with one too, and with the driver's connection.
"""

from contextlib import ExitStack
from typing import TypedDict

from dbos import DBOS, SQLAlchemyDatasource
from sqlalchemy import text
from stock import engine_of, sql

import foldline
from benchmarks.dbos_peer import configure_dbos
from benchmarks.harness import REMOTE, new_thread, shown

UPDATE = "UPDATE stock SET n = n - 1 WHERE sku = 1"


class Total(TypedDict):
    n: int


def with_table(url):
    sql(url, "CREATE TABLE stock (sku int PRIMARY KEY, n int)", "INSERT INTO stock VALUES (1, 0)")
    return url


def on_foldline(log, session):
    @foldline.transaction(session=session)
    def reserve(db, n):
        return n + db.execute(text(UPDATE) if session else UPDATE).rowcount

    def five(state):
        return {"n": reserve(reserve(reserve(reserve(reserve(state["n"])))))}

    graph = foldline.StateGraph(Total).add_node(five).add_edge(foldline.START, "five").compile(log)

    def run():
        assert graph.invoke({"n": 0}, new_thread()) == {"n": 5}

    return run


def on_dbos(stack, url):
    configure_dbos(stack, url)
    source = SQLAlchemyDatasource.create(engine_of(url).url.render_as_string(hide_password=False))

    @source.transaction(isolation_level="SERIALIZABLE" if url.startswith("sqlite") else "READ COMMITTED")
    def reserve(n):
        return n + source.sql_session().execute(text(UPDATE)).rowcount

    @DBOS.workflow()
    def five(n):
        return reserve(reserve(reserve(reserve(reserve(n)))))

    DBOS.launch()

    def run():
        assert five(0) == 5

    return run


def run(bench):
    bench.table("Five transactions in a row", "Log", "Foldline", "DBOS", "Faster by")
    for kind in ("sqlite", "postgresql", REMOTE):
        if not (bench.wants("Five transactions", kind) and (url := bench.url(kind))):
            continue
        with ExitStack() as stack:
            log = stack.enter_context(foldline.connect(with_table(url)))
            theirs = with_table(bench.url(kind) if kind == "sqlite" else bench.database_url(kind))
            times = bench.time(
                connection=on_foldline(log, False),
                session=on_foldline(log, True),
                theirs=on_dbos(stack, theirs),
            )
        for form in ("connection", "session"):
            faster = bench.speedup(f"Five transactions, {form}", kind, "DBOS", times[form], times["theirs"])
            bench.row(f"With a {form}", kind, shown(times[form]), shown(times["theirs"]), faster)
