"""The tables of LangGraph's SQLite and PostgreSQL savers, over read-only connections."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from foldline.adapters.logs.urls import redact, scrub, split
from foldline.kernel.errors import InvalidArgument, LogError, MissingExtra
from foldline.migrate._decoding import Blob, Decoder

_ONE_CHECKPOINT = "thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"


class Checkpoint(NamedTuple):
    id: str
    parent: str | None
    metadata: dict[str, Any]
    body: dict[str, Any]  # with its values under "channel_values"


class Write(NamedTuple):
    task: str
    channel: str
    value: Blob


class Saver(ABC):
    _placeholder: str
    _begin: str
    _writes_table: str
    _value_column: str

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        columns = connection.execute(f"SELECT * FROM {self._writes_table} LIMIT 0").description
        self._write_order = "task_path, " * any(column[0] == "task_path" for column in columns)

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        return list(self._connection.execute(query.replace("?", self._placeholder), parameters))

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Reads within it agree with each other, though the old application may still be writing."""
        self._connection.execute(self._begin)
        try:
            yield
        finally:
            self._connection.execute("ROLLBACK")

    def thread_ids(self) -> list[str]:
        return sorted(id for (id,) in self._rows("SELECT DISTINCT thread_id FROM checkpoints"))

    def latest(self, thread_id: str) -> dict[str, str]:
        """The id of the last checkpoint in each namespace: "" for the graph, and one per subgraph call."""
        query = "SELECT checkpoint_ns, max(checkpoint_id) FROM checkpoints WHERE thread_id = ? GROUP BY 1"
        return dict(self._rows(query, thread_id))

    def writes(self, thread_id: str, namespace: str, checkpoint_id: str) -> list[Write]:
        """What the tasks of the step after a checkpoint have written, in the order in which it applies."""
        rows = self._rows(
            f"SELECT task_id, channel, type, {self._value_column} FROM {self._writes_table} "
            f"WHERE {_ONE_CHECKPOINT} ORDER BY {self._write_order}task_id, idx",
            *(thread_id, namespace, checkpoint_id),
        )
        return [Write(task, channel, Blob(*value)) for task, channel, *value in rows]

    def checkpoint(self, decoder: Decoder, thread_id: str, namespace: str, id: str) -> Checkpoint | None:
        columns = "parent_checkpoint_id, type, checkpoint, metadata"
        query = f"SELECT {columns} FROM checkpoints WHERE {_ONE_CHECKPOINT}"
        for parent, *row in self._rows(query, thread_id, namespace, id):
            body, metadata = self._contents(decoder, thread_id, namespace, *row)
            return Checkpoint(id, parent, metadata, body)
        return None

    @abstractmethod
    def _contents(
        self, decoder: Decoder, thread_id: str, namespace: str, encoding: str, body: Any, metadata: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]: ...


class _Sqlite(Saver):
    _placeholder, _begin, _writes_table, _value_column = "?", "BEGIN", "writes", "value"

    def _contents(
        self, decoder: Decoder, thread_id: str, namespace: str, encoding: str, body: Any, metadata: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        return decoder.decode(Blob(encoding, body)), msgspec.json.decode(metadata)


class _Postgres(Saver):
    _placeholder, _writes_table, _value_column = "%s", "checkpoint_writes", "blob"
    _begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"

    def _contents(
        self, decoder: Decoder, thread_id: str, namespace: str, encoding: str, body: Any, metadata: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Numbers and text are in the checkpoint itself. Other values are rows, by channel and version."""
        versions = body["channel_versions"]
        rows = self._rows(
            "SELECT channel, type, blob FROM checkpoint_blobs WHERE thread_id = ? AND checkpoint_ns = ? "
            "AND type <> 'empty' AND (channel, version) IN (SELECT * FROM unnest(?::text[], ?::text[]))",
            *(thread_id, namespace, list(versions), [str(version) for version in versions.values()]),
        )
        values = {channel: decoder.decode(Blob(*value)) for channel, *value in rows}
        return body | {"channel_values": (body.get("channel_values") or {}) | values}, metadata


@contextmanager
def open_saver(url: str) -> Iterator[Saver]:
    if not isinstance(url, str):
        raise InvalidArgument(f"the source is the URL of a saver's database, not a {type(url).__name__}")
    url = url.strip()
    scheme, _, rest = url.partition(":")
    kind: type[Saver]
    driver: Any
    if scheme == "sqlite" and rest.startswith("///"):
        kind, driver = _Sqlite, sqlite3
        target = f"{Path(rest[3:]).expanduser().absolute().as_uri()}?mode=ro"
        options: dict[str, Any] = {"uri": True, "isolation_level": None}
    elif scheme in ("postgres", "postgresql"):
        try:
            import psycopg
        except ImportError as error:
            raise MissingExtra("postgres", "importing from PostgreSQL") from error
        split(url)
        kind, driver, target = _Postgres, psycopg, url
        options = {"autocommit": True, "prepare_threshold": None}
    else:
        raise InvalidArgument(
            f"{redact(url)!r} is not the URL of a saver: write sqlite:///checkpoints.db or postgresql://host/db"
        )
    try:
        with closing(driver.connect(target, **options)) as connection:
            yield kind(connection)
    except driver.Error as error:
        raise LogError(f"cannot read a LangGraph saver at {redact(url)}: {scrub(error, url)}") from None
