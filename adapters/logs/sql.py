"""The port on any SQL database. A subclass brings a dialect, tables and connections."""

import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, Generic, Literal, Protocol, TypeVar

from msgspec.structs import astuple

from foldline.adapters.logs.migration import Migratable
from foldline.adapters.logs.records import key_range
from foldline.adapters.logs.statements import HEAD, RENAME_HASH, Dialect, Statements
from foldline.adapters.logs.urls import no_log, redact, require_known_format, scrub
from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.log import (
    FORMAT,
    MAX_BODY,
    Append,
    Backend,
    Commit,
    Head,
    Lease,
    Refusal,
    Scan,
    Tail,
)

T = TypeVar("T")
Purpose = Literal["read", "scan", "write", "beat", "application"]
"""What a connection is wanted for. A scan is work that may take long. An application's
connections run its own statements, so the log never uses them for anything else."""

LOCK_WAIT = 30.0
"""Seconds for which a call waits on other transactions."""

ENDED = "a @transaction must leave commit and rollback to the log; raise an exception to roll back"

_PAGE = 500  # appends in a transaction, or keys in a statement: below every limit on parameters


class Contention(LogUnavailable):
    """The transaction lost to another and was rolled back, so it can simply run again."""


class Session(Protocol):
    """One connection, used by one thread at a time."""

    def rows(self, statement: str, parameters: Sequence[Any] = (), /) -> Sequence[Any]: ...

    def count(self, statement: str, parameters: Sequence[Any] = (), /) -> int:
        """Run a statement, and tell how many rows it matched."""

    def send(self, statement: str, parameters: Sequence[Any] = (), /) -> object:
        """Run a statement now, or together with the next one whose result is needed."""

    def rollback(self) -> None: ...


S = TypeVar("S", bound=Session)


