"""Opening the log and the thread that a command names."""

import os

from foldline.kernel.decide import require_existing
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.model import Thread, checked_thread_id
from foldline.log import Log, connect

_PATIENCE = 3.0  # seconds for which a person at a prompt waits for a database that is away


def open_log(url: str | None, *, create: bool = False, patient: bool = False) -> Log:
    """The log of `--log`, with the key in FOLDLINE_KEY. `patient` is for commands that keep running."""
    if not url:
        raise InvalidArgument("name the log with --log URL or FOLDLINE_LOG, such as sqlite:///orders.db")
    log = connect(url, create=create, key=os.environ.get("FOLDLINE_KEY"))
    if not patient:
        log.event_store.retry_seconds = _PATIENCE
    return log


def existing_thread(log: Log, thread_id: str) -> Thread:
    thread = log.event_store.load(checked_thread_id(thread_id)).thread
    require_existing(thread)
    return thread
