"""The ASGI app: its routes, and the checks that every request passes."""

import inspect
import re
from base64 import b64encode
from collections.abc import Iterable
from functools import partial
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote, unquote

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import compile_path
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.errors import InvalidArgument
from foldline.log import Log
from foldline.web import bulk, changing, fleet, reading, signalling, stream, tokens  # noqa: F401  (they define the operations)
from foldline.web.access import Login
from foldline.web.operations import OPERATIONS, Operation
from foldline.web.problems import json_response, problem_response
from foldline.web.service import Call, Service

_ASSETS = Path(__file__).with_name("assets")
_ROUTES = [(compile_path(op.path)[0], op) for op in OPERATIONS]


def create_app(
    log: Log,
    *,
    graphs: Iterable[CompiledStateGraph] = (),
    token: str | None = None,
    read_token: str | None = None,
    login: Login | None = None,
    read_only: bool = False,
    hosts: Iterable[str] = (),
    max_body: int = 2**20,
) -> "App":
    """The HTTP API and the dashboard, to mount under any prefix.

    Nobody gets in without `token` (else FOLDLINE_TOKEN, else a random one, in `.token`), `read_token`,
    a personal token from `log.tokens`, or a `User` from `login(request)`. `hosts` are the names by which it
    is reached, besides localhost. Only starting a run needs `graphs`.
    """
    if type(max_body) is not int or max_body < 1:
        raise InvalidArgument(f"max_body is a number of bytes, not {max_body!r}")
    service = Service(
        log, graphs, token=token, read_token=read_token, login=login, read_only=read_only, hosts=hosts
    )
    return App(service, max_body)


class App:
    """The ASGI application that `create_app` gives."""

    def __init__(self, service: Service, max_body: int) -> None:
        self.service, self.token = service, service.access.token
        self._access, self._max_body = service.access, max_body
        self._files = StaticFiles(directory=_ASSETS, follow_symlink=True)  # editable installs are links
        self._page = (_ASSETS / "index.html").read_text("utf-8")
        (imports,) = re.findall('<script type="importmap">(.*?)</script>', self._page)
        digest = b64encode(sha256(imports.encode()).digest()).decode()
        self._headers = {
            "Content-Security-Policy": (
                f"default-src 'none'; script-src 'self' 'sha256-{digest}'; "
                "style-src 'self'; img-src 'self'; font-src 'self'; connect-src 'self'; form-action 'self'; "
                "base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
            ),
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "same-origin",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Cache-Control": "no-store",
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # returning tells the server that lifespan and WebSocket are unsupported
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in self._headers.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            response = await self._respond(Request(scope, receive))
        except ClientDisconnect:
            return
        except Exception as error:
            response = problem_response(error)
        await response(scope, receive, send_with_headers)

    async def _respond(self, request: Request) -> Response:
        self._access.check_host(request)
        path = _escaped_path(request.scope)
        if request.method in ("GET", "HEAD"):
            if path in ("", "/"):
                return await self._front_page(request, path)
            if re.fullmatch(r"/assets/(vendor/)?\w+(\.\w+)+", path):  # code and fonts: they hold no data
                response = await self._files.get_response(path.removeprefix("/assets/"), request.scope)
                response.headers["Cache-Control"] = "no-cache"
                if path.endswith(".js"):  # Windows may guess text/plain, which browsers refuse to run
                    response.headers["Content-Type"] = "text/javascript; charset=utf-8"
                return response
        call = Call(self.service, request, await self._access.identify(request))
        op, ids = _route(request.method, path)
        body = b""
        if op.method != "GET":
            self._access.check_change(request, call.caller)
            if op.method == "POST" and call.caller.role != "operator":
                raise HTTPException(403, "this access is read-only; a change needs the operator role")
            body = await self._body(request)
        if inspect.iscoroutinefunction(op.function):
            return _response(op, await op.function(call, **op.arguments(ids, request.query_params, body)))
        return await self.service.off_loop(partial(_perform, op, call, ids, body))

    async def _front_page(self, request: Request, path: str) -> Response:
        if not path:  # the page's links are relative
            query = request.scope["query_string"].decode("latin-1")
            return RedirectResponse(f"./{quote(request.scope['path'].rpartition('/')[2])}/?{query}")
        if (token := request.query_params.get("token")) is not None:
            # A browser carries the fragment, which names the page, across a redirect that has none.
            response = RedirectResponse("./", 303)
            known = await self.service.off_loop(
                partial(self._access.log_in, token.strip(), request, response)
            )
            return response if known else RedirectResponse("./?login=failed", 303)
        page = self._page.replace("{login}", "token" if self._access.takes_tokens else "application")
        try:
            await self._access.identify(request)
        except HTTPException as refusal:
            if refusal.status_code != 401:
                raise
            return HTMLResponse(page, 401, refusal.headers)  # it says how to log in
        return HTMLResponse(page)

    async def _body(self, request: Request) -> bytes:
        refusal = HTTPException(413, f"a body has at most {self._max_body:,} bytes; max_body= sets the limit")
        declared = request.headers.get("content-length", "")
        if re.fullmatch("[0-9]{1,20}", declared) and int(declared) > self._max_body:
            raise refusal
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._max_body:
                raise refusal
        return bytes(body)


def _perform(op: Operation, call: Call, ids: dict[str, str], body: bytes) -> Response:
    return _response(op, op.function(call, **op.arguments(ids, call.request.query_params, body)))


def _response(op: Operation, result: object) -> Response:
    return result if isinstance(result, Response) else json_response(result, op.status)


def _escaped_path(scope: Scope) -> str:
    """The path below the mount as it was sent, in which a `/` inside an id is still `%2F`."""
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    raw: str = (scope.get("raw_path") or b"").decode(errors="replace").partition("?")[0]
    start, length = len(raw), 0
    while start > 0 and length < len(path):
        end, start = start, max(raw.rfind("/", 0, start), 0)
        length += len(unquote(raw[start:end]))
    return raw[start:] if unquote(raw[start:]) == path else quote(path)


def _route(method: str, path: str) -> tuple[Operation, dict[str, str]]:
    found = {op.method: (op, match) for pattern, op in _ROUTES if (match := pattern.match(path))}
    if not found:
        raise HTTPException(
            404, "there is no such path; api/openapi.json lists them. Escape / in an id as %2F"
        )
    if method not in found:
        raise HTTPException(405, f"this path takes {' or '.join(found)}", {"Allow": ", ".join(found)})
    op, match = found[method]
    return op, {name: unquote(value) for name, value in match.groupdict().items()}
