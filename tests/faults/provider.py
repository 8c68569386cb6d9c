"""A provider on loopback. It does whatever it is asked, as often as it is asked, and forgets nothing."""

import json
import socket
import socketserver
import threading
from collections import defaultdict

import pytest


class Provider:
    """Its methods go through its socket, so they work in any process."""

    def __init__(self, address):
        self.address = tuple(address)

    def do(self, what, about=None, key=None):
        """Gives a receipt that no other call gets. The key only serves `find`."""
        return self._ask("do", what, about, key)

    def find(self, key):
        return self._ask("find", key)

    def done(self, what):
        """What each such call was about, in order."""
        return self._ask("done", what)

    def count(self, what):
        return self._ask("count", what)

    def _ask(self, *request):
        with socket.socket() as connection, connection.makefile("rb") as replies:
            connection.connect(self.address)
            connection.sendall(json.dumps(request).encode() + b"\n")
            return json.loads(replies.readline())


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self._lock, self._calls, self._receipts = threading.Lock(), defaultdict(list), {}

    def finish_request(self, connection, address):
        with connection.makefile("rb") as requests:
            line = requests.readline()
        if line:
            method, *arguments = json.loads(line)
            with self._lock:
                reply = json.dumps(getattr(self, method)(*arguments))
            connection.sendall(reply.encode() + b"\n")

    def handle_error(self, connection, address):
        """Callers are killed at any moment."""

    def do(self, what, about, key):
        self._calls[what].append(about)
        receipt = self._receipts[key] = f"{what}-{len(self._calls[what])}"
        return receipt

    def find(self, key):
        return self._receipts.get(key)

    def done(self, what):
        return self._calls[what]

    def count(self, what):
        return len(self._calls[what])


@pytest.fixture
def provider():
    with _Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Provider(server.server_address)
        server.shutdown()
