"""Login cookies. Each is signed with the token that it stands for, and can be revoked by itself.

A revocation is a record in the log, so it holds for every server process and across restarts.
A server does not know a personal token, only its hash, so it cannot check a signature by one. Such a login
is a record too, under the hash of its cookie.
"""

import hmac
import secrets
from hashlib import sha256
from itertools import takewhile

from foldline.kernel.log import EventStore

LIFETIME = 30 * 86400
"""In seconds. Revocations need not be kept longer."""

_SESSIONS = b"w"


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
        self._put(_key(cookie), b"")

    def create_personal(self, token_id: str) -> str:
        cookie = self.create(secrets.token_hex(32))
        self._put(_personal_key(cookie), token_id.encode())
        return cookie

    def token_of(self, cookie: str) -> str | None:
        """The id of the personal token that this cookie stands for."""
        store, key = self._event_store, _personal_key(cookie)
        record = (
            None if self._has_expired(key) else store.with_retry(store.backend.get_records, [key]).get(key)
        )
        return store.envelope.unseal(record).decode() if record else None

    def revoke_personal(self, cookie: str) -> None:
        self._put(_personal_key(cookie), None)

    def _put(self, key: bytes, value: bytes | None) -> None:
        """Deletes the records of expired sessions too."""
        store = self._event_store
        expired = takewhile(self._has_expired, (key for key, _ in store.records(_SESSIONS)))
        records: dict[bytes, bytes | None] = dict.fromkeys(expired)
        records[key] = None if value is None else store.envelope.seal(value)
        store.with_retry(store.backend.put_records, records)

    def _has_expired(self, key: bytes) -> bool:
        return key < _SESSIONS + b"%012d" % self._now()


def _key(cookie: str) -> bytes:
    return _SESSIONS + cookie.partition(".")[0].encode()


def _personal_key(cookie: str) -> bytes:
    given = cookie.encode(errors="replace")
    return _SESSIONS + given[:13] + sha256(given).digest()  # it begins with the expiry
