"""A SQLAlchemy Session on a driver's connection whose transaction belongs to the log."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from sqlalchemy import Engine, StaticPool, create_engine
from sqlalchemy.orm import Session

from foldline.adapters.logs.connections import comes_from
from foldline.kernel.errors import InvalidArgument

_URLS = {"sqlite3": "sqlite://", "psycopg": "postgresql+psycopg://", "pymysql": "mysql+pymysql://"}


@contextmanager
def session_on(connection: Any) -> Iterator[Session]:
    """The session's own `commit` and `rollback` act on a savepoint. What is pending is flushed at the end."""
    with (
        _engine_on(connection).connect() as bound,
        bound.begin(),
        Session(bound, join_transaction_mode="create_savepoint", expire_on_commit=False) as session,
    ):
        yield session
        session.commit()


@lru_cache(maxsize=64)
def _engine_on(connection: Any) -> Engine:
    """An engine keeps its compiled statements, so it lasts as long as the pooled connection."""
    url = next((url for package, url in _URLS.items() if comes_from(connection, package)), None)
    if url is None:
        raise InvalidArgument(f"session=True cannot be used on a {type(connection).__name__}")
    engine = create_engine(url, creator=lambda: connection, poolclass=StaticPool)
    for method in ("do_commit", "do_rollback", "do_close", "do_terminate"):  # these are the log's to do
        setattr(engine.dialect, method, lambda connection: None)
    return engine
