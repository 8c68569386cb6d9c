"""The lines of an export: a header, the records, each thread's commits in a row, and an end.

A line holds the stored bytes and, unless they are encrypted, a readable rendering of them. The
importer renders the bytes again and compares the two, so the rendering is part of the format. It
omits fields that have their default, so that adding a field leaves old exports valid.
"""

import functools
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct

from foldline._maintenance.seals import PAGES
from foldline.kernel.control import moment
from foldline.kernel.log import Commit, Envelope, is_sealed, key_of
from foldline.kernel.model import events as e
from foldline.kernel.values import plain
from foldline.projections.audit import shown


class _Line(Struct, tag_field="line", omit_defaults=True, forbid_unknown_fields=True, kw_only=True):
    pass


class Header(_Line, tag="foldline", kw_only=True, forbid_unknown_fields=False):
    format: int
    at: str


class RecordLine(_Line, tag="record", kw_only=True):
    name: str
    content: Any = None
    key: bytes
    value: bytes


class CommitLine(_Line, tag="commit", kw_only=True):
    thread: str
    position: int
    at: str | None = None
    request: str | None = None
    events: list[Any] | None = None
    hash: str
    body: bytes


class End(_Line, tag="end", kw_only=True):
    threads: int
    commits: int
    records: int
    digest: str


Line = Header | RecordLine | CommitLine | End
decode = msgspec.json.Decoder(Line).decode
_encode = msgspec.json.Encoder().encode


def encode(line: Line) -> bytes:
    """Separators that some readers take for the end of a line are escaped."""
    text = _encode(line)
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return text + b"\n"


def commit_line(commit: Commit, batch: e.Batch) -> CommitLine:
    line = CommitLine(
        thread=commit.thread_id, position=commit.position, hash=commit.hash.hex(), body=commit.body
    )
    if not key_of(commit.body):
        line.at, line.request = moment(batch.at).isoformat(), batch.request
        line.events = list(map(_event, batch.events))
    return line


def agrees(line: CommitLine, expected: CommitLine) -> bool:
    """A line that an earlier format wrote lacks the fields that have been added since, which are empty."""

    def covers(given: Any, wanted: Any) -> bool:
        if type(given) is type(wanted) is dict:
            known = given.keys() <= wanted.keys()
            return known and all(covers(given[k], v) if k in given else v == "" for k, v in wanted.items())
        if type(given) is type(wanted) is list:
            return len(given) == len(wanted) and all(map(covers, given, wanted))
        return bool(given == wanted)

    return line == expected or covers(*map(msgspec.structs.asdict, (line, expected)))


def record_line(key: bytes, value: bytes) -> RecordLine:
    line = RecordLine(name=repr(key)[2:-1], key=key, value=value)
    if is_sealed(value) and not key_of(value) and not key.startswith(PAGES):
        line.content = plain(msgspec.msgpack.decode(Envelope().unseal(value)))
    return line


def _event(event: e.Event) -> dict[str, Any]:
    fields = zip(_defaults(type(event)), msgspec.structs.astuple(event), strict=True)
    said = {name: shown(value) for (name, default), value in fields if value != default}
    return {"type": type(event).__name__, **said}


@functools.cache
def _defaults(kind: type[e.Event]) -> list[tuple[str, Any]]:
    return [
        (field.name, field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory())
        for field in msgspec.structs.fields(kind)
    ]


class Tally:
    """Running totals for the end line. They detect lost lines; only a seal detects tampering."""

    def __init__(self, header: Header) -> None:
        self.threads = self.commits = self.records = 0
        self._digest = sha256(header.at.encode())

    def record(self, key: bytes, value: bytes) -> None:
        self.records += 1
        self._digest.update(msgspec.msgpack.encode((key, value)))

    def thread(self, thread_id: str, commits: int, last_hash: bytes) -> None:
        self.threads += 1
        self.commits += commits
        self._digest.update(msgspec.msgpack.encode((thread_id, last_hash)))

    def end(self) -> End:
        digest = self._digest.hexdigest()
        return End(threads=self.threads, commits=self.commits, records=self.records, digest=digest)
