"""Whether the index has every thread that a search could match. If not, the search is refused.

Before a process writes to a graph's threads, it stores a declaration of the graph's state keys and
of those that it indexes. A key is covered while no declaration has it without indexing it. `rebuild`
indexes the threads, and then removes such declarations. A process that is still running stores its
own again within DECLARATION_LIFE, so until then searches also check the log's newest commits.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

import msgspec

from foldline.kernel.errors import InvalidArgument, LogDamaged, LogError, SearchIncomplete
from foldline.kernel.log import EventStore, search
from foldline.kernel.model import Thread
from foldline.kernel.model import events as e
from foldline.kernel.plan import WHOLE, Declaration

WATCHES = search.INDEX + b"w"
WATCH_SPAN = 3 * search.DECLARATION_LIFE  # with room for retried commits and for clocks that differ

_REBUILD = "Run: foldline rebuild"


class Watch(msgspec.Struct, frozen=True):
    """The commits after `cursor` and before the time `until` may have begun threads without these keys."""

    cursor: int
    until: int
    keys: dict[str, list[str]]  # by graph


def stored_declarations(event_store: EventStore) -> dict[bytes, Declaration]:
    unseal, records = event_store.envelope.unseal, event_store.records(search.DECLARATIONS)
    return {key: msgspec.msgpack.decode(unseal(record), type=Declaration) for key, record in records}


def as_records(event_store: EventStore, declarations: Iterable[Declaration]) -> dict[bytes, bytes | None]:
    encoded = map(msgspec.msgpack.encode, declarations)
    return {search.declaration_key(data): event_store.envelope.seal(data) for data in encoded}


def declaration_of(thread: Thread) -> Declaration:
    """What the thread itself shows of its graph."""
    keys = search.state_of(thread) if thread.scopes else ()
    return Declaration(thread.graph, tuple(thread.search or ()), tuple(sorted(keys)))


def has_key(declaration: Declaration, key: str) -> bool:
    return not {WHOLE, key, key.partition(".")[0]}.isdisjoint(declaration.keys)


def indexed_keys(event_store: EventStore) -> dict[str, list[str]]:
    """By graph."""
    found: dict[str, set[str]] = {}
    for each in (*stored_declarations(event_store).values(), *event_store.compiled.copy()):
        found.setdefault(each.graph, set()).update(each.search)
    return {graph: sorted(keys) for graph, keys in sorted(found.items()) if keys}


def covered_graphs(event_store: EventStore, keys: Collection[str], graph: str | None) -> list[str]:
    """The graphs whose state has all these keys. It raises unless all their threads are indexed by them."""
    if not event_store.with_retry(event_store.backend.get_records, [search.COMPLETE]):
        raise SearchIncomplete(f"this log's threads are from before it had a search index. {_REBUILD}")
    stored = [each for each in stored_declarations(event_store).values() if graph in (None, each.graph)]
    known = [*stored, *(each for each in event_store.compiled.copy() if graph in (None, each.graph))]
    declared = {(each.graph, key) for each in known for key in each.search}
    for key in keys:
        if all(key != indexed for _, indexed in declared):
            names = ", ".join(sorted({indexed for _, indexed in declared})) or "none"
            raise InvalidArgument(
                f"{'no graph indexes' if graph is None else f'graph {graph} does not index'} the key {key!r}"
                f" (indexed: {names}). Add it to compile(search=[...]), or run: "
                f"foldline rebuild --search {key}"
            )
    having = {(each.graph, key) for each in known for key in keys if has_key(each, key)} | declared
    graphs = sorted({name for name, _ in having if all((name, key) in having for key in keys)})
    for each in (each for each in stored if each.graph in graphs):
        for key in (key for key in keys if has_key(each, key) and key not in each.search):
            if (each.graph, key) in declared:
                raise _incomplete(each.graph, key)
            raise SearchIncomplete(
                f"graph {each.graph} has the key {key!r} too, and does not index it. Name the graph to "
                f"search, or index the key in all: foldline rebuild --search {key}"
            )
    for thread in _unindexed_since_rebuild(event_store):
        for key in (key for key in keys if thread.graph in graphs and key not in (thread.search or ())):
            raise _incomplete(thread.graph, key)
    return graphs


def _incomplete(graph: str, key: str) -> SearchIncomplete:
    return SearchIncomplete(
        f"graph {graph} has run without {key!r} in its search=, so some threads may not be indexed by it. "
        f"Stop the processes that run it so. Then run: foldline rebuild --search {key}"
    )


def watch_record(event_store: EventStore, watch: Watch, key: bytes = b"") -> dict[bytes, bytes | None]:
    return {key or WATCHES + os.urandom(8): event_store.envelope.seal(msgspec.msgpack.encode(watch))}


def watches(event_store: EventStore) -> dict[bytes, Watch]:
    unseal, records = event_store.envelope.unseal, event_store.records(WATCHES)
    return {key: msgspec.msgpack.decode(unseal(record), type=Watch) for key, record in records}


def _unindexed_since_rebuild(event_store: EventStore) -> Iterator[Thread]:
    for key, watch in watches(event_store).items():
        over, end = (
            event_store.clock.now() > watch.until,
            event_store.with_retry(event_store.backend.feed_end),
        )
        found = list(unindexed(event_store, watch, end))
        yield from found
        if not found and (over or end > watch.cursor):
            checked = watch_record(event_store, Watch(end, watch.until, watch.keys), key)
            with suppress(LogError):  # a reader who may not write checks the same commits again next time
                event_store.backend.put_records({key: None} if over else checked)


def unindexed(event_store: EventStore, watch: Watch, end: int) -> Iterator[Thread]:
    """The threads that began in the watched commits, up to the cursor `end`, and still lack a key."""
    from foldline._maintenance import feed

    for cursor, commit in feed.commits(event_store, watch.cursor):
        with suppress(LogDamaged):  # `verify` reports it
            batch = event_store.envelope.decode(commit)
            if cursor > end or batch.at > watch.until + WATCH_SPAN:
                return
            used = [event.graph for event in batch.events if type(event) is e.GraphUsed]
            if used and (wanted := set(watch.keys.get(used[-1], ()))):
                thread = event_store.load(commit.thread_id).thread
                if thread.scopes and not wanted.issubset(thread.search or ()):
                    yield thread
