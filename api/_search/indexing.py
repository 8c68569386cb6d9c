"""The search index in `verify`, `rebuild` and `import`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from foldline._inputs.search_keys import checked_keys
from foldline._search import coverage, entries
from foldline._search.coverage import Watch
from foldline.kernel.decide import runs
from foldline.kernel.errors import LogDamaged
from foldline.kernel.log import EventStore, edit, search
from foldline.kernel.model import Thread, Tx
from foldline.kernel.plan import Declaration

Records = dict[bytes, bytes | None]


def stored_records(event_store: EventStore, thread_id: str) -> Records:
    """The thread's row and the entries that it lists, each as None: written, they delete it all."""
    try:
        return dict.fromkeys(search.records_of(entries.rows_of(event_store, [thread_id]).get(thread_id)))
    except LogDamaged:
        return {search.row_key(thread_id): None}


def right_records(event_store: EventStore, thread: Thread) -> Records:
    return search.records_of(search.indexed(thread, event_store.envelope.index_secret).row)


def is_indexed(event_store: EventStore, thread: Thread) -> bool:
    """True also if the thread has had another commit since it was folded, for then nothing can be said."""
    right = right_records(event_store, thread)
    keys = list(right) or [search.row_key(thread.id)]
    if dict(event_store.with_retry(event_store.backend.get_records, keys)) == right:
        return True
    return (head := event_store.head(thread.id)) is not None and head.position > thread.position


def stray_entries(event_store: EventStore) -> Iterator[tuple[str, bytes]]:
    """Entries that their thread's row does not list, with the thread's id."""
    records = event_store.records(search.ENTRIES)
    while page := [(body.decode(errors="replace"), key) for key, body in islice(records, entries.PAGE)]:
        with suppress(LogDamaged):  # the check of that thread reports it
            rows = entries.rows_of(event_store, {thread_id for thread_id, _ in page})
            listed = set().union(*(row.entries() for row in rows.values()))
            if stray := {key: thread_id for thread_id, key in page if key not in listed}:
                remaining = event_store.with_retry(event_store.backend.get_records, list(stray))
                yield from ((stray[key], key) for key in remaining)  # the others were moved by a commit


class Reindexing:
    """Gives every thread the keys that are declared for its graph, and then says so in the declarations."""

    def __init__(self, event_store: EventStore, keys: Iterable[str]) -> None:
        self._event_store, self._extra = event_store, checked_keys(keys)
        self._wanted: defaultdict[str, set[str]] = defaultdict(set)
        self._state_keys: defaultdict[str, set[str]] = defaultdict(set)
        stored = coverage.stored_declarations(event_store)
        for each in (*stored.values(), *event_store.compiled.copy()):
            self._wanted[each.graph].update(each.search)
            self._state_keys[each.graph].update(each.keys)
        # A process that lacks a key must come to store its declaration anew. Until this has ended, a copy
        # under another name keeps searches refused.
        lacking = {name: each for name, each in stored.items() if self._missing(each)}
        copies = {name: replace(each, keys=("", *each.keys)) for name, each in lacking.items()}
        self._copies = coverage.as_records(event_store, copies.values())
        self._put(dict.fromkeys(lacking) | self._copies)
        self._watches = coverage.watches(event_store)
        until = event_store.clock.now() + coverage.WATCH_SPAN
        self._watch = Watch(event_store.with_retry(event_store.backend.feed_end), until, {})
        self._is_watched = bool(lacking or self._watches)

    def _keys_for(self, graph: str) -> list[str]:
        whole = Declaration(graph, (), tuple(self._state_keys[graph]))
        return sorted(self._wanted[graph].union(key for key in self._extra if coverage.has_key(whole, key)))

    def _missing(self, declaration: Declaration) -> bool:
        keys = self._keys_for(declaration.graph)
        return any(coverage.has_key(declaration, key) and key not in declaration.search for key in keys)

    def extend(self, thread: Thread) -> bool:
        """Logs the keys that the thread lacks. Gives whether there were any."""
        if not thread.scopes:
            return False
        self._state_keys[thread.graph].update(coverage.declaration_of(thread).keys)
        keys = self._keys_for(thread.graph)
        return not set(keys).issubset(thread.search or ()) and edit(
            self._event_store, thread.id, _add_keys, keys
        )

    def finish(self, *, complete: bool) -> None:
        """Unless `complete`, searches that were refused stay so: a thread that was left may match."""
        if not complete:
            return
        event_store, keys = self._event_store, {graph: self._keys_for(graph) for graph in self._state_keys}
        records: Records = dict.fromkeys([*self._copies, *self._watches])
        if self._is_watched:
            end = event_store.with_retry(event_store.backend.feed_end)
            until = max([self._watch.until, *(watch.until for watch in self._watches.values())])
            for thread in coverage.unindexed(event_store, Watch(self._watch.cursor, until, keys), end):
                self.extend(thread)
            records |= coverage.watch_record(event_store, Watch(end, until, keys))
        whole = (Declaration(g, tuple(keys[g]), tuple(sorted(self._state_keys[g] - {""}))) for g in keys)
        self._put(records | coverage.as_records(event_store, whole) | {search.COMPLETE: b"yes"})

    def _put(self, records: Records) -> None:
        if records:
            self._event_store.with_retry(self._event_store.backend.put_records, records)


def _add_keys(tx: Tx, keys: list[str]) -> bool:
    if tx.thread.scopes:  # else it was erased meanwhile
        runs.index_by(tx, keys)
    return bool(tx.events)
