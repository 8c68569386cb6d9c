"""One open log for all savers that name the same database, since programs often make one per request."""

import os
import threading
import weakref
from contextlib import suppress

from msgspec import Struct

from foldline._maintenance.log_identity import identities
from foldline.kernel.errors import LogError
from foldline.kernel.log import EventStore
from foldline.log import connect


class _Use(Struct):
    identity: object
    savers: int = 0  # that have not been closed


_LOCK = threading.Lock()
_BY_URL: weakref.WeakValueDictionary[str, EventStore] = weakref.WeakValueDictionary()
_USES: weakref.WeakKeyDictionary[EventStore, _Use] = weakref.WeakKeyDictionary()


def acquire(url: str) -> EventStore:
    with _LOCK:
        event_store = _BY_URL.get(url)
        if event_store is None or not _is_current(event_store, url):
            event_store = connect(url).event_store
            _USES[event_store] = _Use(_identity(event_store, url))
            if url != "memory:":
                _BY_URL[url] = event_store
        _USES[event_store].savers += 1
        return event_store


def release(event_store: EventStore) -> None:
    with _LOCK:
        use = _USES[event_store]
        use.savers -= 1
        if not use.savers:
            event_store.close()


def _is_current(event_store: EventStore, url: str) -> bool:
    """False once it is closed, or its file or tables were removed, as test suites do between tests."""
    with suppress(LogError, FileNotFoundError):
        return _identity(event_store, url) == _USES[event_store].identity
    return False


def _identity(event_store: EventStore, url: str) -> object:
    file = os.stat(url.removeprefix("sqlite:///")).st_ino if url.startswith("sqlite:") else None
    return file, identities(event_store)
