"""Scanning every thread of a log, with a scratch database to keep memory bounded."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import takewhile

from foldline._maintenance import feed
from foldline._maintenance.reports import Progress, counted
from foldline.kernel.errors import LogError
from foldline.kernel.log import ASLEEP, Commit, EventStore, Head
from foldline.kernel.model import STATUSES

Notes = sqlite3.Connection


@contextmanager
def notepad(*tables: str) -> Iterator[Notes]:
    """A database that spills to a temporary file. It is for ids and hashes, never for users' values."""
    with closing(sqlite3.connect("")) as notes:
        try:
            for table in tables:
                notes.execute(f"CREATE TABLE {table}")
            yield notes
        except sqlite3.OperationalError as error:
            raise LogError(f"cannot write to the temporary folder ({error}); set TMPDIR") from None


def heads(event_store: EventStore) -> Iterator[Head]:
    """A thread that changes its status meanwhile may come twice, or not at all."""
    for status in sorted({*STATUSES, ASLEEP, *event_store.with_retry(event_store.backend.counts)}):
        yield from event_store.heads(status, asleep=False)


def commits_so_far(event_store: EventStore, after: int = 0) -> Iterator[Commit]:
    """The commits up to the feed's present end, so that a scan finishes under constant writes."""
    end = event_store.with_retry(event_store.backend.feed_end)
    return (commit for _, commit in takewhile(lambda row: row[0] <= end, feed.commits(event_store, after)))


def thread_ids(event_store: EventStore, notes: Notes, progress: Progress | None, stage: str) -> Iterator[str]:
    """Each thread once: also one that has lost its head, or all its commits."""
    notes.execute("CREATE TABLE census (thread TEXT UNIQUE)")
    start = event_store.with_retry(event_store.backend.feed_end)
    # The last pass finds the tombstone of a thread whose commits were erased before they were reached.
    for source in (heads, commits_so_far, partial(commits_so_far, after=start)):
        rows: Iterator[Head | Commit] = counted(source(event_store), progress, "Finding threads")
        notes.executemany("INSERT OR IGNORE INTO census VALUES (?)", ((row.thread_id,) for row in rows))
    (total,) = notes.execute("SELECT COUNT(*) FROM census").fetchone()
    for (thread_id,) in counted(
        notes.execute("SELECT thread FROM census ORDER BY rowid"), progress, stage, total
    ):
        yield thread_id
