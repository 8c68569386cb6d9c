"""Redis, set up so that it keeps every acknowledged write."""

import os
import uuid
from contextlib import contextmanager

import redis

from servers.process import free_port, launch, program, started

DURABLE = {"appendonly": "yes", "appendfsync": "always", "save": ""}


class Redis:
    """A server that someone else runs."""

    def __init__(self, url):
        self.url = url

    def call(self, *command):
        with redis.Redis.from_url(self.url, protocol=2) as client:
            return client.execute_command(*command)

    def fresh_url(self):
        return f"{self.url}{'&' if '?' in self.url else '?'}prefix=foldline-{uuid.uuid4().hex[:12]}"


class OwnRedis(Redis):
    """A server that tests may kill, and may give other settings."""

    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        super().__init__(f"redis://127.0.0.1:{self.port}/0")

    def start(self, **settings):
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port)]
        for name, value in (DURABLE | settings).items():
            command += [f"--{name.replace('_', '-')}", value]
        self.process = launch(command, self.folder, lambda: self.call("DBSIZE"))

    def kill(self):
        self.process.kill()
        self.process.wait()


def serve_own():
    return started(OwnRedis)


@contextmanager
def serve():
    if url := os.environ.get("FOLDLINE_TEST_REDIS_URL"):
        yield Redis(url)
    else:
        with serve_own() as server:
            yield server
