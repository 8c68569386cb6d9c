"""The SQL that all databases share, and the places where each brings its own."""

import re
from collections.abc import Callable
from functools import cache
from itertools import count, product

from msgspec import Struct

HEAD = ("thread_id", "position", "last_hash", "status", "graph", "since", "owner", "wake_at")

RENAME_HASH = "ALTER TABLE foldline_heads RENAME COLUMN hash TO last_hash"
"""The migration from format 1. Every append names this column, so those of older processes then fail."""

Row = dict[str, str]
"""Column names, and the SQL expression for each."""


def insert(table: str, row: Row) -> str:
    return f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join(row.values())})"


def _on_conflict_ignore(table: str, key: Row, rest: Row) -> str:
    return f"{insert(table, key | rest)} ON CONFLICT ({', '.join(key)}) DO NOTHING"


def _on_conflict_update(table: str, key: Row, rest: Row) -> str:
    changes = ", ".join(f"{column} = excluded.{column}" for column in rest)
    return f"{insert(table, key | rest)} ON CONFLICT ({', '.join(key)}) DO UPDATE SET {changes}"


def _row(*columns: str) -> Row:
    return dict.fromkeys(columns, "?")


class Dialect(Struct, frozen=True, kw_only=True):
    """Statements mark parameters with `?`."""

    parameter: str  # the driver's mark; {} stands for the parameter's number
    now: str  # microseconds since the epoch
    has_log: str  # gives a row if the table foldline_format exists
    sizes: str  # gives (table, bytes) rows
    begin: tuple[str, ...]
    commit: str = "COMMIT"
    limit: str = "LIMIT ?"
    same_hash: str = "last_hash = COALESCE(?, last_hash)"  # true also if the parameter is NULL
    use_index: str = ""  # a hint that names an index, for a planner that needs one
    compares_rows: bool = True  # whether an index serves (a, b) > (?, ?)
    insert_new: Callable[[str, Row, Row], str] = _on_conflict_ignore  # counts 0 rows if the key exists
    upsert: Callable[[str, Row, Row], str] = _on_conflict_update
    erase_commits: tuple[str, ...] = ("DELETE FROM foldline_commits WHERE thread_id = ?",)

    # Transactions may end in another order than they drew their cursors, so the feed stops at a
    # horizon below which all have ended. Writers run `join_feed` before they draw a cursor, and
    # `settle_feed` waits for those that have.
    join_feed: tuple[str, ...] = ()
    settle_feed: tuple[str, ...] = ()
    horizon: str = "SELECT MAX(seq) FROM foldline_commits"

    # Where triggers keep the table foldline_counts, so that counting reads no heads but the running ones.
    kept_counts: str = ""  # gives (status, threads) rows
    add_count: str = ""  # adds a number to a status

    lock_heads: tuple[str, ...] = ()  # keeps writers out until the transaction ends, if `begin` does not

    def native(self, statement: str) -> str:
        numbers = count(1)
        return re.sub(r"\?", lambda _: self.parameter.format(next(numbers)), statement)


