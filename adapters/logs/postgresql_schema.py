"""PostgreSQL's tables, and the functions that make an append one round trip.

The functions keep their plans on the server, so they are quick behind PgBouncer too. They name
their schema, so they work on an application's connection whatever its search path. They forbid
sequential scans, because a plan made for a small table would outlive its growth.

The feed: before a transaction draws its first cursor, it takes a shared advisory lock whose key is
the sequence's current value. Writers never wait on these locks. A reader takes the lowest key as
its horizon, since every cursor up to there belongs to a transaction that has ended.

Ends: a process that waits for results holds another shared advisory lock. A commit that ends a thread
sends a notification only if it finds that lock taken, since notifying commits go one at a time.
"""

import re
from functools import cache

from foldline.adapters.logs.statements import Dialect
from foldline.kernel.log import ENDS

# A scan of the catalogue sees tables that another process has just made; a cached lookup may not.
LOG_SCHEMA = """
    SELECT nspname::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relname = 'foldline_format' AND nspname = ANY (current_schemas(false))
    ORDER BY array_position(current_schemas(false), nspname) LIMIT 1
"""

_DURABLE = (
    "CASE WHEN current_setting('synchronous_commit') = 'off'"
    " THEN set_config('synchronous_commit', 'on', true) END"
)
_JOIN_FEED = (
    "pg_advisory_xact_lock_shared({0}::regclass::oid::int,"
    " COALESCE(pg_sequence_last_value({0}), 0)::bit(32)::int)"
)
_ANNOUNCE_END = (
    "CASE WHEN pg_try_advisory_lock(hashtext('{0}_ends')) THEN pg_advisory_unlock(hashtext('{0}_ends'))::text"
    " ELSE pg_notify('{0}_ends', {1})::text END"
)
_WAKE = "pg_notify('{0}', '')"
LISTEN_FOR_ENDS = "LISTEN {0}_ends; SELECT pg_advisory_lock_shared(hashtext('{0}_ends'))"