class SqlBackend(Migratable, Generic[S]):
    _blob: Callable[[bytes], object] = bytes
    """Gives bytes as the driver binds them most quickly."""

    def __init__(self, url: str, dialect: Dialect) -> None:
        self._url = url
        self._dialect = dialect
        self._sql = Statements(dialect)
        self._log_id = ""

    # What a database brings

    @abstractmethod
    def _attempt(self, purpose: Purpose, work: Callable[[S], T]) -> T:
        """Lend a connection to `work`, and turn the driver's errors into ours."""

    @abstractmethod
    def _create_tables(self, session: Session) -> None:
        """Create what is missing, while other processes may do the same."""

    # Transactions

    def _run(self, purpose: Purpose, work: Callable[[S], T]) -> T:
        deadline = None
        while True:
            try:
                return self._attempt(purpose, work)
            except Contention:
                deadline = deadline or time.monotonic() + LOCK_WAIT
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.001)

    def _rows(self, statement: str, *parameters: Any) -> Sequence[Any]:
        return self._run("read", lambda session: session.rows(statement, parameters))

    def _transact(self, work: Callable[[Session], T], purpose: Purpose = "write") -> T:
        def transaction(session: Session) -> T:
            try:
                for statement in self._dialect.begin:
                    session.send(statement)
                result = work(session)
                session.count(self._dialect.commit)
            except BaseException:
                session.rollback()
                raise
            return result

        return self._run(purpose, transaction)

    def _error(self, kind: type[LogError], cause: object) -> LogError:
        return kind(f"the log at {redact(self._url)}: {scrub(cause, self._url)}")

    # Setting up

    def open(self, *, create: bool) -> Backend:
        try:
            found = self._run("read", self._format)
            if not found:
                if not create:
                    raise no_log(self._url)
                found = self._transact(self._set_up)
            self.format, self._log_id = found[0]
            require_known_format(self.format, self._url)
        except BaseException:
            self.close()
            raise
        return self

    def _format(self, session: Session) -> Sequence[Any]:
        return session.rows(self._dialect.has_log) and session.rows(self._sql.format)

    def _set_up(self, session: Session) -> Sequence[Any]:
        self._create_tables(session)
        # The row comes last: where DDL commits by itself, it shows that nothing is missing.
        session.send(self._sql.add_format, (FORMAT, os.urandom(16).hex()))
        return session.rows(self._sql.format)

    def migrate(self) -> float:
        def work(session: Session) -> float:
            session.count(self._sql.lock_format)
            if session.rows(self._sql.format)[0][0] >= FORMAT:
                return 0
            for statement in self._dialect.lock_heads:
                session.send(statement)
            if (micros := session.rows(self._sql.longest_lease)[0][0] or 0) > 0:
                return float(micros) / 1e6
            self._migrate_tables(session)
            session.send(self._sql.set_format, (FORMAT,))
            return 0

        return self._transact(work, "scan")

    def _migrate_tables(self, session: Session) -> None:
        session.send(RENAME_HASH)

    # Commits

    def append(self, batch: Sequence[Append]) -> list[Refusal | None]:
        if len(batch) == 1:
            return self._store(batch)
        refusals: dict[int, Refusal | None] = {}
        for part in _transactions(batch):
            refusals.update(zip(map(id, part), self._store(part), strict=True))
        return [refusals[id(append)] for append in batch]

    def _store(self, batch: Sequence[Append]) -> list[Refusal | None]:
        """Apply the appends in one transaction."""

        def apply(session: Session) -> list[Refusal | None]:
            for statement in self._dialect.join_feed:
                session.send(statement)
            return [self._apply(session, append) for append in batch]

        return self._transact(apply)

    def transact(
        self, work: Callable[[Any], Append], again: Callable[[], Append | None] = lambda: None
    ) -> Refusal | None:
        called = False

        def run(session: S) -> Refusal | Exception | None:
            nonlocal called
            if called:
                raise self._error(LogUnavailable, "the transaction lost to another, and was rolled back")
            try:
                self._begin_work(session)
                called = True
                try:
                    append = self._lend(session, work)
                except Exception as error:
                    if any(map(self._is_contention, _causes(error))):
                        raise Contention from None
                    self._end_work(session, commit=False)  # raises if the connection is what failed
                    return error  # if raised here, it could be taken for the log's own
                refusal = self._append_in(session, append)
                while refusal is Refusal.MOVED and (newer := again()):
                    refusal = self._append_in(session, newer)
                self._end_work(session, commit=not refusal)
            except BaseException:
                session.rollback()
                raise
            return refusal

        if isinstance(outcome := self._run("application", run), Exception):
            raise outcome
        return outcome

    def _begin_work(self, session: S) -> None:
        for statement in self._dialect.begin:
            session.count(statement)

    @abstractmethod
    def _lend(self, session: S, work: Callable[[Any], Append]) -> Append:
        """Call `work` with the driver's connection, and keep it from ending the transaction."""

    def _end_work(self, session: S, *, commit: bool) -> None:
        session.count(self._dialect.commit if commit else "ROLLBACK")

    def _is_contention(self, error: BaseException) -> bool:
        """Whether it is the driver's error for a deadlock or a serialization failure."""
        return False

    def _append_in(self, session: S, append: Append) -> Refusal | None:
        """Append in a transaction that is open."""
        for statement in self._dialect.join_feed:
            session.send(statement)
        return self._apply(session, append)

    def _move_head(self, append: Append) -> tuple[str, tuple[Any, ...]]:
        """The compare-and-swap, which counts one row if it succeeds."""
        head, blob = append.head, self._blob
        if not append.expected:
            return self._sql.add_head, astuple(head)
        fence = (head.thread_id, append.expected, append.expected_hash and blob(append.expected_hash))
        if append.reindex:
            return self._sql.replace_head, astuple(head)[1:] + fence
        return self._sql.advance_head, (head.position, blob(head.hash), *fence)

    def _apply(self, session: Session, append: Append) -> Refusal | None:
        sql, head = self._sql, append.head
        thread_id = head.thread_id
        if append.claims:
            session.send("SAVEPOINT foldline_claims")
        if not session.count(*self._move_head(append)):
            return Refusal.MOVED
        for claim in append.claims:
            row = (claim, thread_id)
            if not (session.count(sql.add_claim, row) or session.rows(sql.holds, row)):
                session.send("ROLLBACK TO SAVEPOINT foldline_claims")
                return Refusal.CLAIMED
        for claim in append.releases:
            session.send(sql.release, (claim, thread_id))
        if append.erase:
            for statement in sql.erase:
                session.send(statement, (thread_id,))
        if append.body is not None:
            session.send(
                sql.add_commit, (thread_id, head.position, self._blob(head.hash), self._blob(append.body))
            )
        for label in append.labels:
            session.send(sql.add_label, (label, thread_id))
        if append.snapshot is not None:
            session.send(sql.put_snapshot, (thread_id, head.position, append.snapshot))
        if append.records:
            self._write_records(session, append.records)
        return None

    def tail(self, thread_id: str) -> Tail:
        rows = sorted(self._tail_rows(thread_id), key=itemgetter(0))
        snapshot = rows.pop(0)[2] if rows and rows[0][1] is None else None
        return Tail(snapshot, [Commit(thread_id, *row) for row in rows])

    def _tail_rows(self, thread_id: str) -> Sequence[Any]:
        return self._rows(self._sql.tail, thread_id, thread_id, thread_id)

    def read(self, thread_id: str, after: int, limit: int) -> Sequence[Commit]:
        return [Commit(*row) for row in self._rows(self._sql.read, thread_id, after, limit)]

    def feed(self, after: int, limit: int) -> Sequence[tuple[int, Commit]]:
        return [
            (row[0], Commit(*row[1:])) for row in self._rows(self._sql.feed, after, self._horizon(), limit)
        ]

    def feed_end(self) -> int:
        # A cursor that no stored commit has might be drawn again after a crash of the server.
        return self._rows(self._sql.feed_end, self._horizon())[0][0] or 0

    def _horizon(self) -> int:
        def settle(session: Session) -> Sequence[Any]:
            for statement in self._dialect.settle_feed:
                session.send(statement)
            return session.rows(self._dialect.horizon)

        rows = self._transact(settle) if self._dialect.settle_feed else self._run("read", settle)
        return rows[0][0] or 0

    # Indexes

    def head(self, thread_id: str) -> Head | None:
        rows = self._keyed_rows(self._sql.head, [thread_id])
        return _head(rows[0]) if rows else None

    def heads_of(self, thread_ids: Sequence[str]) -> Sequence[Head]:
        pages = (thread_ids[start : start + _PAGE] for start in range(0, len(thread_ids), _PAGE))
        return [_head(row) for page in pages for row in self._rows(self._sql.heads_of(len(page)), *page)]

    def heads(
        self,
        status: str,
        *,
        graph: str | None = None,
        before: int | None = None,
        after: Head | None = None,
        newest_first: bool = False,
        limit: int,
    ) -> Sequence[Head]:
        if newest_first and after is not None and before is not None and after.since < before:
            before = None  # of two upper bounds, a planner might seek to the looser one
        terms = [term for term in (status, graph, before) if term is not None]
        if after is not None:
            terms += [after.since] * (1 if self._dialect.compares_rows else 2) + [after.thread_id]
        statement = self._sql.page[graph is not None, before is not None, after is not None, newest_first]
        return [_head(row) for row in self._rows(statement, *terms, limit)]

    def due(self, graph: str, until: int, limit: int) -> Sequence[Head]:
        return [_head(row) for row in self._rows(self._sql.due, graph, until, limit)]

    def counts(self) -> Mapping[str, int]:
        rows = self._rows(self._dialect.kept_counts) if self._keeps_counts else self._scan(self._sql.counts)
        return {status: threads for status, threads in rows if threads > 0}

    def recount(self, *, repair: bool) -> bool:
        def correct(session: Session) -> None:
            session.count(self._sql.lock_format)  # or two repairs would both add the difference
            for status, missing in session.rows(self._sql.miscounts):
                session.send(self._dialect.add_count, (status, int(missing)))

        wrong = self._keeps_counts and bool(self._scan(self._sql.miscounts))
        if wrong and repair:
            self._transact(correct)
        return wrong

    @property
    def _keeps_counts(self) -> bool:
        return bool(self._dialect.kept_counts) and self.format == FORMAT

    def _scan(self, statement: str) -> Sequence[Any]:
        return self._run("scan", lambda session: session.rows(statement))

    def labelled(self, label: str) -> Sequence[str]:
        return [thread_id for (thread_id,) in self._rows(self._sql.labelled, label)]

    def claimant(self, claim: str) -> str | None:
        rows = self._rows(self._sql.claimant, claim)
        return rows[0][0] if rows else None

    def drop_snapshot(self, thread_id: str) -> None:
        self._transact(lambda session: session.send(self._sql.drop_snapshot, (thread_id,)))

    # Liveness

    def beat(self, owner: str, seconds: float) -> None:
        if seconds:
            self._write_lease(self._sql.beat, owner, round(seconds * 1e6))
        else:
            self._write_lease(self._sql.end_lease, owner)

    def _write_lease(self, statement: str, *parameters: Any) -> None:
        self._transact(lambda session: session.send(statement, parameters), "beat")

    def lease(self, owner: str) -> Lease | None:
        rows = self._rows(self._sql.lease, owner)
        return Lease(*map(int, rows[0])) if rows else None

    # Records

    def put_records(self, records: Mapping[bytes, bytes | None]) -> None:
        self._transact(lambda session: self._write_records(session, records))

    def _write_records(self, session: Session, records: Mapping[bytes, bytes | None]) -> None:
        for key in sorted(records):  # one order of locks for all writers
            if records[key] is None:
                session.send(self._sql.drop_record, (key,))
            else:
                session.send(self._sql.put_record, (key, records[key]))

    def get_records(self, keys: Sequence[bytes]) -> Mapping[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        for start in range(0, len(keys), _PAGE):
            page = keys[start : start + _PAGE]
            found.update(self._keyed_rows(self._sql.get_records(len(page)), page))
        return found

    def scan_records(
        self, prefix: bytes, after: bytes, limit: int, before: bytes | None = None
    ) -> Sequence[tuple[bytes, bytes]]:
        low, high = key_range(prefix, after, before)
        return list(self._keyed_rows(self._sql.scan_records, (self._blob(low), self._blob(high), limit)))

    def scan_keys(self, scans: Sequence[Scan]) -> Sequence[Sequence[bytes]]:
        bounds: list[Any] = []
        for prefix, after, limit, before in scans:
            bounds += (*key_range(prefix, after, before), limit)
        pages: list[list[bytes]] = [[] for _ in scans]
        for number, key in self._keyed_rows(self._sql.scan_keys(len(scans)), bounds):
            pages[number].append(key)
        return [*map(sorted, pages)]

    def _keyed_rows(self, statement: str, parameters: Sequence[Any]) -> Sequence[Any]:
        """For a statement whose plan does not depend on its parameters: text, bytes or positive integers."""
        return self._run("read", lambda session: session.rows(statement, parameters))

    def count_records(self, prefix: bytes, after: bytes = b"", before: bytes | None = None) -> int:
        return int(self._rows(self._sql.count_records, *key_range(prefix, after, before))[0][0])

    # Maintenance

    def sizes(self) -> Mapping[str, int]:
        sizes = dict.fromkeys(("commits", "snapshots", "indexes", "records"), 0)
        for table, size in self._scan(self._dialect.sizes):
            part = table.lower().removeprefix("foldline_")
            sizes[part if part in sizes else "indexes"] += int(size or 0)
        return sizes


def _head(row: Sequence[Any]) -> Head:
    return Head(*row[: len(HEAD)])


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised from, as when an ORM wraps the driver's."""
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__


def _transactions(batch: Sequence[Append]) -> Iterator[list[Append]]:
    """The batch in parts of bounded size, ordered so that rival batches lock heads in one order.

    Only claims and records tie one append to another, so those appends keep their own order.
    """
    part: list[Append] = []
    size = 0
    for append in sorted(
        batch, key=lambda a: (True, "") if a.claims or a.releases or a.records else (False, a.head.thread_id)
    ):
        part.append(append)
        size += len(append.body or b"") + len(append.snapshot or b"")
        if len(part) == _PAGE or size > MAX_BODY:
            yield part
            part, size = [], 0
    if part:
        yield part
