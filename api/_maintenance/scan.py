"""Scanning every thread of a log, with a scratch database to keep memory bounded."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import takewhile

from foldline._maintenance import feed
from foldline._maintenance.reports import Progress, counted
from foldline.kernel.errors import LogError
from foldline.kernel.log import REGISTER, Commit, EventStore, Head, public
from foldline.kernel.model import STATUSES

Scratch = sqlite3.Connection


@contextmanager
def scratch_database(*tables: str) -> Iterator[Scratch]:
    """A database that spills to a temporary file. It is for ids and hashes, never for users' values."""
    with closing(sqlite3.connect("")) as scratch:
        try:
            for table in tables:
                scratch.execute(f"CREATE TABLE {table}")
            yield scratch
        except sqlite3.OperationalError as error:
            raise LogError(f"cannot write to the temporary folder ({error}); set TMPDIR") from None


def heads(event_store: EventStore) -> Iterator[Head]:
    """A thread that changes its status meanwhile may come twice, or not at all."""
    for status in sorted(
        {*STATUSES, *map(public, event_store.with_retry(event_store.backend.counts))} - {REGISTER}
    ):
        yield from event_store.heads(status)


def commits_so_far(event_store: EventStore, after: int = 0) -> Iterator[Commit]:
    """The commits up to the feed's present end, so that a scan finishes under constant writes."""
    end = event_store.with_retry(event_store.backend.feed_end)
    return (commit for _, commit in takewhile(lambda row: row[0] <= end, feed.commits(event_store, after)))


def thread_ids(
    event_store: EventStore, scratch: Scratch, progress: Progress | None, stage: str
) -> Iterator[str]:
    """Each thread once: also one that has lost its head, or all its commits."""
    scratch.execute("CREATE TABLE scan (thread TEXT UNIQUE)")
    start = event_store.with_retry(event_store.backend.feed_end)
    # The last pass finds the tombstone of a thread whose commits were erased before they were reached.
    for source in (heads, commits_so_far, partial(commits_so_far, after=start)):
        rows: Iterator[Head | Commit] = counted(source(event_store), progress, "Finding threads")
        scratch.executemany("INSERT OR IGNORE INTO scan VALUES (?)", ((row.thread_id,) for row in rows))
    (total,) = scratch.execute("SELECT COUNT(*) FROM scan").fetchone()
    for (thread_id,) in counted(
        scratch.execute("SELECT thread FROM scan ORDER BY rowid"), progress, stage, total
    ):
        yield thread_id
