"""The keys of store items in a backend's records.

    si <namespace> 00 <key> 00 <version>      the body
    si <namespace> 00 <key> 00 <version> r    when it was last read, if it expires

A version's place is `<namespace> 00 <created> <key> 00 <version>`, which sorts as a search's results do.

    so <place>           lists an item that is not indexed
    xo <place>           lists one that is
    xs <term> <place>    an entry of the index

A version is `<updated> <nonce> <created> <lifetime>`. Under `xo` and `xs`, the place of one that never
expires ends after the nonce.

Each label ends in 01, and 00 and 01 are escaped in text. Namespaces therefore sort as tuples do,
and one is a prefix of another only by whole labels.
"""

import re
import struct
from functools import lru_cache
from typing import Final

from msgspec import Struct

from foldline.kernel.errors import LimitExceeded
from foldline.kernel.log import MAX_RECORD_KEY, search
from foldline.store.base import Namespace

ITEMS: Final = b"si"
READ: Final = b"r"
UNINDEXED: Final = b"so"
INDEXED: Final = search.INDEX + b"o"
ENTRIES: Final = search.INDEX + b"s"

TIME_BYTES: Final = 8
_VERSION: Final = struct.Struct(">Q4sQQ")
_NO_LIFETIME: Final = bytes(TIME_BYTES)
_SPARED: Final = 2 * TIME_BYTES  # by a short place
MAX_NAME: Final = MAX_RECORD_KEY - len(UNINDEXED) - TIME_BYTES - _VERSION.size


def _escape(text: str) -> bytes:
    if text.isprintable():
        return text.encode()
    return re.sub(rb"[\0-\2]", lambda m: bytes([2, m[0][0] + 2]), text.encode(errors="surrogatepass"))


def _unescape(data: bytes) -> str:
    if 2 in data:
        data = re.sub(rb"\x02(.)", lambda m: bytes([m[1][0] - 2]), data)
    return data.decode(errors="surrogatepass")


@lru_cache(maxsize=256)
def labels_of(namespace: Namespace) -> bytes:
    return b"\1".join([*map(_escape, namespace), b""])


@lru_cache(maxsize=256)
def _namespace(labels: bytes) -> Namespace:
    return tuple(map(_unescape, labels.split(b"\1")[:-1]))


def name_of(namespace: Namespace, key: str) -> bytes:
    """The bytes that stand for an item, whatever its version."""
    name = b"%b\0%b\0" % (labels_of(namespace), _escape(key))
    if len(name) > MAX_NAME:
        raise LimitExceeded(f"a namespace and key take {len(name)} bytes together; the limit is {MAX_NAME}")
    return name


class Version(Struct, frozen=True, gc=False):
    body_key: bytes
    updated: int
    nonce: bytes
    created: int
    lifetime: int  # 0 for an item that never expires

    @property
    def name(self) -> bytes:
        return self.body_key[len(ITEMS) : -_VERSION.size]

    @property
    def address(self) -> tuple[Namespace, str]:
        labels, key, _ = self.body_key[len(ITEMS) :].split(b"\0", 2)
        return _namespace(labels), _unescape(key)

    @property
    def place(self) -> bytes:
        labels, _, rest = self.body_key[len(ITEMS) :].partition(b"\0")
        return b"%b\0%b%b" % (labels, self.created.to_bytes(TIME_BYTES), rest)

    @property
    def short_place(self) -> bytes:
        return self.place if self.lifetime else self.place[:-_SPARED]


def new_version(name: bytes, updated: int, nonce: bytes, created: int, lifetime: int) -> Version:
    key = ITEMS + name + _VERSION.pack(updated, nonce, created, lifetime)
    return Version(key, updated, nonce, created, lifetime)


def version_of(record_key: bytes) -> Version:
    """From the key of its body, or of the time when it was read."""
    start = record_key.index(0, record_key.index(0) + 1) + 1
    return Version(record_key[: start + _VERSION.size], *_VERSION.unpack_from(record_key, start))


def version_at(place: bytes) -> Version:
    """From its place, short or not."""
    start = place.index(0) + 1
    key = ITEMS + place[:start] + place[start + TIME_BYTES :]
    if len(place) - place.index(0, start + TIME_BYTES) <= _VERSION.size:
        key += place[start : start + TIME_BYTES] + _NO_LIFETIME
    return Version(key, *_VERSION.unpack(key[-_VERSION.size :]))
