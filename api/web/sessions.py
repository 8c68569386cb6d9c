"""Login cookies. Each is signed with the token that it stands for, and can be revoked by itself.

A revocation is a record in the log, so it holds for every server process and across restarts.
"""

import hmac
import secrets
from itertools import takewhile

from foldline.kernel.log import EventStore

LIFETIME = 30 * 86400
"""In seconds. Revocations need not be kept longer."""

_REVOKED = b"w"


def sign(secret: str, text: str) -> str:
    return hmac.new(secret.encode(errors="replace"), text.encode(errors="replace"), "sha256").hexdigest()


class Sessions:
    """A cookie is `expiry-nonce.signature`. Its first part is the session's id."""

    def __init__(self, event_store: EventStore) -> None:
        self._event_store = event_store

    def _now(self) -> int:
        return self._event_store.clock.now() // 10**6

    def create(self, secret: str) -> str:
        session = f"{self._now() + LIFETIME:012}-{secrets.token_hex(16)}"
        return f"{session}.{sign(secret, session)}"

    def is_valid(self, cookie: str, secret: str) -> bool:
        session, _, signature = cookie.partition(".")
        if not hmac.compare_digest(sign(secret, session).encode(), signature.encode(errors="replace")):
            return False
        store, key = self._event_store, _key(cookie)
        return not (self._has_expired(key) or store.with_retry(store.backend.get_records, [key]))

    def revoke(self, cookie: str) -> None:
        store = self._event_store
        expired = takewhile(self._has_expired, (key for key, _ in store.records(_REVOKED)))
        records: dict[bytes, bytes | None] = dict.fromkeys(expired)
        store.with_retry(store.backend.put_records, records | {_key(cookie): store.envelope.seal(b"")})

    def _has_expired(self, key: bytes) -> bool:
        return key < _REVOKED + b"%012d" % self._now()


def _key(cookie: str) -> bytes:
    return _REVOKED + cookie.partition(".")[0].encode()
