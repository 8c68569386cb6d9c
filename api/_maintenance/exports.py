"""Reads an export and checks it on the way. It needs no database and none of the application's code."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain as joined
from itertools import groupby
from pathlib import Path

import msgspec

from foldline._async_forms import async_form
from foldline._maintenance import jsonl, scan, seals
from foldline._maintenance.chains import Chain
from foldline._maintenance.exporting import FilePath
from foldline._maintenance.keyring import Keys, envelope_for
from foldline._maintenance.log_identity import IDENTITY
from foldline._maintenance.reports import Problem, Progress, Verification
from foldline.kernel.errors import FoldlineError, InvalidArgument, LogDamaged, NewerFormat, NotFound
from foldline.kernel.log import FORMAT, MAX_BODY, MAX_RECORD_KEY, Commit, Envelope
from foldline.kernel.model import Batch, checked_id

_LONGEST_HEADER = 4096
_LONGEST_LINE = 8 * MAX_BODY
_LAST_POSITION = 2**62

Links = Iterator[tuple[Commit, Batch]]


def verify_export(
    path: FilePath, seal: str | None = None, *, key: Keys | None = None, progress: Progress | None = None
) -> Verification:
    """Checks an export offline, against a seal if one is given. An encrypted export needs its `key`."""
    digest = None if seal is None else seals.parsed(seal)
    envelope = envelope_for(key)
    with scan.scratch_database("pages (name BLOB PRIMARY KEY, page)") as scratch:
        reader = Reader(path, envelope, scratch, progress, "Verifying")
        for name, value in reader.records():
            if digest and name.startswith(seals.PAGES):
                with suppress(LogDamaged):  # the seal then misses the page, and says so
                    scratch.execute("REPLACE INTO pages VALUES (?, ?)", (name, envelope.unseal(value)))

        def page(digest: bytes) -> bytes | None:
            found = scratch.execute(
                "SELECT page FROM pages WHERE name = ?", [seals.PAGES + digest]
            ).fetchone()
            return bytes(found[0]) if found else None

        if digest:
            reader.sealed.load(digest, page)
        for _ in reader.threads():
            pass
        return reader.report


averify_export = async_form(verify_export)


class Reader:
    """Take all of `records()`, then `threads()`. What is wrong is left out, and goes into `report`."""

    def __init__(
        self, path: FilePath, envelope: Envelope, scratch: scan.Scratch, progress: Progress | None, stage: str
    ) -> None:
        self.report = Verification()
        self.sealed = seals.Sealed(scratch, self.report)
        self._path, self._envelope, self._scratch = Path(path).expanduser(), envelope, scratch
        self._progress, self._stage = progress, stage
        self._end: jsonl.End | None = None
        self._lines = self._read()
        scratch.execute("CREATE TABLE seen (thread TEXT PRIMARY KEY) WITHOUT ROWID")

    def records(self) -> Iterator[tuple[bytes, bytes]]:
        for number, line in self._lines:
            if isinstance(line, jsonl.CommitLine):
                self._lines = joined([(number, line)], self._lines)
                return
            self._tally.record(line.key, line.value)
            try:
                fits = 0 < len(line.key) <= MAX_RECORD_KEY and not line.key.startswith(IDENTITY)
                fits = fits and line == jsonl.record_line(line.key, line.value)
            except (msgspec.DecodeError, UnicodeError, RecursionError, LogDamaged):
                fits = False
            if fits:
                yield line.key, line.value
            else:
                self._refuse("the record's text does not match its bytes", number)

    def threads(self) -> Iterator[tuple[Chain, Links]]:
        """Each thread's sound commits. Its chain has folded those that were taken."""
        for thread_id, lines in groupby(self._commit_lines(), lambda row: row[1].thread):
            chain = Chain(self._envelope, thread_id, sealed=self.sealed.take(thread_id))
            if not self._scratch.execute("INSERT OR IGNORE INTO seen VALUES (?)", [thread_id]).rowcount:
                number, line = next(lines)
                chain.refuse("stands apart from the thread's other commits", line.position, number)
            links = self._links(chain, lines)  # noqa: B031
            yield chain, links
            for _ in links:
                pass
            self._tally.thread(thread_id, chain.commits, chain.thread.hash)
            self.report.threads += 1
            self.report.commits += chain.commits
            self.report.add(*filter(None, [chain.problem]))
            self.sealed.judge(chain)
        self.sealed.report_the_rest()
        self._check_end()

    def _commit_lines(self) -> Iterator[tuple[int, jsonl.CommitLine]]:
        for number, line in self._lines:
            if isinstance(line, jsonl.CommitLine):
                yield number, line
            else:
                self._refuse("a record stands among the commits", number)

    def _links(self, chain: Chain, lines: Iterator[tuple[int, jsonl.CommitLine]]) -> Links:
        for number, line in lines:
            commit = Commit(line.thread, line.position, bytes.fromhex(line.hash), line.body)
            if batch := chain.add(commit, number):
                try:
                    same = jsonl.agrees(line, jsonl.commit_line(commit, batch))
                except (LogDamaged, OverflowError, RecursionError, ValueError):
                    same = False
                if same:
                    yield commit, batch
                else:
                    chain.refuse("its text does not match its body", line.position, number)

    def _check_end(self) -> None:
        end, counted = self._end, self._tally.end()
        if end is None:
            self._refuse("the file has no end line: it was cut short")
        elif end != counted and self.report.ok:
            self._refuse(
                f"lines were removed, added or changed: the end line, for {end.threads} threads, "
                f"{end.commits} commits and {end.records} records, does not fit the {counted.threads}, "
                f"{counted.commits} and {counted.records} before it"
            )

    def _read(self) -> Iterator[tuple[int, jsonl.RecordLine | jsonl.CommitLine]]:
        try:
            with self._path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
                self._begin(header := file.readline(_LONGEST_HEADER))
                size, done = self._path.stat().st_size - len(header), 0
                for number, text in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 2):
                    line = self._parsed(text, number) if text.strip() else None
                    if self._end and line:
                        self._refuse("the file goes on after its end line", number)
                        return
                    if isinstance(line, jsonl.End):
                        self._end = line
                    elif isinstance(line, jsonl.Header):
                        self._refuse("a second header", number)
                    elif line:
                        yield number, line
                    if self._progress and size:
                        done += len(text.encode(errors="surrogateescape"))
                        self._progress(self._stage, done, size)
        except FileNotFoundError:
            raise NotFound(f"there is no file {self._path}") from None
        except OSError as error:
            raise InvalidArgument(f"cannot read {self._path}: {error.strerror}") from None

    def _begin(self, text: str) -> None:
        try:
            header = jsonl.decode(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            header = None
        if not isinstance(header, jsonl.Header):
            raise InvalidArgument(
                f"{self._path} is not a Foldline export: one is JSON Lines in UTF-8, uncompressed, "
                'and begins with {"line":"foldline"'
            )
        if header.format > FORMAT:
            raise NewerFormat(f"{self._path} has format {header.format}; upgrade Foldline to read it")
        self._tally = jsonl.Tally(header)

    def _parsed(self, text: str, number: int) -> jsonl.Line | None:
        try:
            line: jsonl.Line = jsonl.decode(text)
            if isinstance(line, jsonl.CommitLine):
                checked_id(line.thread, "thread id")
                if len(bytes.fromhex(line.hash)) != 32 or not 0 < line.position < _LAST_POSITION:
                    raise ValueError("its hash or position is out of range")
        except (msgspec.DecodeError, ValueError, RecursionError, FoldlineError) as error:
            self._refuse(
                f"cannot be read: {'it is not UTF-8' if isinstance(error, UnicodeError) else error}", number
            )
            return None
        return line

    def _refuse(self, message: str, number: int | None = None) -> None:
        self.report.add(Problem("file", message, line=number))
