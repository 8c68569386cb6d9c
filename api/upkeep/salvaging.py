"""Erasing a thread whose commits cannot be folded."""

from contextlib import suppress

from foldline.kernel import events as e
from foldline.kernel.commits import chained
from foldline.kernel.errors import LogDamaged
from foldline.kernel.fold import close_commit, fold
from foldline.kernel.names import key_label, request_label
from foldline.kernel.port import Append, Head
from foldline.kernel.run.logbook import Logbook
from foldline.kernel.thread import Thread, head_of


def erase_damaged(book: Logbook, thread_id: str, actor: str | None, comment: str | None) -> list[str]:
    """The tombstone follows the head, and names what is still legible. Gives those claims.

    A claim whose commit is illegible stays in the index all the same, and so is not called again.
    """
    while head := book.head(thread_id):
        claims, requests = _legible(book, thread_id)
        append = _tombstone(book, head, e.Erased(head.hash, claims, False, actor, comment, requests))
        book.take(thread_id)  # this process must not keep an earlier fold
        if book.patiently(book.appender.append, append) is None:
            return claims
    raise LogDamaged(f"thread {thread_id} has lost its head, so no tombstone can follow it. Restore the log")


def _legible(book: Logbook, thread_id: str) -> tuple[list[str], list[str]]:
    keys, requests = set[str](), set[str]()
    for commit in book.commits(thread_id):
        with suppress(LogDamaged):
            batch = book.envelope.decode(commit)
            if batch.request is not None:
                requests.add(request_label(batch.request))
            for event in batch.events:
                if isinstance(event, e.EffectEvent):
                    keys.add(key_label(event.key))
                elif isinstance(event, e.Erased):
                    keys.update(event.keys)
                    requests.update(event.requests)
    held = (key for key in keys if book.patiently(book.backend.claimant, key) == thread_id)
    return sorted(held), sorted(requests)


def _tombstone(book: Logbook, head: Head, event: e.Erased) -> Append:
    thread, now = Thread(head.thread_id), book.clock.now()
    body = book.envelope.encode(e.Batch(now, [event], None))
    fold(thread, event, now)
    close_commit(thread, head.position + 1, chained(head.hash, body), now)
    return Append(head.position, head_of(thread), body, labels=event.requests, erase=True)
