"""SQLite's tables and statements.

Erasure shapes them. `secure_delete` zeroes a deleted row, but when SQLite moves rows to balance
its pages it leaves copies in their unused parts, which no later DELETE reaches. So data never
moves here. Commits are added only at the end of their table, and are blanked in place, which also
keeps their cursors from being used again. A snapshot follows a page of padding, which puts all of
it in overflow pages.
"""

from foldline.adapters.logs.statements import Dialect

# A commit changes a few bytes on each of several pages, so a new file gets small ones.
SETTINGS = """
    PRAGMA page_size = 1024;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON;
"""

_ADD_COUNT = (
    "INSERT INTO foldline_counts SELECT {0}, {1} WHERE {2}"
    " ON CONFLICT (status) DO UPDATE SET threads = threads + excluded.threads"
)
_ENTERS = _ADD_COUNT.format("NEW.status", 1, "NEW.status <> 'running'")
_LEAVES = _ADD_COUNT.format("OLD.status", -1, "OLD.status <> 'running'")

# Running threads are few, and are counted in the heads' index. So a new run's first commit adds no page.
COUNTS = (
    "CREATE TABLE IF NOT EXISTS foldline_counts (status TEXT PRIMARY KEY, threads INTEGER) WITHOUT ROWID",
    "INSERT OR IGNORE INTO foldline_counts"
    " SELECT status, COUNT(*) FROM foldline_heads WHERE status <> 'running' GROUP BY status",
    f"CREATE TRIGGER IF NOT EXISTS foldline_count_new AFTER INSERT ON foldline_heads BEGIN {_ENTERS}; END",
    f"CREATE TRIGGER IF NOT EXISTS foldline_count_gone AFTER DELETE ON foldline_heads BEGIN {_LEAVES}; END",
    "CREATE TRIGGER IF NOT EXISTS foldline_count_moved AFTER UPDATE OF status ON foldline_heads"
    f" WHEN OLD.status <> NEW.status BEGIN {_LEAVES}; {_ENTERS}; END",
)

DIALECT = Dialect(
    parameter="?",
    now="CAST(ROUND((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000",
    has_log="SELECT 1 FROM sqlite_master WHERE name = 'foldline_format'",
    begin=("BEGIN IMMEDIATE",),
    kept_counts="SELECT * FROM foldline_counts"
    " UNION ALL SELECT 'running', COUNT(*) FROM foldline_heads WHERE status = 'running'",
    add_count=_ADD_COUNT.format("?", "?", "1"),
    erase_commits=(
        "UPDATE foldline_format"
        " SET blank = blank + (SELECT COUNT(*) FROM foldline_commits WHERE thread_id = ?)",
        "UPDATE foldline_commits SET thread_id = NULL, position = NULL, hash = NULL, body = NULL"
        " WHERE thread_id = ?",
    ),
    # Not every build can count pages by table, so these are the bytes of rows and index entries.
    sizes="""
        SELECT 'commits', SUM(2 * LENGTH(thread_id) + LENGTH(body) + 56) FROM foldline_commits
        UNION ALL SELECT 'snapshots', SUM(LENGTH(padding) + LENGTH(body)) FROM foldline_snapshots
        UNION ALL SELECT 'records', SUM(2 * LENGTH(record_key) + LENGTH(body)) FROM foldline_records
        UNION ALL SELECT 'heads', SUM(3 * LENGTH(thread_id || status) + 2 * LENGTH(graph) + 88)
            FROM foldline_heads
        UNION ALL SELECT 'labels', SUM(2 * LENGTH(label || thread_id) + 12) FROM foldline_labels
        UNION ALL SELECT 'claims', SUM(LENGTH(claim || thread_id) + 6) FROM foldline_claims
    """,
)

# Once half of the rows are blank, writing the others anew frees their pages, at a constant cost
# for each erased commit. The last row always stays, as the next cursor follows from it.
MOSTLY_BLANK = """
    SELECT 1 FROM foldline_format
    WHERE blank > 256 AND 2 * blank + removed > (SELECT MAX(seq) FROM foldline_commits)
"""
COMPACT = (
    "CREATE TABLE foldline_kept (seq INTEGER PRIMARY KEY, thread_id, position, hash, body)",
    "INSERT INTO foldline_kept SELECT * FROM foldline_commits"
    " WHERE body IS NOT NULL OR seq = (SELECT MAX(seq) FROM foldline_commits) ORDER BY seq",
    "DELETE FROM foldline_commits",
    "INSERT INTO foldline_commits SELECT * FROM foldline_kept ORDER BY seq",
    "DROP TABLE foldline_kept",
    "UPDATE foldline_format SET removed = removed + blank, blank = 0",
)


def tables(page_size: int) -> list[str]:
    definitions = [
        """TABLE foldline_format (
            id INTEGER PRIMARY KEY, version INTEGER NOT NULL, log_id TEXT NOT NULL,
            blank INTEGER NOT NULL DEFAULT 0, removed INTEGER NOT NULL DEFAULT 0)""",
        """TABLE foldline_commits (
            seq INTEGER PRIMARY KEY, thread_id TEXT, position INTEGER, hash BLOB, body BLOB)""",
        """INDEX foldline_commits_by_thread ON foldline_commits (thread_id, position)
            WHERE thread_id IS NOT NULL""",
        """TRIGGER foldline_commits_are_final BEFORE UPDATE ON foldline_commits
            WHEN COALESCE(NEW.thread_id, NEW.position, NEW.hash, NEW.body) IS NOT NULL OR NEW.seq != OLD.seq
            BEGIN SELECT RAISE(ABORT, 'a Foldline commit cannot be changed'); END""",
        """TABLE foldline_heads (
            thread_id TEXT PRIMARY KEY, position INTEGER NOT NULL, last_hash BLOB NOT NULL,
            status TEXT NOT NULL, graph TEXT NOT NULL, since INTEGER NOT NULL, owner TEXT,
            wake_at INTEGER) WITHOUT ROWID""",
        "INDEX foldline_heads_by_status ON foldline_heads (status, since, thread_id)",
        "INDEX foldline_heads_by_graph ON foldline_heads (status, graph, since, thread_id)",
        "INDEX foldline_heads_by_wake ON foldline_heads (graph, wake_at) WHERE wake_at IS NOT NULL",
        "TABLE foldline_labels (label TEXT, thread_id TEXT, PRIMARY KEY (label, thread_id)) WITHOUT ROWID",
        "INDEX foldline_labels_by_thread ON foldline_labels (thread_id)",
        "TABLE foldline_claims (claim TEXT PRIMARY KEY, thread_id TEXT NOT NULL) WITHOUT ROWID",
        f"""TABLE foldline_snapshots (
            thread_id TEXT PRIMARY KEY, position INTEGER NOT NULL,
            padding BLOB NOT NULL DEFAULT (zeroblob({page_size})), body BLOB NOT NULL)""",
        "TABLE foldline_leases (owner TEXT PRIMARY KEY, expires_at INTEGER NOT NULL) WITHOUT ROWID",
        "TABLE foldline_records (record_key BLOB PRIMARY KEY, body BLOB NOT NULL)",
    ]
    return [*(f"CREATE {each.replace(' ', ' IF NOT EXISTS ', 1)}" for each in definitions), *COUNTS]
