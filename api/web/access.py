"""Who is asking, from where, and what they may do."""

import hmac
import inspect
import ipaddress
import os
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal
from urllib.parse import quote

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from foldline._inputs.signatures import names_of
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.model import checked_id
from foldline.tokens import Role, Token, Tokens, checked_role, id_of
from foldline.web.sessions import Sessions, sign

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d+)?")
_TOKEN = re.compile("[!-~]+")


@dataclass(frozen=True, slots=True)
class User:
    """Whom the application's own login has recognised. The name is the actor of their changes.

    `roles` say on which approvals an operator may vote.
    """

    name: str
    role: Role
    roles: Iterable[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", checked_id(self.name, "name of a user"))
        object.__setattr__(self, "roles", names_of(self.roles, "roles", "role"))
        checked_role(self.role)


Login = Callable[[Request], User | Awaitable[User | None] | None]


@dataclass(frozen=True, slots=True)
class Caller:
    role: Role
    by: Literal["token", "cookie", "login"]
    name: str | None = None  # a shared token does not tell who holds it
    roles: tuple[str, ...] = ()

    def actor(self, claimed: str | None) -> str:
        if self.name is not None and claimed not in (None, self.name):
            raise HTTPException(403, f"you are logged in as {self.name}, and cannot act as someone else")
        return self.name or ("token" if claimed is None else claimed)


def _holder(token: Token | None, by: Literal["token", "cookie"]) -> Caller | None:
    return Caller(token.role, by, token.name, token.roles) if token else None


def _name_in(host: str) -> str | None:
    match = _HOST.fullmatch(host.lower())
    return match and (match[1] or match[2])


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class Access:
    def __init__(
        self,
        sessions: Sessions,
        tokens: Tokens,
        off_loop: Callable[[Callable[[], Caller | None]], Awaitable[Caller | None]],
        token: str | None,
        read_token: str | None,
        login: Login | None,
        read_only: bool,
        hosts: Iterable[str],
    ) -> None:
        if login is None:  # a variable that was set for another program must not get around a login
            if token is None:
                token = os.environ.get("FOLDLINE_TOKEN") or secrets.token_urlsafe(32)
            if read_token is None:
                read_token = os.environ.get("FOLDLINE_READ_TOKEN") or None
        for given in (token, read_token):
            if given is not None and not (isinstance(given, str) and _TOKEN.fullmatch(given)):
                raise InvalidArgument("a token is printable ASCII without spaces, and cannot be empty")
        if token is not None and token == read_token:
            raise InvalidArgument("read_token must differ from token, or readers could make changes")
        self.token, self._login, self._read_only = token, login, read_only
        roles: dict[str | None, Role] = {token: "operator", read_token: "reader"}
        self._roles = {key: role for key, role in roles.items() if key}
        self._sessions, self._tokens, self._off_loop = sessions, tokens, off_loop
        # Browsers share cookies between the ports of a host, so each server names its own.
        self._cookie = "foldline_" + sign(token or read_token or "", "name")[:8]
        self._hosts = {"localhost"}
        for host in [hosts] if isinstance(hosts, str) else hosts:
            if (name := _name_in(host)) is None:
                raise InvalidArgument(f"hosts takes names such as 'ops.example.com', not {host!r}")
            self._hosts.add(name)

    @property
    def takes_tokens(self) -> bool:
        return bool(self._roles)

    def issue(self) -> str:
        """An operator's token that ends with this process."""
        token = secrets.token_urlsafe(32)
        self._roles[token] = "operator"
        return token

    def check_host(self, request: Request) -> None:
        """Stops DNS rebinding, which needs a host name: an IP address is always accepted."""
        name = _name_in(request.headers.get("host", ""))
        own = (request.scope.get("server") or [None])[0]
        if name is None or not (name in self._hosts or name == own or _is_address(name)):
            raise HTTPException(
                400,
                f"this server does not answer to the Host {name or ''!r:.100}. If that name is yours, "
                "list it in hosts=[...], or give `foldline serve` --allow-host",
            )

    async def identify(self, request: Request) -> Caller:
        caller = await self._recognise(request)
        if caller is None:
            how = "log in to the application first"
            if self._login is None:
                how = (
                    "send 'Authorization: Bearer <token>', or open the login link. The token is the one "
                    "that `foldline serve` printed, or that was set with token= or FOLDLINE_TOKEN, "
                    "or a personal one that has neither expired nor been revoked"
                )
            raise HTTPException(401, f"no valid login: {how}", {"WWW-Authenticate": "Bearer"})
        return Caller("reader", caller.by, caller.name) if self._read_only else caller

    async def _recognise(self, request: Request) -> Caller | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if role := self._role_of(token := token.strip()):
                return Caller(role, "token")
            if id_of(token) and (
                holder := await self._off_loop(lambda: _holder(self._tokens.find(token), "token"))
            ):
                return holder
        elif (cookie := request.cookies.get(self._cookie)) and (
            holder := await self._off_loop(partial(self._holder_of_cookie, cookie))
        ):
            return holder
        if self._login is None:
            return None
        found = await run_in_threadpool(self._login, request)
        user = await found if inspect.isawaitable(found) else found
        if user is not None and not isinstance(user, User):
            raise TypeError(f"login must return a foldline.web.User or None, not {type(user).__name__}")
        return Caller(user.role, "login", user.name, tuple(user.roles)) if user else None

    def _role_of(self, token: str) -> Role | None:
        given = token.encode(errors="replace")
        return next((r for t, r in self._roles.items() if hmac.compare_digest(t.encode(), given)), None)

    def _role_of_cookie(self, cookie: str) -> Role | None:
        return next((r for t, r in self._roles.items() if self._sessions.is_valid(cookie, t)), None)

    def _holder_of_cookie(self, cookie: str) -> Caller | None:
        if role := self._role_of_cookie(cookie):
            return Caller(role, "cookie")
        id = self._sessions.token_of(cookie)
        return _holder(self._tokens.active(id), "cookie") if id else None

    def check_change(self, request: Request, caller: Caller) -> None:
        headers = request.headers
        if (site := headers.get("sec-fetch-site")) is not None:
            foreign = site not in ("same-origin", "none")
        else:
            origin = headers.get("origin")
            foreign = origin is not None and origin.partition("://")[2].lower() != headers["host"].lower()
        if foreign:
            raise HTTPException(403, "a page of another origin cannot make changes here")
        # No form can send this type, which covers browsers that tell neither site nor origin.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if caller.by != "token" and kind != "application/json":
            raise HTTPException(403, "a change without a Bearer token needs 'Content-Type: application/json'")

    def log_in(self, token: str, request: Request, response: Response) -> bool:
        """Trades a right token for a cookie, which scripts cannot read."""
        if self._role_of(token):
            cookie = self._sessions.create(token)
        elif personal := self._tokens.find(token):
            cookie = self._sessions.create_personal(personal.id)
        else:
            return False
        secure = request.scope["scheme"] == "https"
        response.set_cookie(self._cookie, cookie, path=prefix_of(request), secure=secure, httponly=True)
        return True

    def revoke_cookie(self, request: Request) -> None:
        """From now on no copy of the request's cookie is accepted."""
        if (cookie := request.cookies.get(self._cookie)) and self._role_of_cookie(cookie):
            self._sessions.revoke(cookie)
        elif cookie and self._sessions.token_of(cookie):
            self._sessions.revoke_personal(cookie)

    def delete_cookie(self, request: Request, response: Response) -> None:
        response.delete_cookie(self._cookie, prefix_of(request))


def prefix_of(request: Request) -> str:
    """Where the app is mounted."""
    return quote(request.scope.get("root_path") or "/")