DIALECT = Dialect(
    parameter="${}",
    now="(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000)::bigint",
    has_log=LOG_SCHEMA,
    begin=(f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT {_DURABLE}",),
    horizon="SELECT CASE WHEN allowed THEN foldline_horizon() END, allowed"
    " FROM has_sequence_privilege('foldline_cursors', 'SELECT, USAGE') AS allowed",
    kept_counts="SELECT * FROM foldline_counted()",
    add_count="INSERT INTO foldline_counts VALUES ($1, $2)",
    lock_heads=("SET LOCAL lock_timeout = '5s'; LOCK TABLE foldline_heads",),
    sizes=f"""
        SELECT relname::text, pg_total_relation_size(c.oid)
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind = 'r' AND starts_with(relname, 'foldline_') AND nspname = ({LOG_SCHEMA})
    """,
)

STEP_SETTINGS = "SET enable_seqscan = off; SET jit = off"  # a scan that is forbidden looks worth compiling

PUT_RECORDS = f"""
    WITH given AS (SELECT * FROM unnest($1::bytea[], $2::bytea[]) AS r (k, v)),
    dropped AS (
        DELETE FROM foldline_records WHERE record_key = ANY (ARRAY(SELECT k FROM given WHERE v IS NULL))),
    put AS (
        INSERT INTO foldline_records SELECT k, v FROM given WHERE v IS NOT NULL ORDER BY k
        ON CONFLICT (record_key) DO UPDATE SET body = excluded.body)
    SELECT {_DURABLE}
""".encode()

_IN_RANGE = "FROM foldline_records WHERE record_key >= $1 AND record_key < $2 ORDER BY record_key"
RECORDS_IN_RANGE = f"SELECT record_key, body {_IN_RANGE}".encode()
# Subqueries hide the arrays' lengths from the planner, which would otherwise plan each call anew.
SWAP_RECORDS = f"""
    WITH same AS (SELECT WHERE ARRAY(SELECT record_key {_IN_RANGE}) = $3::bytea[]),
    dropped AS (
        DELETE FROM foldline_records WHERE record_key = ANY ((SELECT $4::bytea[] FROM same)::bytea[])),
    added AS (
        INSERT INTO foldline_records
        SELECT unnest((SELECT $5::bytea[])), unnest((SELECT $6::bytea[])) FROM same)
    SELECT {_DURABLE} FROM same
""".encode()

ADD_LABEL = "INSERT INTO foldline_labels SELECT ?, thread_id FROM moved ON CONFLICT DO NOTHING"
DROP_RECORD = "DELETE FROM foldline_records USING moved WHERE record_key = ?"
PUT_RECORD = (
    "INSERT INTO foldline_records SELECT ?, ? FROM moved"
    " ON CONFLICT (record_key) DO UPDATE SET body = excluded.body"
)


@cache
def step(move_head: str, also: str, tag: str, ends: bool, wakes: bool) -> bytes:
    """A move of the head, `also` one of the above if any, and the commit. It spares the function."""
    calls = [_JOIN_FEED.format("'foldline_cursors'"), _DURABLE]
    calls += [_ANNOUNCE_END.format(tag, "thread_id") + " AS ended"] * ends + [_WAKE.format(tag)] * wakes
    move_head = re.sub(r"\$\d+", "?", move_head)
    return DIALECT.native(
        f"WITH moved AS ({move_head} RETURNING thread_id, position, last_hash, {', '.join(calls)})"
        f"{also and f', also AS ({also})'} INSERT INTO foldline_commits (thread_id, position, hash, body)"
        " SELECT thread_id, position, last_hash, ? FROM moved"
    ).encode()


def filled(script: str, schema: str, cursors: str, tag: str, tail: str) -> str:
    """`schema` is quoted, `cursors` a literal, and `tag` a plain name that is unique to the schema."""
    parts = {"join_feed": _JOIN_FEED.format(cursors), "durable": _DURABLE, "wake": _WAKE.format(tag)}
    parts |= {"announce_end": _ANNOUNCE_END.format(tag, "_thread"), "ends": repr(ENDS)}
    return script.format(s=schema, cursors=cursors, tag=tag, tail=tail, **parts)


TABLES = """
CREATE TABLE {s}.foldline_format (id int PRIMARY KEY, version int NOT NULL, log_id text NOT NULL);

CREATE SEQUENCE {s}.foldline_cursors;
CREATE TABLE {s}.foldline_commits (
    seq bigint PRIMARY KEY DEFAULT nextval({cursors}), position bigint NOT NULL,
    thread_id text COLLATE "C" NOT NULL, hash bytea NOT NULL, body bytea NOT NULL);
ALTER SEQUENCE {s}.foldline_cursors OWNED BY {s}.foldline_commits.seq;
CREATE INDEX foldline_commits_by_thread ON {s}.foldline_commits (thread_id, position);
-- Statistics would keep samples of erased data.
ALTER TABLE {s}.foldline_commits ALTER body SET STATISTICS 0, ALTER hash SET STATISTICS 0;

CREATE OR REPLACE FUNCTION {s}.foldline_refuse_update() RETURNS trigger LANGUAGE plpgsql AS $foldline$
BEGIN RAISE 'a Foldline commit cannot be changed'; END $foldline$;
CREATE TRIGGER foldline_commits_are_final BEFORE UPDATE ON {s}.foldline_commits
    FOR EACH STATEMENT EXECUTE FUNCTION {s}.foldline_refuse_update();

CREATE TABLE {s}.foldline_heads (
    thread_id text COLLATE "C" PRIMARY KEY, position bigint NOT NULL, last_hash bytea NOT NULL,
    status text COLLATE "C" NOT NULL, graph text COLLATE "C" NOT NULL, since bigint NOT NULL,
    owner text COLLATE "C", wake_at bigint) WITH (fillfactor = 85, autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX foldline_heads_by_status ON {s}.foldline_heads (status, since, thread_id);
CREATE INDEX foldline_heads_by_graph ON {s}.foldline_heads (status, graph, since, thread_id);
CREATE INDEX foldline_heads_by_wake ON {s}.foldline_heads (graph, wake_at) WHERE wake_at IS NOT NULL;

CREATE TABLE {s}.foldline_labels (
    label text COLLATE "C", thread_id text COLLATE "C", PRIMARY KEY (label, thread_id));
CREATE INDEX foldline_labels_by_thread ON {s}.foldline_labels (thread_id);
CREATE TABLE {s}.foldline_claims (claim text COLLATE "C" PRIMARY KEY, thread_id text COLLATE "C" NOT NULL);
CREATE TABLE {s}.foldline_snapshots (
    thread_id text COLLATE "C" PRIMARY KEY, position bigint NOT NULL, body bytea NOT NULL);
ALTER TABLE {s}.foldline_snapshots ALTER body SET STATISTICS 0;
CREATE TABLE {s}.foldline_leases (owner text COLLATE "C" PRIMARY KEY, expires_at bigint NOT NULL);
CREATE TABLE {s}.foldline_records (record_key bytea PRIMARY KEY, body bytea NOT NULL);
"""

# A change of status adds rows of +1 and -1, so no commit waits for another. Now and then one also sums up
# the rows that nobody else has locked. Running threads are few, and are counted in the heads' index.
COUNTS = """
CREATE TABLE {s}.foldline_counts (status text COLLATE "C" NOT NULL, threads bigint NOT NULL)
    WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
ALTER TABLE {s}.foldline_counts REPLICA IDENTITY FULL;  -- or a publication would forbid its deletes
CREATE INDEX foldline_counts_by_status ON {s}.foldline_counts (status);  -- its scans pass over dead rows
INSERT INTO {s}.foldline_counts
    SELECT status, COUNT(*) FROM {s}.foldline_heads WHERE status <> 'running' GROUP BY status;
ALTER TABLE {s}.foldline_records ALTER record_key SET STATISTICS 0, ALTER body SET STATISTICS 0;

DO $foldline$
DECLARE
    given record;
BEGIN
    FOR given IN  -- the roles of a migrated log keep working
        SELECT acl.* FROM pg_class, aclexplode(relacl) AS acl WHERE relname = 'foldline_heads'
            AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = {cursors}::regclass)
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', given.privilege_type, $name${s}.foldline_counts$name$,
                       CASE given.grantee WHEN 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END);
    END LOOP;
END $foldline$;

CREATE OR REPLACE FUNCTION {s}.foldline_sum_counts() RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $foldline$
BEGIN
    WITH taken AS (
        DELETE FROM {s}.foldline_counts WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM {s}.foldline_counts WHERE status >= '' FOR UPDATE SKIP LOCKED))
        RETURNING status, threads
    )
    INSERT INTO {s}.foldline_counts
    SELECT status, SUM(threads) FROM taken GROUP BY 1 HAVING SUM(threads) <> 0;
END $foldline$;

CREATE OR REPLACE FUNCTION {s}.foldline_count() RETURNS trigger LANGUAGE plpgsql AS $foldline$
BEGIN
    IF OLD.status = NEW.status THEN
        RETURN NULL;
    END IF;
    IF OLD.status <> 'running' THEN
        INSERT INTO {s}.foldline_counts VALUES (OLD.status, -1);
    END IF;
    IF NEW.status <> 'running' THEN
        INSERT INTO {s}.foldline_counts VALUES (NEW.status, 1);
    END IF;
    -- At a stricter level, a row that another transaction has summed up would fail the application's.
    IF random() < 0.04 AND current_setting('transaction_isolation') = 'read committed' THEN
        PERFORM {s}.foldline_sum_counts();
    END IF;
    RETURN NULL;
END $foldline$;
CREATE TRIGGER foldline_heads_are_counted AFTER INSERT OR UPDATE OF status OR DELETE ON {s}.foldline_heads
    FOR EACH ROW EXECUTE FUNCTION {s}.foldline_count();

CREATE OR REPLACE FUNCTION {s}.foldline_counted() RETURNS TABLE (_status text, _threads bigint)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $foldline$
BEGIN
    RETURN QUERY SELECT status, SUM(threads)::bigint FROM {s}.foldline_counts WHERE status >= '' GROUP BY 1
        UNION ALL SELECT 'running', COUNT(*) FROM {s}.foldline_heads WHERE status = 'running';
END $foldline$;
"""

DROP_FORMAT_1 = """
DROP FUNCTION IF EXISTS {s}.foldline_append(
    text, bigint, bigint, bytea, bytea, text, text, bigint, text, bigint,
    text[], text[], text[], bytea, boolean);
"""

FUNCTIONS = """
-- Gives 0, or 1 for MOVED, or 2 for CLAIMED. A NULL status leaves the indexes as they are.
CREATE OR REPLACE FUNCTION {s}.foldline_append(
    _thread text, _expected bigint, _position bigint, _hash bytea, _body bytea,
    _status text, _graph text, _since bigint, _owner text, _wake_at bigint,
    _labels text[], _claims text[], _releases text[], _snapshot bytea, _erase boolean,
    _expected_hash bytea, _record_keys bytea[], _record_bodies bytea[]
) RETURNS int LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $foldline$
DECLARE
    ignored text;
BEGIN
    IF _claims IS NOT NULL THEN
        BEGIN
            IF {s}.foldline_append(_thread, _expected, _position, _hash, _body, _status, _graph, _since,
                                   _owner, _wake_at, _labels, NULL, NULL, _snapshot, _erase,
                                   _expected_hash, _record_keys, _record_bodies) = 1 THEN
                RETURN 1;
            END IF;
            INSERT INTO {s}.foldline_claims SELECT unnest(_claims), _thread ON CONFLICT DO NOTHING;
            IF NOT _claims <@ ARRAY(
                SELECT claim COLLATE "default" FROM {s}.foldline_claims
                WHERE claim = ANY (_claims) AND thread_id = _thread
            ) THEN
                RAISE SQLSTATE 'FL001';
            END IF;
        EXCEPTION WHEN SQLSTATE 'FL001' THEN
            RETURN 2;
        END;
    ELSE
        IF _status IS NULL THEN
            UPDATE {s}.foldline_heads SET position = _position, last_hash = _hash
            WHERE thread_id = _thread AND position = _expected
                AND last_hash = COALESCE(_expected_hash, last_hash);
        ELSIF _expected = 0 THEN
            INSERT INTO {s}.foldline_heads
            VALUES (_thread, _position, _hash, _status, _graph, _since, _owner, _wake_at)
            ON CONFLICT DO NOTHING;
        ELSE
            UPDATE {s}.foldline_heads SET position = _position, last_hash = _hash, status = _status,
                graph = _graph, since = _since, owner = _owner, wake_at = _wake_at
            WHERE thread_id = _thread AND position = _expected
                AND last_hash = COALESCE(_expected_hash, last_hash);
        END IF;
        IF NOT FOUND THEN
            RETURN 1;
        END IF;
        IF current_setting('foldline.writing', true) IS DISTINCT FROM '{tag}' THEN  -- once a transaction
            ignored := set_config('foldline.writing', '{tag}', true);
            ignored := {join_feed};
            ignored := {durable};
        END IF;
        IF _erase THEN
            DELETE FROM {s}.foldline_commits WHERE thread_id = _thread;
            DELETE FROM {s}.foldline_snapshots WHERE thread_id = _thread;
            DELETE FROM {s}.foldline_labels WHERE thread_id = _thread;
        END IF;
        IF _body IS NOT NULL THEN
            INSERT INTO {s}.foldline_commits (thread_id, position, hash, body)
            VALUES (_thread, _position, _hash, _body);
        END IF;
        IF _labels IS NOT NULL THEN
            INSERT INTO {s}.foldline_labels SELECT unnest(_labels), _thread ON CONFLICT DO NOTHING;
        END IF;
        IF _snapshot IS NOT NULL THEN
            INSERT INTO {s}.foldline_snapshots VALUES (_thread, _position, _snapshot)
            ON CONFLICT (thread_id) DO UPDATE SET position = excluded.position, body = excluded.body;
        END IF;
        IF _record_keys IS NOT NULL THEN
            DELETE FROM {s}.foldline_records WHERE record_key = ANY (ARRAY(
                SELECT k FROM unnest(_record_keys, _record_bodies) AS r (k, v) WHERE v IS NULL));
            INSERT INTO {s}.foldline_records
            SELECT k, v FROM unnest(_record_keys, _record_bodies) AS r (k, v) WHERE v IS NOT NULL ORDER BY k
            ON CONFLICT (record_key) DO UPDATE SET body = excluded.body;
        END IF;
        IF _status IN {ends} THEN
            ignored := {announce_end};
        END IF;
        IF _wake_at IS NOT NULL THEN
            ignored := {wake};
        END IF;
    END IF;
    IF _releases IS NOT NULL THEN
        DELETE FROM {s}.foldline_claims WHERE claim = ANY (_releases) AND thread_id = _thread;
    END IF;
    RETURN 0;
END $foldline$;

CREATE OR REPLACE FUNCTION {s}.foldline_tail(_thread text)
RETURNS TABLE (_position bigint, _hash bytea, _body bytea)
LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $foldline$
BEGIN
    RETURN QUERY {tail};
END $foldline$;

-- A key holds the low 32 bits of a cursor, so it is read as a distance behind the latest one.
CREATE OR REPLACE FUNCTION {s}.foldline_horizon() RETURNS bigint LANGUAGE plpgsql AS $foldline$
DECLARE
    latest bigint := COALESCE(pg_sequence_last_value({cursors}), 0);
BEGIN
    IF pg_is_in_recovery() THEN
        RAISE 'a standby cannot tell which commits are under way; read the feed from the primary';
    END IF;
    RETURN latest - (
        SELECT GREATEST(0, MAX((latest - objid::bigint)::bit(32)::int)) FROM pg_locks
        WHERE locktype = 'advisory' AND objsubid = 2 AND classid = {cursors}::regclass
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    );
END $foldline$;
"""
