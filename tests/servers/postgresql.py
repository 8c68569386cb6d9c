"""PostgreSQL, and PgBouncer in front of it."""

import os
import signal
import uuid
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

import psycopg

from servers.process import free_port, launch, program, run, started


def _name():
    return f"foldline_{uuid.uuid4().hex[:12]}"


class Postgres:
    """A server that someone else runs."""

    def __init__(self, url):
        self.url = url

    def execute(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statement)

    def fresh_url(self):
        """An empty schema, which takes a small part of the time of a new database."""
        schema = _name()
        self.execute(f"CREATE SCHEMA {schema}")
        return f"{self.url}{'&' if '?' in self.url else '?'}options=-csearch_path%3D{schema}"


class OwnPostgres(Postgres):
    """A server that tests may stop, and may give other settings."""

    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        super().__init__(f"postgresql://postgres@127.0.0.1:{self.port}/postgres")
        options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"]
        run([program("initdb"), "-D", "data", *options], folder)

    def start(self, **settings):
        usual = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        options = [
            f"--{name}={value}" for name, value in (usual | {"max_connections": 300} | settings).items()
        ]
        command = [program("postgres"), "-D", "data", *options]
        self.process = launch(command, self.folder, lambda: self.execute("SELECT 1"))

    def stop(self, *, crash=False):
        self.process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self.process.wait()

    def kill(self):
        self.stop(crash=True)

    def restart(self, **settings):
        self.stop()
        self.start(**settings)

    def fresh_database_url(self):
        database = _name()
        self.execute(f"CREATE DATABASE {database}")
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def reader_of(self, url):
        """A new role that may only select from the tables of this log: its URL and its name."""
        role, schema = _name(), url.rpartition("%3D")[2]
        self.execute(
            f"CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA {schema} TO {role};"
            f" GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {role}"
        )
        return url.replace("//postgres@", f"//{role}@"), role

    @contextmanager
    def pgbouncer(self):
        """Yield the URL of an empty log behind PgBouncer, which pools by transaction."""
        schema = dict(parse_qsl(urlsplit(self.fresh_url()).query))["options"].partition("=")[2]
        port = free_port()
        config = self.folder / f"pgbouncer-{port}.ini"
        config.write_text(
            f"[databases]\nlog = host=127.0.0.1 port={self.port} dbname=postgres user=postgres"
            f" connect_query='SET search_path = {schema}'\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n"
        )
        config.chmod(0o644)
        url = f"postgresql://postgres@127.0.0.1:{port}/log"
        process = launch([program("pgbouncer"), config], self.folder, lambda: psycopg.connect(url).close())
        try:
            yield url
        finally:
            process.kill()
            process.wait()


def serve_own():
    return started(OwnPostgres)


@contextmanager
def serve():
    if url := os.environ.get("FOLDLINE_TEST_POSTGRESQL_URL"):
        yield Postgres(url)
    else:
        with serve_own() as server:
            yield server
