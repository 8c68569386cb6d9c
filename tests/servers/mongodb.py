"""MongoDB, as a replica set of one node."""

import os
import uuid
from contextlib import contextmanager
from urllib.parse import urlsplit

import pymongo

from servers.process import free_port, launch, program, started


class MongoDB:
    """A replica set that someone else runs."""

    def __init__(self, url):
        self.url = url
        self._databases = []

    def client(self):
        return pymongo.MongoClient(self.url, serverSelectionTimeoutMS=500)

    def command(self, *command, **options):
        with self.client() as client:
            return client.admin.command(*command, **options)

    def fresh_url(self):
        """An empty database. Each holds some twenty files open, so only the latest are kept."""
        self._databases.append(f"foldline_{uuid.uuid4().hex[:12]}")
        if len(self._databases) > 50:
            with self.client() as client:
                client.drop_database(self._databases.pop(0))
        return urlsplit(self.url)._replace(path=f"/{self._databases[-1]}").geturl()


class OwnMongoDB(MongoDB):
    """A server that tests may kill, and may make fail."""

    def __init__(self, folder, replicated):
        self.folder, self.port, self.replicated, self.process = folder, free_port(), replicated, None
        super().__init__(f"mongodb://127.0.0.1:{self.port}/?directConnection=true")

    def start(self):
        command = [program("mongod"), "--bind_ip=127.0.0.1", f"--port={self.port}", "--nounixsocket"]
        command += ["--dbpath=.", "--wiredTigerCacheSizeGB=0.5", "--setParameter=enableTestCommands=1"]
        command += ["--setParameter=diagnosticDataCollectionEnabled=false"]
        command += ["--setParameter=minSnapshotHistoryWindowInSeconds=10"]  # dropped files linger this long
        command += ["--replSet=tests"] if self.replicated else []
        self.process = launch(command, self.folder, self._become_primary)

    def _become_primary(self):
        hello = self.command("hello")
        if self.replicated and hello.get("isreplicaset"):
            members = [{"_id": 0, "host": f"127.0.0.1:{self.port}"}]
            self.command("replSetInitiate", {"_id": "tests", "members": members})
        assert hello["isWritablePrimary"]

    def kill(self):
        self.process.kill()
        self.process.wait()


def serve_own(*, replicated=True):
    return started(lambda folder: OwnMongoDB(folder, replicated))


@contextmanager
def serve():
    if url := os.environ.get("FOLDLINE_TEST_MONGODB_URL"):
        yield MongoDB(url)
    else:
        with serve_own() as server:
            yield server
