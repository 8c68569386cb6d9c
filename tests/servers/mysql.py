"""MariaDB, or any MySQL named by the environment."""

import os
import uuid
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import pymysql

from servers.process import free_port, launch, program, server_folder


class MySQL:
    def __init__(self, url):
        self.url = urlsplit(url)

    def connect(self, database=None):
        url = self.url
        login = {"user": unquote(url.username), "password": unquote(url.password or "")}
        return pymysql.connect(host=url.hostname, port=url.port, database=database, autocommit=True, **login)

    def execute(self, statement):
        with self.connect() as connection:
            connection.cursor().execute(statement)

    def version(self):
        with self.connect() as connection:
            return connection.get_server_info()

    def fresh_url(self):
        """An empty database, with a collation that confuses case, accents and trailing spaces."""
        database = f"foldline_{uuid.uuid4().hex[:12]}"
        self.execute(f"CREATE DATABASE {database} COLLATE utf8mb4_general_ci")
        return self.url._replace(path=f"/{database}").geturl()


@contextmanager
def serve():
    if url := os.environ.get("FOLDLINE_TEST_MYSQL_URL"):
        yield MySQL(url)
        return
    mariadbd, port = program("mariadbd"), free_port()
    with server_folder() as folder:
        server = MySQL(f"mysql://root@127.0.0.1:{port}")
        # Without grant tables the server starts on an empty folder, with no installation step.
        command = [mariadbd, "--no-defaults", f"--datadir={folder}", f"--socket={folder}/socket"]
        command += ["--bind-address=127.0.0.1", f"--port={port}", "--skip-grant-tables", "--skip-ssl"]
        command += ["--innodb-file-per-table=0", "--innodb-log-file-size=32M", "--max-connections=300"]
        process = launch(command, folder, lambda: server.execute("SELECT 1"))
        try:
            yield server
        finally:
            process.kill()
            process.wait()
