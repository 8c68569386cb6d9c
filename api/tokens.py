"""Personal tokens for the HTTP API. The log keeps a hash of each, with its holder's name and roles."""

import hmac
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from typing import Any, Literal

from foldline._async_forms import async_form
from foldline._inputs.signatures import names_of, signed
from foldline.kernel.control import Duration, micros, moment, seconds
from foldline.kernel.errors import InvalidArgument, NotFound
from foldline.kernel.log import EventStore, edit
from foldline.kernel.model import SYSTEM, Tx, checked_id
from foldline.kernel.model import events as e

__all__ = ["Token", "Tokens"]

Role = Literal["reader", "operator"]

_THREAD = f"{SYSTEM}tokens"
"""Each token is a note of this thread, under its id. So the hash chain, export and encryption cover it."""

_SECRET = re.compile(r"flt_([0-9a-f]{12})_[\w-]{43}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Token:
    id: str
    name: str  # the actor of its holder's changes
    role: Role
    roles: tuple[str, ...]  # for approvals
    status: Literal["active", "expired", "revoked"]
    created_at: datetime
    created_by: str | None
    expires_at: datetime | None
    revoked_at: datetime | None
    revoked_by: str | None


def checked_role(role: Role) -> Role:
    if role not in ("reader", "operator"):
        raise InvalidArgument(f"a role is 'reader' or 'operator', not {role!r}")
    return role


def id_of(secret: str) -> str | None:
    """The id within a personal token. None for other text."""
    match = _SECRET.fullmatch(secret)
    return match[1] if match else None


class Tokens:
    def __init__(self, event_store: EventStore) -> None:
        self._event_store = event_store

    def create(
        self,
        name: str,
        *,
        role: Role = "operator",
        roles: Iterable[str] = (),
        expires: Duration | None = None,
        actor: str | None = None,
    ) -> str:
        """Gives a new token, which cannot be shown again. It lasts for `expires`, or until it is revoked."""
        id, (by, _) = secrets.token_hex(6), signed(actor, None)
        secret = f"flt_{id}_{secrets.token_urlsafe(32)}"
        span = None if expires is None else micros(seconds(expires, "expires"))
        note = {
            "name": checked_id(name, "name of a token's holder"),
            "role": checked_role(role),
            "roles": list(names_of(roles, "roles", "role")),
            "hash": _hash(secret),
            "created_by": by,
        }

        def decide(tx: Tx) -> None:
            times = {"created_at": tx.now, "expires_at": None if span is None else tx.now + span}
            tx.emit(e.Noted(id, note | times, by))

        edit(self._event_store, _THREAD, decide)
        return secret

    def revoke(self, id: str, actor: str | None = None) -> Token:
        """Ends a token, given by its id or whole, and the logins made with it. Its votes stand."""
        id, (by, _) = checked_id(id, "token id").strip(), signed(actor, None)
        id = id_of(id) or id

        def decide(tx: Tx) -> Token:
            if (
                note := tx.thread.notes.get(id)
            ) is None:  # what was given may be a secret, so it is not shown
                raise NotFound("there is no such token; `foldline tokens` lists their ids")
            if "revoked_at" not in note:
                tx.emit(e.Noted(id, note | {"revoked_at": tx.now, "revoked_by": by}, by))
            return _token(id, tx.thread.notes[id], tx.now)

        return edit(self._event_store, _THREAD, decide)

    def list(self) -> list[Token]:
        """All that were ever created, oldest first."""
        notes, now = self._event_store.load(_THREAD).thread.notes, self._event_store.clock.now()
        return sorted((_token(id, note, now) for id, note in notes.items()), key=lambda t: t.created_at)

    def find(self, secret: str) -> Token | None:
        """The active token that this is, if any. An application's own routes can log people in with it."""
        id = id_of(secret)
        return self.active(id, secret) if id else None

    def active(self, id: str, secret: str | None = None) -> Token | None:
        note = self._event_store.look(_THREAD, lambda thread: dict(thread.notes.get(id, ())))
        if not note or not (secret is None or hmac.compare_digest(note["hash"], _hash(secret))):
            return None
        token = _token(id, note, self._event_store.clock.now())
        return token if token.status == "active" else None

    acreate = async_form(create)
    arevoke = async_form(revoke)
    alist = async_form(list)
    afind = async_form(find)


def _hash(secret: str) -> str:
    """A token has 256 random bits, so a slow hash would add nothing."""
    return sha256(secret.encode()).hexdigest()


def _token(id: str, note: dict[str, Any], now: int) -> Token:
    ends, revoked = note["expires_at"], note.get("revoked_at")
    return Token(
        id=id,
        name=note["name"],
        role=note["role"],
        roles=tuple(note["roles"]),
        status="revoked" if revoked is not None else "expired" if ends and ends <= now else "active",
        created_at=moment(note["created_at"]),
        created_by=note["created_by"],
        expires_at=None if ends is None else moment(ends),
        revoked_at=None if revoked is None else moment(revoked),
        revoked_by=note.get("revoked_by"),
    )
