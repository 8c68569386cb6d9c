"""What takes the space in a log."""

from foldline._maintenance import scan
from foldline._maintenance.reports import Progress, Stats, Usage, counted
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.log import EventStore, public

_SUMS = "COUNT(*), COALESCE(SUM(commits), 0), COALESCE(SUM(bytes), 0)"


def stats(event_store: EventStore, largest: int, progress: Progress | None) -> Stats:
    if type(largest) is not int or not 0 <= largest < 2**63:
        raise InvalidArgument(f"largest= is how many threads to list, not {largest!r}")
    table = (
        "threads (thread TEXT PRIMARY KEY, commits, bytes, graph DEFAULT '', status DEFAULT '') WITHOUT ROWID"
    )
    with scan.scratch_database(table) as scratch:
        scratch.executemany(
            "INSERT INTO threads (thread, commits, bytes) VALUES (?, 1, ?) ON CONFLICT (thread)"
            " DO UPDATE SET commits = commits + 1, bytes = bytes + excluded.bytes",
            (
                (c.thread_id, len(c.body))
                for c in counted(scan.commits_so_far(event_store), progress, "Measuring")
            ),
        )
        scratch.executemany(
            "UPDATE threads SET graph = ?, status = ? WHERE thread = ?",
            ((head.graph, public(head.status), head.thread_id) for head in scan.heads(event_store)),
        )

        def by(column: str, limit: int = -1) -> dict[str, Usage]:
            query = f"SELECT {column}, {_SUMS} FROM threads GROUP BY 1 ORDER BY 4 DESC, 1 LIMIT ?"
            return {name: Usage(*sums) for name, *sums in scratch.execute(query, [limit])}

        total = Usage(*scratch.execute(f"SELECT {_SUMS} FROM threads").fetchone())
        parts = dict(event_store.with_retry(event_store.backend.sizes))
        return Stats(parts, total, by("graph"), by("status"), by("thread", largest))
