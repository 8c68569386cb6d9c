"""Opening the log and the thread that a command names."""

import os

from foldline.kernel.decide import require_existing
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.model import Thread, checked_thread_id
from foldline.log import Log, connect

_TIMEOUT = 3.0  # seconds for which an interactive command retries an unreachable database


def open_log(url: str | None, *, create: bool = False, long_running: bool = False) -> Log:
    """The log of `--log`, with the key in FOLDLINE_KEY. `long_running` keeps the usual retry time."""
    if not url:
        raise InvalidArgument("name the log with --log URL or FOLDLINE_LOG, such as sqlite:///orders.db")
    log = connect(url, create=create, key=os.environ.get("FOLDLINE_KEY"))
    if not long_running:
        log.event_store.retry_seconds = _TIMEOUT
    return log


def existing_thread(log: Log, thread_id: str) -> Thread:
    thread = log.event_store.load(checked_thread_id(thread_id)).thread
    require_existing(thread)
    return thread
