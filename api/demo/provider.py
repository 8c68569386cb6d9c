"""A payment provider on the loopback interface. It records idempotency keys, but does not de-duplicate:
every request for a charge takes money, so its count shows any call that was repeated.
"""

import contextlib
import json
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self
from urllib.parse import parse_qs, urlsplit

from foldline.demo.client import payments

Reply = tuple[HTTPStatus, object]


class Provider(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.charges: list[dict[str, Any]] = []
        self.refunds: list[dict[str, Any]] = []
        self._lock = threading.Lock()
        # Failures to inject, by key.
        self.declines: set[str] = set()  # the first charge is declined
        self.outages: set[str] = set()  # the first charge, and each query until the next, end in a 502
        self.bounces: set[str] = set()  # the receipt is never deliverable
        self.on_charge: dict[str, Callable[[], object]] = {}  # after the money is taken, before the reply
        self._unanswerable: set[str] = set()

    def __enter__(self) -> Self:
        payments.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.02,), name="provider", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()

    def post(self, path: str, key: str, body: dict[str, Any]) -> Reply:
        with self._lock:
            if path == "/charges":
                return self._charge(key, body["amount"])
            if path == "/refunds":
                self.refunds.append(body)
            elif key in self.bounces:
                return HTTPStatus.UNPROCESSABLE_ENTITY, "no such mailbox"
            return HTTPStatus.OK, body

    def _charge(self, key: str, amount: int) -> Reply:
        self._unanswerable.discard(key)
        if key in self.declines:
            self.declines.remove(key)
            return HTTPStatus.PAYMENT_REQUIRED, "insufficient funds"
        if key in self.outages:
            self.outages.remove(key)
            self._unanswerable.add(key)
            return HTTPStatus.BAD_GATEWAY, "502 from the card network"
        charge = {"id": f"ch_{len(self.charges) + 1:04}", "key": key, "amount": amount}
        self.charges.append(charge)
        if hook := self.on_charge.pop(key, None):
            hook()
        return HTTPStatus.OK, charge

    def get(self, path: str, key: str) -> Reply:
        with self._lock:
            if key in self._unanswerable:
                return HTTPStatus.BAD_GATEWAY, "502 from the card network"
            charges = [charge for charge in self.charges if charge["key"] == key]
            ids = [charge["id"] for charge in charges]
            refunds = [refund for refund in self.refunds if refund["charge"] in ids]
            return HTTPStatus.OK, refunds if path == "/refunds" else charges


class _Handler(BaseHTTPRequestHandler):
    server: Provider

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        self._reply(*self.server.get(url.path, parse_qs(url.query).get("key", [""])[0]))

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["Idempotency-Key"].encode("latin-1").decode()
        self._reply(*self.server.post(self.path, key, body))

    def _reply(self, status: HTTPStatus, body: object) -> None:
        with contextlib.suppress(ConnectionError):  # the caller may have been killed
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not printed: they would clutter the demo's output."""
