"""Checkpoints of SQLite's write-ahead log (WAL) that cannot race a write.

Before SQLite 3.51.3, 3.50.7 and 3.44.6, a checkpoint that begins as another connection resets the WAL
can lose commits (the "WAL-reset bug"). Only a writer resets the WAL, so automatic checkpoints are off,
and these run while a second connection holds the write lock. The modes FULL, RESTART and TRUNCATE
are no cure: when they cannot get that lock, they go on without it.
"""

import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from foldline.adapters.logs import sqlite_schema

LIMIT = 4 * 2**20
"""A WAL is cut back to this size when it is reset, so a larger file means that a checkpoint is due."""

SETTINGS = f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {LIMIT};"

_CHECK_EVERY = 0.02  # seconds
_HEADERS = 32 + 24  # bytes, of the file and of one frame


class Wal:
    """Each method takes a connection that may write and has no transaction open."""

    def __init__(self, database: Path) -> None:
        self._file = f"{os.path.realpath(database)}-wal"
        self._uri = f"{database.as_uri()}?mode=rw"
        self._next_check = 0.0

    def checkpoint_if_due(self, writer: sqlite3.Connection) -> None:
        if (now := time.monotonic()) >= self._next_check:
            if self._size() > LIMIT:
                self._checkpoint(writer)
            self._next_check = now + _CHECK_EVERY

    def empty(self, writer: sqlite3.Connection) -> bool:
        """Leave no old page in the file. False if another connection was in the way."""
        if not self._checkpoint(writer):
            return False
        # The next write resets the WAL and cuts it to this limit. It rewrites only the file's header.
        writer.execute("PRAGMA journal_size_limit = 0").fetchall()
        try:
            with writer:
                writer.execute("BEGIN IMMEDIATE")
                writer.execute(f"PRAGMA user_version = {_setting(writer, 'user_version')}")
        finally:
            writer.execute(f"PRAGMA journal_size_limit = {LIMIT}").fetchall()
        return self._size() <= _HEADERS + _setting(writer, "page_size")

    def _checkpoint(self, writer: sqlite3.Connection) -> bool:
        """Whether all of the WAL is now in the database file."""
        with writer:
            writer.execute("BEGIN IMMEDIATE")
            with closing(sqlite3.connect(self._uri, uri=True)) as other:
                other.executescript(sqlite_schema.SETTINGS)
                ((busy, frames, copied),) = other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        return not busy and frames == copied

    def _size(self) -> int:
        try:
            return os.stat(self._file).st_size
        except FileNotFoundError:
            return 0


def _setting(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchall()[0][0])