class Statements:
    def __init__(self, dialect: Dialect) -> None:
        sql, limit, now = dialect.native, dialect.limit, dialect.now
        insert_new, upsert = dialect.insert_new, dialect.upsert
        thread = _row("thread_id")

        self.format = "SELECT version, log_id FROM foldline_format"
        self.add_format = sql(insert_new("foldline_format", {"id": "1"}, _row("version", "log_id")))
        self.lock_format = "UPDATE foldline_format SET version = version"
        self.set_format = sql("UPDATE foldline_format SET version = ?")

        fence = f"WHERE thread_id = ? AND position = ? AND {dialect.same_hash}"
        self.add_head = sql(insert_new("foldline_heads", thread, _row(*HEAD[1:])))
        self.advance_head = sql(f"UPDATE foldline_heads SET position = ?, last_hash = ? {fence}")
        self.replace_head = sql(f"UPDATE foldline_heads SET {' = ?, '.join(HEAD[1:])} = ? {fence}")
        self.add_commit = sql(insert("foldline_commits", _row("thread_id", "position", "hash", "body")))
        self.add_label = sql(insert_new("foldline_labels", _row("label", "thread_id"), {}))
        self.add_claim = sql(insert_new("foldline_claims", _row("claim"), thread))
        self.holds = sql("SELECT 1 FROM foldline_claims WHERE claim = ? AND thread_id = ?")
        self.release = sql("DELETE FROM foldline_claims WHERE claim = ? AND thread_id = ?")
        self.put_snapshot = sql(upsert("foldline_snapshots", thread, _row("position", "body")))
        self.drop_snapshot = sql("DELETE FROM foldline_snapshots WHERE thread_id = ?")
        drop_labels = sql("DELETE FROM foldline_labels WHERE thread_id = ?")
        self.erase = (*map(sql, dialect.erase_commits), self.drop_snapshot, drop_labels)

        # One statement, and so one moment. The snapshot is the row without a hash.
        self.tail = sql(
            "SELECT position, hash, body FROM foldline_commits WHERE thread_id = ? AND position >"
            " COALESCE((SELECT position FROM foldline_snapshots WHERE thread_id = ?), 0)"
            " UNION ALL SELECT position, NULL, body FROM foldline_snapshots WHERE thread_id = ?"
        )
        self.read = sql(
            "SELECT thread_id, position, hash, body FROM foldline_commits"
            f" WHERE thread_id = ? AND position > ? ORDER BY position {limit}"
        )
        self.feed = sql(
            "SELECT seq, thread_id, position, hash, body FROM foldline_commits"
            f" WHERE seq > ? AND seq <= ? AND body IS NOT NULL ORDER BY seq {limit}"
        )
        self.feed_end = sql("SELECT MAX(seq) FROM foldline_commits WHERE seq <= ?")

        heads = "SELECT * FROM foldline_heads"  # by position, since format 1 names a column otherwise
        by_wake = dialect.use_index.format("by_wake")
        self.head = sql(f"{heads} WHERE thread_id = ?")
        self.heads_of: Callable[[int], str] = lambda ids: sql(
            f"{heads} WHERE thread_id IN ({', '.join('?' * ids)})"
        )
        self.due = sql(f"{heads} {by_wake} WHERE graph = ? AND wake_at <= ? ORDER BY wake_at {limit}")
        self.page = {
            shape: sql(f"{heads} {_page(dialect, *shape)} {limit}")
            for shape in product((False, True), repeat=4)
        }
        self.counts = "SELECT status, COUNT(*) FROM foldline_heads GROUP BY status"
        self.miscounts = (
            "SELECT status, SUM(threads) FROM (SELECT status, COUNT(*) AS threads FROM foldline_heads"
            " WHERE status <> 'running' GROUP BY status UNION ALL SELECT status, -threads"
            " FROM foldline_counts) AS both_counts GROUP BY status HAVING SUM(threads) <> 0"
        )
        self.labelled = sql("SELECT thread_id FROM foldline_labels WHERE label = ?")
        self.claimant = sql("SELECT thread_id FROM foldline_claims WHERE claim = ?")

        self.beat = sql(upsert("foldline_leases", _row("owner"), {"expires_at": f"{now} + ?"}))
        self.end_lease = sql(f"DELETE FROM foldline_leases WHERE owner = ? OR expires_at < {now}")
        # An expired lease of no process, for when any small write will do. It changes each time.
        self.touch = upsert("foldline_leases", {"owner": "'-'"}, {"expires_at": now})
        self.longest_lease = f"SELECT MAX(expires_at) - {now} FROM foldline_leases"
        self.lease = sql(f"SELECT expires_at, {now} FROM foldline_leases WHERE owner = ?")

        records = "SELECT record_key, body FROM foldline_records WHERE"
        self.put_record = sql(upsert("foldline_records", _row("record_key"), _row("body")))
        self.drop_record = sql("DELETE FROM foldline_records WHERE record_key = ?")
        in_range = "record_key >= ? AND record_key < ?"
        self.scan_records = sql(f"{records} {in_range} ORDER BY record_key {limit}")
        self.count_records = sql(f"SELECT COUNT(*) FROM foldline_records WHERE {in_range}")
        self.get_records = cache(lambda keys: sql(f"{records} record_key IN ({', '.join('?' * keys)})"))
        keys = f"SELECT record_key FROM foldline_records WHERE {in_range} ORDER BY record_key {limit}"
        self.scan_keys = cache(
            lambda scans: sql(
                " UNION ALL ".join(f"SELECT {n}, record_key FROM ({keys}) s" for n in range(scans))
            )
        )


def _page(dialect: Dialect, graph: bool, before: bool, after: bool, newest_first: bool) -> str:
    past, order = ("<", "DESC") if newest_first else (">", "ASC")
    follows = (
        f"(since, thread_id) {past} (?, ?)"
        if dialect.compares_rows
        else f"since {past}= ? AND (since {past} ? OR thread_id {past} ?)"
    )
    terms = {"status = ?": True, "graph = ?": graph, "since < ?": before, follows: after}
    index = dialect.use_index.format("by_graph" if graph else "by_status")
    return f"{index} WHERE {' AND '.join(filter(terms.get, terms))} ORDER BY since {order}, thread_id {order}"
