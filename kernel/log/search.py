"""The search index in a backend's records, and what a commit changes in it.

    xr <thread>                 a row: the thread's head, and its terms by field
    xe <field> <term> <head>    an entry for each term; it holds the thread's id
    xd <digest>                 a declaration: a graph's state keys, and those it indexes
    xc                          all threads have a declaration; those of format 1 had none

An entry's key ends with `since`, the thread, its status and its `wake_at`, each after a zero byte but the
first. So a search for one value reads adjacent keys, and nothing else.

A field is the hash of a graph's name and a key. Text is always hashed, since a database may keep
deleted keys in unused parts of its pages. An encrypted log hashes all terms, under a secret.
"""

from hashlib import blake2b
from operator import is_

import msgspec

from foldline.kernel.log.listing import head_of
from foldline.kernel.log.port import Head
from foldline.kernel.model.ids import ROOT
from foldline.kernel.model.thread import Thread
from foldline.kernel.plan.graph import WHOLE
from foldline.kernel.values import Stored, terms

INDEX = b"x"
ROWS, ENTRIES, DECLARATIONS = b"xr", b"xe", b"xd"
COMPLETE = b"xc"
FIELD_BYTES, HASH_BYTES, SINCE_BYTES = 8, 16, 8
DECLARATION_LIFE = 60_000_000
"""Microseconds for which a process relies on a declaration being in the log, before it looks again."""

MAX_NAME = 600  # bytes of a thread's id in a key; a longer one is cut, and followed by its hash


class Row(msgspec.Struct, frozen=True, array_like=True, gc=False):
    thread_id: str
    status: str
    graph: str
    since: int
    wake_at: int | None
    terms: dict[bytes, list[bytes]]

    @property
    def head(self) -> Head:
        return Head(self.thread_id, 0, b"", self.status, self.graph, self.since, None, self.wake_at)

    def entries(self) -> set[bytes]:
        parts = self.since.to_bytes(SINCE_BYTES), _name(self.thread_id), self.status.encode()
        head = b"\0".join((*parts, b"" if self.wake_at is None else b"%d" % self.wake_at))
        return {ENTRIES + field + term + head for field, found in self.terms.items() for term in found}


class Indexed(msgspec.Struct, frozen=True):
    """A row, with the values that it was made from."""

    row: Row | None
    sources: list[Stored]


def _name(thread_id: str) -> bytes:
    name = thread_id.encode()
    return name if len(name) < MAX_NAME else name[:MAX_NAME] + blake2b(name).hexdigest()[:32].encode()


def row_key(thread_id: str) -> bytes:
    return ROWS + _name(thread_id)


def field_of(graph: str, key: str, secret: bytes) -> bytes:
    return blake2b(f"{graph}\0{key}".encode(), key=secret, digest_size=FIELD_BYTES).digest()


def as_indexed(term: bytes, field: bytes, secret: bytes) -> bytes:
    if not secret and term.startswith(terms.ORDERED):
        return term
    kind = terms.TEXT if not secret and term.startswith(terms.TEXT) else terms.OTHER
    return kind + blake2b(field + term, key=secret, digest_size=HASH_BYTES).digest()


def state_of(thread: Thread) -> dict[str, Stored]:
    """The state, with the input of a run that has not taken its first step."""
    scope = thread.scopes[ROOT]
    state = scope.current
    if scope.source == "input":
        writes = next((task.writes for task in scope.tasks.values()), thread.cancelled_input)
        for key, value, _ in writes or ():
            appended = type(value) is list and type(state.get(key)) is list  # as its reducer may
            state = state | {key: state[key] + value if appended else value}
    return state


def values_at(state: dict[str, Stored], key: str) -> list[Stored]:
    """`key` is a state key, or a path such as "order.customer"."""
    root = state.get(WHOLE, state)
    return terms.found_at(root, [key] if type(root) is dict and key in root else key.split("."))


def terms_by_field(
    graph: str, keys: list[str], state: dict[str, Stored], secret: bytes
) -> dict[bytes, list[bytes]]:
    found = {}
    for key in keys:
        field = field_of(graph, key, secret)
        raw = (term for value in values_at(state, key) for term in terms.terms_of(value))
        found[field] = sorted({as_indexed(term, field, secret) for term in raw})
    return found


def indexed(thread: Thread, secret: bytes, before: Indexed | None = None) -> Indexed:
    """The thread as the index should have it. Terms are made again only if a value was replaced."""
    if not (thread.search and thread.scopes):
        return Indexed(None, [])
    scope, head = thread.scopes[ROOT], head_of(thread)
    sources: list[Stored] = [thread.graph, thread.search, scope.preview]
    if scope.preview is None:
        state = state_of(thread)
        sources += [state.get(key, state.get(key.partition(".")[0])) for key in (WHOLE, *thread.search)]
    else:  # the state is worked out from the paused step's tasks, which may be many
        sources.append(scope.values)
    if before and before.row and all(map(is_, sources, before.sources)):
        found = before.row.terms
    else:
        found = terms_by_field(thread.graph, thread.search, state_of(thread), secret)
    return Indexed(Row(thread.id, head.status, head.graph, head.since, head.wake_at, found), sources)


def records_of(row: Row | None) -> dict[bytes, bytes | None]:
    if row is None:
        return {}
    entries: dict[bytes, bytes | None] = dict.fromkeys(row.entries(), row.thread_id.encode())
    return entries | {row_key(row.thread_id): msgspec.msgpack.encode(row)}


def changes(old: Row | None, new: Row | None) -> dict[bytes, bytes | None]:
    if old == new:
        return {}
    had, has = records_of(old), records_of(new)
    return dict.fromkeys(had.keys() - has.keys()) | {k: v for k, v in has.items() if had.get(k) != v}


def declaration_key(declaration: bytes) -> bytes:
    return DECLARATIONS + blake2b(declaration, digest_size=HASH_BYTES).digest()
