"""A loopback proxy in front of a test's database, which cuts connections and swallows replies."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), None)
        parts = urlsplit(url)
        self._target = (parts.hostname, parts.port)
        self.url = url.replace(f"{parts.hostname}:{parts.port}", f"127.0.0.1:{self.server_address[1]}", 1)
        self._open = set()
        self.loses_reply_to = lambda request: False
        self.lost_replies = 0

    def finish_request(self, client, address):
        with suppress(OSError), socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open.add(client)
            doomed = threading.Event()
            replies = threading.Thread(target=self._pass_replies, args=(server, client, doomed), daemon=True)
            replies.start()
            with suppress(OSError):
                while request := client.recv(65536):
                    if self.loses_reply_to(request):
                        doomed.set()
                    server.sendall(request)
            _cut(server)
            replies.join()
        self._open.discard(client)

    def _pass_replies(self, server, client, doomed):
        with suppress(OSError):
            while reply := server.recv(65536):
                if doomed.is_set():
                    self.lost_replies += 1
                    break
                client.sendall(reply)
        _cut(client)

    def cut_all(self):
        for client in self._open.copy():
            _cut(client)


def _cut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def proxied(url):
    with Proxy(url) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            proxy.cut_all()
