"""The floor: one raw durable write of a commit's size, through each store's own driver."""

import itertools
import os
import sqlite3
from contextlib import closing
from urllib.parse import urlsplit

from benchmarks.harness import REMOTE

BODY = os.urandom(150)


def raw_write(stack, kind, url):
    """A function that makes one such write."""
    return _WRITERS[kind](stack, url)


def commits_in(log, config):
    return log.event_store.backend.head(config["configurable"]["thread_id"]).position


def floor(write, commits):
    def run():
        for _ in range(commits):
            write()

    return run


def _sqlite(stack, url):
    db = stack.enter_context(closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)))
    db.executescript(
        "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE raw (id INTEGER PRIMARY KEY, body)"
    )
    return lambda: db.execute("INSERT INTO raw (body) VALUES (?)", (BODY,))


def _postgresql(stack, url):
    import psycopg

    cursor = stack.enter_context(psycopg.connect(url, autocommit=True)).cursor()
    cursor.execute("CREATE TABLE raw (id bigserial PRIMARY KEY, body bytea)")
    return lambda: cursor.execute("INSERT INTO raw (body) VALUES (%b)", (BODY,), prepare=True)


def _mysql(stack, url):
    import pymysql

    at = urlsplit(url)
    options = {
        "user": at.username,
        "password": at.password or "",
        "database": at.path[1:],
        "autocommit": True,
    }
    cursor = stack.enter_context(pymysql.connect(host=at.hostname, port=at.port, **options)).cursor()
    cursor.execute("CREATE TABLE raw (id BIGINT AUTO_INCREMENT PRIMARY KEY, body BLOB)")
    return lambda: cursor.execute("INSERT INTO raw (body) VALUES (_binary %s)", (BODY,))


def _mongodb(stack, url):
    import pymongo

    raw = stack.enter_context(pymongo.MongoClient(url, w="majority", journal=True)).get_default_database().raw
    return lambda: raw.insert_one({"body": BODY})


def _redis(stack, url):
    import redis

    client, numbers = stack.enter_context(redis.Redis.from_url(url.partition("?")[0])), itertools.count()
    return lambda: client.set(f"raw:{next(numbers)}", BODY)


def _files(stack, url):
    file = stack.enter_context(open(urlsplit(url).path, "ab", buffering=0))  # noqa: SIM115
    return lambda: (file.write(BODY), os.fdatasync(file.fileno()))


_WRITERS = {
    "sqlite": _sqlite,
    "postgresql": _postgresql,
    REMOTE: _postgresql,
    "mysql": _mysql,
    "mongodb": _mongodb,
    "redis": _redis,
    "files": _files,
}
