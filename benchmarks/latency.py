"""A loopback proxy that adds 1 ms to each round trip, as a network within one region would.

It runs in a process of its own, so that it does not compete for the timed process's interpreter lock.
"""

import multiprocessing
import socket
import threading
import time
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from urllib.parse import urlsplit

DELAY = 0.001


@contextmanager
def delayed(url):
    """Yields a function that turns a URL of this server into one that goes through the proxy."""
    server = urlsplit(url)
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        arguments = (listener, (server.hostname, server.port))
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        process.start()
        proxy = f"127.0.0.1:{listener.getsockname()[1]}"
        try:
            yield lambda url: url.replace(f"{server.hostname}:{server.port}", proxy, 1)
        finally:
            process.terminate()
            process.join()


def _serve(listener, target):
    while True:
        _in_background(_relay, listener.accept()[0], socket.create_connection(target))


def _relay(client, server):
    """Requests are queued with their due times, so that pipelined ones are delayed together."""
    requests = SimpleQueue()

    def receive():
        for data in _chunks(client):
            requests.put((time.perf_counter() + DELAY, data))
        requests.put(None)

    def when_due():
        for due, data in iter(requests.get, None):
            time.sleep(max(due - time.perf_counter(), 0))
            yield data

    with client, server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _in_background(receive)
        _in_background(_send, when_due(), server)
        _send(_chunks(server), client)


def _chunks(connection):
    with suppress(OSError):
        yield from iter(lambda: connection.recv(2**16), b"")


def _send(chunks, connection):
    with suppress(OSError):
        for data in chunks:
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)


def _in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
