"""Masking the credentials that errors tend to carry: in URLs, connection strings and HTTP headers."""

import re
from typing import Final

from msgspec.msgpack import Ext

from foldline.kernel.values.form import Code, Stored, pack, unpack

_MASK: Final = "***"
_HEADER: Final = r"(?:authorization|cookie|api[-_]?key|auth[-_]token|access[-_]token)"
_PARAMETER: Final = r"key|token|secret|pass|pwd|sig|auth(?!or(?!i))|credential|jwt|session|appid"
_SECRET_NAME: Final = rf"(?i)(?:{_HEADER}|password|passwd|secret|secret[-_]key)$"

# Group 1 stays, and the rest of a match is masked. Repeats are bounded, so that a scan is linear.
# They are compiled on first use, which most programs never come to.
_PATTERNS: Final = (
    r"(://[^\s:/@'\"]{0,200}:)(?!\d{1,5}(?:[/?#'\",)]|$))[^\s'\"]{1,500}(?=@)",
    r"(?i)(https?://)[^\s:/?#@'\"]{1,500}(?=@)",
    rf"(?i)([?&#;](?=[\w.%-]{{0,60}}?(?:{_PARAMETER}))[\w.%-]{{1,80}}=)[^\s&#'\"\\<>)]+",
    r"(?i)(\b(?:password|pwd)=)(?:'[^']{0,500}'|[^\s&;'\"\\)]+)",
    rf"(?i)({_HEADER}\\?['\"][:,] ?b?\\?['\"])[^'\"\\]+",
    r"(?i)(\bauthorization: ?(?:bearer |basic |token )?)[^\s'\"]+",
    r"(\bBearer )(?=[a-zA-Z]{0,40}[\d._-])[\w.~+/=-]{8,}",
    r"(/bot\d{1,20}(?::|%3A)|hooks\.slack\.com/services/)[\w/-]+",
)
_SUSPECT: Final = re.compile(r"[=@]|[:,] ?b?\\?['\"]|ation:|ATION:|Bearer |/bot|hooks\.")


def redact(text: str) -> str:
    if _SUSPECT.search(text):
        for pattern in _PATTERNS:
            text = re.sub(pattern, rf"\g<1>{_MASK}", text)
    return text


def is_secret_name(name: object) -> bool:
    return isinstance(name, str) and re.search(_SECRET_NAME, name) is not None


def redact_stored(stored: Stored, name: str = "") -> Stored:
    """Masks all text in a stored value that has this name. A response's body stays as it was sent."""
    cls = type(stored)
    if name.endswith("body"):
        return stored
    if cls is str:
        return _MASK if is_secret_name(name) else redact(stored)
    if cls is list:
        is_header = len(stored) == 2 and is_secret_name(stored[0]) and type(stored[1]) in (str, bytes)
        return [stored[0], _MASK] if is_header else list(map(redact_stored, stored))
    if cls is dict:
        return {key: redact_stored(item, key) for key, item in stored.items()}
    if cls is Ext:
        payload = unpack(stored)
        if stored.code in (Code.DICT, Code.ORDERED_DICT):
            flat = [redact_stored(payload[at : at + 2]) for at in range(0, len(payload), 2)]
            return pack(stored.code, [item for pair in flat for item in pair])
        return pack(stored.code, redact_stored(payload))
    return stored
