"""An Oracle schema named by the environment. Its Foldline tables are dropped before each test."""

import os
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import oracledb


class Oracle:
    def __init__(self, url):
        self.url = url

    def fresh_url(self):
        url = urlsplit(self.url)
        login = {"user": unquote(url.username), "password": unquote(url.password)}
        dsn = f"{url.netloc.rpartition('@')[2]}{url.path}{'?' if url.query else ''}{url.query}"
        with oracledb.connect(dsn=dsn, **login) as connection, connection.cursor() as cursor:
            cursor.execute(
                r"SELECT table_name FROM user_tables WHERE table_name LIKE 'FOLDLINE\_%' ESCAPE '\'"
            )
            for (table,) in cursor.fetchall():
                cursor.execute(f"DROP TABLE {table} PURGE")
        return self.url


@contextmanager
def serve():
    yield Oracle(os.environ["FOLDLINE_TEST_ORACLE_URL"])
