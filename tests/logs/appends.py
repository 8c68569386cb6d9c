"""Appends for tests of the port."""

from hashlib import sha256

from foldline.kernel.log.port import Append, Commit, Head


def commit(thread_id, position, body=None):
    body = f"{thread_id}@{position}".encode() if body is None else body
    return Commit(thread_id, position, sha256(f"{thread_id}@{position}".encode()).digest(), body)


def step(thread_id, position=1, body=None, *, status="running", graph="g", since=1, **rest):
    """The append of `commit(thread_id, position, body)`, on top of the position before."""
    made = commit(thread_id, position, body)
    head = Head(
        thread_id,
        position,
        made.hash,
        status,
        graph,
        since,
        rest.pop("owner", None),
        rest.pop("wake_at", None),
    )
    expected = rest.pop("expected", position - 1)
    rest.setdefault("expected_hash", commit(thread_id, expected).hash if expected else None)
    return Append(expected, head, made.body, **rest)


def store(backend, *appends):
    """Append one after the other; none may be refused."""
    for append in appends:
        assert backend.append([append]) == [None]


def ids(rows):
    return [row.thread_id for row in rows]


def follow(backend, cursor=0, limit=100):
    """All that the feed has after the cursor."""
    found = []
    while page := backend.feed(cursor, limit):
        found += page
        cursor = page[-1][0]
    return found
