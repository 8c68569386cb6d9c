"""Running the app by itself."""

import ipaddress
import socket
import threading
import webbrowser
from collections.abc import Callable, Iterable
from contextlib import suppress

import uvicorn

from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.errors import InvalidArgument
from foldline.log import Log
from foldline.web.app import create_app


class _Server(uvicorn.Server):
    """Prints the login link only once it answers requests and handles Ctrl-C."""

    announce: Callable[[], None]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.announce()


def serve(
    log: Log,
    graphs: Iterable[CompiledStateGraph] = (),
    *,
    host: str = "127.0.0.1",
    port: int = 8765,
    token: str | None = None,
    read_token: str | None = None,
    read_only: bool = False,
    hosts: Iterable[str] = (),
    open_browser: bool = False,
) -> None:
    """Prints a login link, and serves until Ctrl-C. Port 0 takes any free port."""
    if not host:
        raise InvalidArgument("host cannot be empty; to listen on every interface, say 0.0.0.0")
    named = f"[{host}]" if ":" in host else host
    hosts = [named, *([hosts] if isinstance(hosts, str) else hosts)]
    app = create_app(log, graphs=graphs, token=token, read_token=read_token, read_only=read_only, hosts=hosts)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=512)
    except (OSError, OverflowError) as error:
        raise InvalidArgument(
            f"cannot listen on {named}:{port} ({error}); choose another port or host"
        ) from None
    with listener, suppress(KeyboardInterrupt):
        # asyncio sets this only on sockets of its own making; without it, each reply waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, port = ipaddress.ip_address(listener.getsockname()[0]), listener.getsockname()[1]
        # No access log: the login link's query holds the token.
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=3
        )
        server = _Server(config)
        app.service.stopping = lambda: server.should_exit
        shown = "localhost" if address.is_unspecified else named
        # Output ends up in logs, so it never holds a token that outlives this process.
        link = f"http://{shown}:{port}/?token={app.service.access.issue()}"
        server.announce = lambda: _announce(link, open_browser, address.is_loopback)
        server.run([listener])


def _announce(link: str, open_browser: bool, loopback: bool) -> None:
    print(f"Foldline dashboard: {link}", flush=True)
    if open_browser:  # a browser in the terminal returns only when it is closed
        threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
    if not loopback:
        print("Other machines can connect, and this is plain HTTP: put TLS in front of it.", flush=True)
