"""urllib's `HTTPError`, which is itself the open response."""

import io
import sys
from contextlib import suppress
from typing import Any

from foldline.kernel.values.libraries import MAX_BODY


def is_http_error(error: BaseException) -> bool:
    return isinstance(error, getattr(sys.modules.get("urllib.error"), "HTTPError", ()))


def attributes_of(error: Any) -> dict[str, Any]:
    """Reads the body, and leaves the error with a copy of it for its own callers to read."""
    body = b""
    if isinstance(error.fp, io.BytesIO):
        body = error.fp.getvalue()
    elif error.fp is not None:
        with suppress(Exception):  # the connection is closed or lost
            body = error.fp.read()
        _open(error, body)
    held = {name: value for name, value in vars(error).items() if not _is_of_file(name, value)}
    return held | {"hdrs": [[*pair] for pair in (error.hdrs or {}).items()], "body": body[:MAX_BODY]}


def reopen(error: Any) -> None:
    """Completes an error that has been given what `attributes_of` returned."""
    from http.client import HTTPMessage

    pairs, error.hdrs = vars(error).get("hdrs", ()), HTTPMessage()
    for name, value in pairs:
        error.hdrs[name] = value
    _open(error, vars(error).pop("body", b""))


def _is_of_file(name: str, value: Any) -> bool:
    return name in ("fp", "file", "_closer") or callable(value)  # it caches the methods of its file


def _open(error: Any, body: bytes) -> None:
    for name in [name for name, value in vars(error).items() if _is_of_file(name, value)]:
        del vars(error)[name]
    response = sys.modules["urllib.response"]
    response.addinfourl.__init__(error, io.BytesIO(body), error.hdrs, error.filename, error.code)
