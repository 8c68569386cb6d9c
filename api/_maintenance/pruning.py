"""Moves finished threads to an archive: the whole archive is on disk before the first one is erased."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from foldline._maintenance import scan
from foldline._maintenance.erasing import Who
from foldline._maintenance.exporting import FilePath, writing
from foldline._maintenance.reports import Progress, Pruned, counted
from foldline.kernel.decide import runs
from foldline.kernel.log import SHAPES, EventStore, edit

_FINISHED = ("done", "cancelled")
_AT_ONCE = 32  # erasures that share a transaction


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

    def erase(row: tuple[str, int]) -> bool:
        return edit(
            event_store, row[0], lambda tx: tx.thread.position == row[1] and runs.erase(tx, False, *who)
        )

    with scan.scratch_database("archived (thread TEXT PRIMARY KEY, position)") as scratch:
        with writing(event_store, archive) as writer:
            writer.records(SHAPES, None)
            for head in counted(chain([first], heads), progress, "Archiving"):
                if not scratch.execute(
                    "SELECT 1 FROM archived WHERE thread = ?", [head.thread_id]
                ).fetchone():
                    written = writer.thread(
                        head.thread_id, lambda c: c.thread.status in _FINISHED and c.at < before
                    )
                    if written:
                        scratch.execute("INSERT INTO archived VALUES (?, ?)", (head.thread_id, written))
                        report.archived += 1
        if not report.archived:
            Path(archive).expanduser().unlink()
        rows = scratch.execute("SELECT thread, position FROM archived")
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            pages = (pool.map(erase, page) for page in iter(lambda: rows.fetchmany(8 * _AT_ONCE), []))
            report.erased = sum(counted(chain.from_iterable(pages), progress, "Erasing", report.archived))
    return report
