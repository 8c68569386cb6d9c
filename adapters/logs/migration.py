"""When a log of an older format is migrated. Each backend brings its own steps.

Both formats are read alike, so only writing needs the migration. It rewrites no commit: it changes
the tables so that the writes of an older process fail, even one that has been connected all along.
"""

import time
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.log import FORMAT, Backend

LEASE_WAIT = 30.0
"""Seconds for which a migration waits for the leases of older processes to end."""

_POLL = 0.25
_WRITES = ("append", "append_within", "transact", "put_records", "update_records", "drop_snapshot", "beat")


class Migratable(Backend):
    format: int
    """The log's format when it was opened."""

    @abstractmethod
    def migrate(self) -> float:
        """Bring the log to FORMAT and give 0, or change nothing and give the seconds until no lease is live.

        Other processes may do the same at once, and one that died part of the way is continued.
        """


class _InUse(LogError):
    """An older process holds a live lease."""


def prepare(backend: Migratable, name: str, *, create: bool) -> None:
    """Migrate now if the caller may set a log up, or else before its first write.

    So a command that only reads never locks the running application out, and a role that cannot
    write can still read.
    """
    if create:
        try:
            return _migrate(backend, name)
        except _InUse:
            raise
        except LogError:
            pass  # the first write tries again, and reports the cause

    def migrate_and(write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if backend.format < FORMAT:
            _migrate(backend, name)
        return write(*args, **kwargs)

    for method in _WRITES:  # on the instance, so that a log of the current format pays for no check
        setattr(backend, method, partial(migrate_and, getattr(backend, method)))
    return None


def _migrate(backend: Migratable, name: str) -> None:
    deadline = time.monotonic() + LEASE_WAIT
    while left := _try(backend, name):
        if time.monotonic() + left > deadline:
            raise _InUse(
                f"the log at {name} has format {backend.format}, and a process of an older Foldline is "
                "running threads on it. Stop all such processes, then connect again to migrate it"
            )
        time.sleep(min(left, _POLL))
    backend.format = FORMAT


def _try(backend: Migratable, name: str) -> float:
    try:
        return backend.migrate()
    except LogUnavailable:
        raise
    except LogError as error:
        raise LogError(
            f"the log at {name} has format {backend.format} and can only be read until it is migrated. "
            f"Connect once as a user who may alter it. The migration failed with: {error}"
        ) from None
