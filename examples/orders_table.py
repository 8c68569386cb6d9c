"""Keeps an `orders` table in the application's own database, from the log's feed.

    python examples/orders_table.py sqlite:///orders.db report.db [--follow]

A row changes in the same transaction as the cursor. So each event counts exactly once, however
often this program is stopped, and even if two copies of it run.
"""

import sqlite3
import sys
from contextlib import closing

from foldline import AuditEvent, Log, connect

SCHEMA = """
    CREATE TABLE IF NOT EXISTS orders (
        request_id TEXT, thread_id TEXT, amount INTEGER, status TEXT, approver TEXT,
        calls INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (thread_id, request_id));
    CREATE TABLE IF NOT EXISTS bookmark (id INTEGER PRIMARY KEY, cursor TEXT);
    INSERT OR IGNORE INTO bookmark VALUES (1, NULL);
"""
STATUS = {
    "Interrupted": "waiting",
    "Resumed": "open",
    "EffectInDoubt": "in doubt",
    "RunCompleted": "done",
    "RunCancelled": "cancelled",
}


def apply(db: sqlite3.Connection, event: AuditEvent) -> None:
    def update(change: str, value: object) -> None:
        where = "thread_id = ? AND request_id = ?"
        db.execute(f"UPDATE orders SET {change} WHERE {where}", (value, event.thread_id, event.request_id))

    if event.type == "RunStarted":
        row = event.request_id, event.thread_id, event.data["writes"].get("amount")
        db.execute(
            "REPLACE INTO orders (request_id, thread_id, amount, status) VALUES (?, ?, ?, 'open')", row
        )
    elif event.type == "Resumed":
        update("approver = ?", event.actor)
    elif event.type == "EffectCompleted":
        update("calls = calls + ?", 1)
    elif event.type == "Erased":  # an erasure has to reach every copy of the data
        db.execute("DELETE FROM orders WHERE thread_id = ?", [event.thread_id])
    if event.type in STATUS:
        update("status = ?", STATUS[event.type])


def catch_up(log: Log, db: sqlite3.Connection, *, follow: bool = False) -> None:
    db.executescript(SCHEMA)
    (cursor,) = db.execute("SELECT cursor FROM bookmark").fetchone()
    for event in log.feed(cursor, follow=follow):
        with db:
            moved = db.execute("UPDATE bookmark SET cursor = ? WHERE cursor IS ?", (event.cursor, cursor))
            if not moved.rowcount:
                return  # another copy is ahead, and carries on
            apply(db, event)
        cursor = event.cursor


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    with connect(sys.argv[1], create=False) as log, closing(sqlite3.connect(sys.argv[2])) as db:
        catch_up(log, db, follow="--follow" in sys.argv[3:])
        for order in db.execute("SELECT * FROM orders ORDER BY request_id"):
            print(*order, sep="\t")
