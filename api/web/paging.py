"""Page cursors: a position in a list of threads, as text that a client sends back."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Annotated

import msgspec

from foldline.kernel.errors import InvalidArgument
from foldline.kernel.model import checked_id

_Micros = Annotated[int, msgspec.Meta(ge=0, lt=2**57)]


def encode_cursor(since: int, thread_id: str) -> str:
    return urlsafe_b64encode(msgspec.json.encode([since, thread_id])).decode().rstrip("=")


def decode_cursor(cursor: str) -> tuple[int, str]:
    try:
        since, thread_id = msgspec.json.decode(urlsafe_b64decode(cursor + "=="), type=tuple[_Micros, str])
    except (ValueError, msgspec.DecodeError):
        raise InvalidArgument("after must be the `next` of the page before") from None
    return since, checked_id(thread_id, "thread id")
