"""Moves finished threads to an archive: the whole archive is on disk before the first one is erased."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from math import inf
from pathlib import Path

from foldline._maintenance import scan
from foldline._maintenance.exporting import FilePath, writing
from foldline._maintenance.families import Who, cancelling_parent, erase_family, family_of, member_of
from foldline._maintenance.reports import Progress, Pruned, counted
from foldline.kernel.decide import to_undo
from foldline.kernel.log import SHAPES, EventStore
from foldline.kernel.model import Thread

_FINISHED = ("done", "cancelled")
_AT_ONCE = 32  # erasures that share a transaction


class _Kept(Exception):
    """A thread of the family is still needed, or has changed since it was archived."""


def _unneeded_family(event_store: EventStore, root: str) -> list[str]:
    """Raises if one of them is unfinished, or has an effect that a cancel of the root's parent would undo."""
    parent = cancelling_parent(event_store, event_store.look(root, member_of))

    def check(thread: Thread) -> None:
        if thread.status not in _FINISHED or thread.has_outbox or (parent and to_undo(thread)):
            raise _Kept

    return [*family_of(event_store, root, check)]


def prune(
    event_store: EventStore,
    before: int,
    archive: FilePath,
    graph: str | None,
    who: Who,
    progress: Progress | None,
) -> Pruned:
    report = Pruned()
    heads = chain.from_iterable(event_store.heads(status, graph=graph, before=before) for status in _FINISHED)
    if (first := next(heads, None)) is None:
        return report

    def erase(row: tuple[str, str]) -> list[str]:
        positions = json.loads(row[1])

        def is_archived(thread: Thread) -> None:
            if positions.get(thread.id) != thread.position:
                raise _Kept

        with suppress(_Kept):
            return erase_family(event_store, row[0], is_archived, who)
        return []

    tables = "archived (thread TEXT PRIMARY KEY, position)", "families (thread TEXT PRIMARY KEY, positions)"
    with scan.scratch_database(*tables) as scratch:

        def archived(thread_id: str, until: float) -> int | None:
            query = "SELECT position FROM archived WHERE thread = ?"
            if row := scratch.execute(query, [thread_id]).fetchone():
                return int(row[0])
            if written := writer.thread(thread_id, lambda c: c.thread.status in _FINISHED and c.at < until):
                scratch.execute("INSERT INTO archived VALUES (?, ?)", (thread_id, written))
                report.archived += 1
            return written

        with writing(event_store, archive) as writer:
            writer.records(SHAPES, None)
            for head in counted(chain([first], heads), progress, "Archiving"):
                try:  # children go with their parent, whatever their age
                    root, *rest = _unneeded_family(event_store, head.thread_id)
                except _Kept:
                    continue
                if position := archived(root, before):
                    positions = {root: position} | {
                        id: archived(id, inf) for id in rest if event_store.head(id)
                    }
                    scratch.execute("REPLACE INTO families VALUES (?, ?)", (root, json.dumps(positions)))
                    scratch.executemany("DELETE FROM families WHERE thread = ?", [[id] for id in rest])
        if not report.archived:
            Path(archive).expanduser().unlink()
        rows = scratch.execute("SELECT thread, positions FROM families")
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            pages = (pool.map(erase, page) for page in iter(lambda: rows.fetchmany(8 * _AT_ONCE), []))
            erased = chain.from_iterable(chain.from_iterable(pages))
            report.erased = sum(1 for _ in counted(erased, progress, "Erasing", report.archived))
    return report
