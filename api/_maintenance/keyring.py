"""Encryption at rest: eventsourcing's AES-GCM cipher, under one key or several.

A ciphertext begins with its key's fingerprint, which tells a missing key from damaged data.
"""

import binascii
import hmac
import os
from base64 import b64decode, b64encode
from collections.abc import Sequence
from hashlib import sha256

from foldline.kernel.errors import InvalidArgument, LogDamaged, LogError, MissingExtra
from foldline.kernel.log import FINGERPRINT_BYTES, Envelope

Key = str | bytes
Keys = Key | Sequence[Key]

_KEY_BYTES = 32


def generate_key() -> str:
    """A new key for `connect(url, key=...)`: 32 random bytes in base64."""
    return b64encode(os.urandom(_KEY_BYTES)).decode()


def _material(key: object) -> bytes:
    if isinstance(key, bytes) and len(key) == _KEY_BYTES:
        return key
    if isinstance(key, str | bytes):
        try:
            text = key.encode() if isinstance(key, str) else key
            material = b64decode(text.strip(), altchars=b"-_", validate=True)
        except (binascii.Error, UnicodeError):
            material = b""
        if len(material) == _KEY_BYTES:
            return material
    given = (
        f"{type(key).__name__} of length {len(key)}" if isinstance(key, str | bytes) else type(key).__name__
    )
    raise InvalidArgument(
        f"a key is {_KEY_BYTES} random bytes, as bytes or as 44 characters of base64, not this {given}. "
        "A password is no key: make one with `foldline keygen` or foldline.generate_key()"
    )


def envelope_for(keys: Keys | None) -> Envelope:
    return Envelope(None if keys is None else Keyring(keys))


class Keyring:
    """The first key encrypts; all decrypt. One string may list several, separated by commas."""

    def __init__(self, keys: Keys) -> None:
        listed = (
            keys.split(",") if isinstance(keys, str) else keys if isinstance(keys, list | tuple) else [keys]
        )
        if not listed:
            raise InvalidArgument("key= is an empty list; pass a key, or None for a log without encryption")
        materials = [_material(key) for key in listed]
        try:
            from eventsourcing.cryptography import AESCipher
        except ImportError:
            raise MissingExtra("crypto", "key=") from None
        from eventsourcing.utils import Environment

        named = {sha256(b"foldline key" + each).digest()[:FINGERPRINT_BYTES]: each for each in materials}
        self._ciphers = {
            name: AESCipher(Environment(env={AESCipher.CIPHER_KEY: b64encode(material).decode()}))
            for name, material in named.items()
        }
        self.index_secrets = {
            name: hmac.digest(each, b"search index", "sha256") for name, each in named.items()
        }
        self.fingerprint = next(iter(self._ciphers))

    def encrypt(self, plaintext: bytes, /) -> bytes:
        return self.fingerprint + self._ciphers[self.fingerprint].encrypt(plaintext)

    def decrypt(self, ciphertext: bytes, /) -> bytes:
        fingerprint = ciphertext[:FINGERPRINT_BYTES]
        if fingerprint not in self._ciphers:
            given = ", ".join(known.hex() for known in self._ciphers)
            raise LogError(
                f"wrong key: this data is encrypted under the key with fingerprint {fingerprint.hex()}, "
                f"and was opened with {given}. After a rotation, pass every key: key=[new, old]"
            )
        try:
            return self._ciphers[fingerprint].decrypt(ciphertext[FINGERPRINT_BYTES:])
        except ValueError:
            raise LogDamaged("encrypted data was changed after it was written") from None
