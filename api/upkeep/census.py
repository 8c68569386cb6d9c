"""Finding every thread of a log, and keeping notes on them in bounded memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import takewhile

from foldline.kernel.errors import LogError
from foldline.kernel.listing import ASLEEP
from foldline.kernel.port import Commit, Head
from foldline.kernel.run.logbook import Logbook
from foldline.kernel.thread import STATUSES
from foldline.upkeep import feed
from foldline.upkeep.reports import Progress, counted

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
            raise LogError(f"cannot keep notes in the temporary folder ({error}); set TMPDIR") from None


def heads(book: Logbook) -> Iterator[Head]:
    """A thread that changes its status meanwhile may come twice, or not at all."""
    for status in sorted({*STATUSES, ASLEEP, *book.patiently(book.backend.counts)}):
        yield from book.heads(status, asleep=False)


def commits_so_far(book: Logbook, after: int = 0) -> Iterator[Commit]:
    """It ends, however quickly others write."""
    end = book.patiently(book.backend.feed_end)
    return (commit for _, commit in takewhile(lambda row: row[0] <= end, feed.commits(book, after)))


def thread_ids(book: Logbook, notes: Notes, progress: Progress | None, stage: str) -> Iterator[str]:
    """Each thread once: also one that has lost its head, or all its commits."""
    notes.execute("CREATE TABLE census (thread TEXT UNIQUE)")
    start = book.patiently(book.backend.feed_end)
    # The last pass finds the tombstone of a thread whose commits were erased before they were reached.
    for source in (heads, commits_so_far, partial(commits_so_far, after=start)):
        rows: Iterator[Head | Commit] = counted(source(book), progress, "Finding threads")
        notes.executemany("INSERT OR IGNORE INTO census VALUES (?)", ((row.thread_id,) for row in rows))
    (total,) = notes.execute("SELECT COUNT(*) FROM census").fetchone()
    for (thread_id,) in counted(
        notes.execute("SELECT thread FROM census ORDER BY rowid"), progress, stage, total
    ):
        yield thread_id
