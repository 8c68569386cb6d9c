"""The connection to MongoDB: what it must be like, how it writes, and what its failures mean."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import pymongo
from pymongo import errors, monitoring
from pymongo.client_session import ClientSession
from pymongo.read_concern import ReadConcern
from pymongo.uri_parser import parse_uri

from foldline.adapters.logs.urls import redact, scrub
from foldline.kernel.errors import InvalidArgument, LogError, LogUnavailable

T = TypeVar("T")
Document = dict[str, Any]
Session = ClientSession

STALL = 2.0
"""Seconds for which a silent transaction may stand in another writer's way."""

_TRANSACTION_WAIT = 20.0
_DURABLE: Document = {"w": "majority", "j": True}
_REQUIRED_OPTIONS = {"w": "majority", "journal": True, "readpreference": "primary"}
_DEFAULT_OPTIONS: Document = {
    "serverselectiontimeoutms": 10_000,
    "connecttimeoutms": 5_000,
    "sockettimeoutms": 60_000,
}
_MONGODB_5 = 13  # the wire version that brought snapshot reads outside transactions
_MONGODB_6 = 17  # and collectionUUID
_DUPLICATE_KEY = 11000
_COLLECTION_REPLACED = 361
_UNAUTHORIZED = 13
# Timeouts, conflicts, interruptions, shutdowns, elections, and snapshots that have aged out.
_TRANSIENT = {24, 50, 64, 89, 91, 112, 134, 189, 239, 246, 251, 262, 10107, 11600, 11601, 11602, 13435, 13436}


class _Connections(monitoring.ConnectionPoolListener):
    def __init__(self) -> None:
        self.generation = 0

    def advance(self, event: object = None) -> None:
        self.generation += 1

    def _ignore(self, event: object) -> None:
        pass

    pool_cleared = connection_created = advance
    pool_created = pool_ready = pool_closed = connection_ready = connection_closed = _ignore
    connection_check_out_started = connection_check_out_failed = _ignore
    connection_checked_out = connection_checked_in = _ignore


class Server:
    def __init__(self, url: str) -> None:
        self._connections = _Connections()
        self._wire_version = 0
        self._url = url
        self.name = redact(url)
        try:
            parsed = parse_uri(url)
            options = {name.lower(): value for name, value in parsed["options"].items()}
            database = parsed["database"] or "foldline"
            self._application = f"foldline {database}"
            self._client: pymongo.MongoClient[Document] = pymongo.MongoClient(
                url,
                **{name: value for name, value in _DEFAULT_OPTIONS.items() if name not in options},
                w="majority",
                journal=True,
                readConcernLevel="majority",
                retryWrites=False,  # only the kernel can tell whether a write needs sending again
                maxPoolSize=None,  # a heartbeat must never wait for a connection
                appname=self._application,
                connect=False,
                event_listeners=[self._connections],
            )
            self.database = self._client[database]
        except (ValueError, errors.PyMongoError) as error:
            raise InvalidArgument(f"{self.name} cannot be used: {scrub(error, url)}") from None
        for name, value in _REQUIRED_OPTIONS.items():
            if options.get(name, value) != value:
                raise LogError(
                    f"with its option {name}, {self.name} could lose or hide an "
                    f"acknowledged write: remove the option, or set {name}={str(value).lower()}"
                )

    def admit(self) -> None:
        """Refuse a server that could lose an acknowledged write."""
        hello = self._client.admin.command("hello")
        if "setName" not in hello:
            raise LogError(
                f"{self.name} is not a replica set, which the log needs for its transactions: connect to "
                "one, or set replication.replSetName (--replSet) and run rs.initiate(); one node is enough"
            )
        self._wire_version = hello["maxWireVersion"]
        if self._wire_version < _MONGODB_5:
            raise LogError(f"{self.name} is too old: the log needs MongoDB 5.0 or later")
        try:
            persistent = self._client.admin.command("serverStatus")["storageEngine"]["persistent"]
        except errors.OperationFailure as error:
            if error.code != _UNAUTHORIZED:
                raise
            return  # a user with only readWrite may not ask
        if not persistent:
            raise LogError(f"{self.name} keeps no journal on disk: set storage.engine to wiredTiger")

    @property
    def generation(self) -> int:
        """Rises whenever the server may have been restarted or restored."""
        return self._connections.generation

    def pin(self, collection: str) -> Document:
        """Fields that make a write fail once the collection has been dropped and made again."""
        found = next(self.database.list_collections(filter={"name": collection}), None)
        return {"collectionUUID": found["info"]["uuid"]} if found and self._wire_version >= _MONGODB_6 else {}

    @contextlib.contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except errors.PyMongoError as error:
            # The full text of a write error can quote the documents.
            details = getattr(error, "details", None) or {}
            cause = details.get("errmsg", error) if isinstance(details, dict) else error
            if isinstance(error, errors.BulkWriteError):
                cause = (details["writeErrors"] or details["writeConcernErrors"])[0]["errmsg"]
            if (
                isinstance(error, errors.ConnectionFailure | errors.WriteConcernError)
                or getattr(error, "code", None) in _TRANSIENT
                or getattr(error, "code", None) == _COLLECTION_REPLACED
                or error.timeout
                or error.has_error_label("UnknownTransactionCommitResult")
            ):
                self._connections.advance()
                raise LogUnavailable(f"{self.name} is unavailable: {scrub(cause, self._url)}") from None
            raise LogError(f"{self.name} refused a command: {scrub(cause, self._url)}") from None

    def write(self, command: Document) -> set[int]:
        """Run a write durably, outside a transaction; give the statements that met a duplicate key."""
        try:
            reply = self.database.command(command, writeConcern=_DURABLE, maxTimeMS=int(STALL * 1500))
            faults = reply.get("writeErrors", ())
            for fault in faults:
                if fault["code"] != _DUPLICATE_KEY:
                    raise errors.OperationFailure(fault["errmsg"], fault["code"], fault)
            if fault := reply.get("writeConcernError"):
                raise errors.WriteConcernError(fault["errmsg"], fault["code"], fault)
        except errors.OperationFailure as error:
            if error.timeout:
                self._abort_stalled()
            raise
        return {fault["index"] for fault in faults}

    def transact(self, work: Callable[[Session], T]) -> T:
        """The driver calls `work` again only when the attempt before has surely been rolled back."""
        began = checked = time.monotonic()

        def attempt(session: Session) -> T:
            nonlocal checked
            now = time.monotonic()
            if now - began > _TRANSACTION_WAIT:
                raise LogUnavailable(f"{self.name} has taken no transaction for {_TRANSACTION_WAIT:g} s")
            if now - checked > STALL / 4:
                checked = now
                self._abort_stalled()
            return work(session)

        with self._client.start_session(causal_consistency=False) as session:
            return session.with_transaction(attempt, ReadConcern("snapshot"))

    def moment(self) -> Session:
        """A session whose reads all see one moment."""
        return self._client.start_session(snapshot=True)

    def close(self) -> None:
        self._client.close()

    def _abort_stalled(self) -> None:
        """MongoDB lets the transaction of a dead process hold its documents for a minute or more.

        Aborting one is safe: if its process lives after all, that tries again.
        """
        admin = self._client.admin.with_options(read_concern=ReadConcern("local"))
        silent = {
            "type": "idleSession",
            "appName": self._application,
            "transaction.timeInactiveMicros": {"$gt": STALL * 1e6},
        }
        with contextlib.suppress(errors.OperationFailure):  # where it is not allowed, we can only wait
            found = admin.aggregate([{"$currentOp": {"idleSessions": True}}, {"$match": silent}])
            if sessions := [{"id": operation["lsid"]["id"]} for operation in found]:
                admin.command("killSessions", sessions)  # an empty list would mean all of them
