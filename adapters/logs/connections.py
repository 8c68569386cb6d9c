"""An application's own connections: from what it passes as `tx=` to the driver's connection."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from foldline.kernel.errors import LogError

T = TypeVar("T")


def comes_from(thing: object, *packages: str) -> bool:
    """Whether its class, or a base class, is from one of these packages. It imports none of them."""
    return any(cls.__module__.partition(".")[0] in packages for cls in type(thing).__mro__)


def driver_connection(tx: Any) -> Any:
    """What SQLAlchemy or Django wraps, with the wrapper's transaction begun. Anything else stays as it is."""
    if comes_from(tx, "sqlalchemy"):
        if hasattr(tx, "run_sync"):
            raise LogError(
                "tx= takes SQLAlchemy's asyncio objects through run_sync: "
                "await session.run_sync(lambda tx: graph.start(input, config, tx=tx))"
            )
        if not hasattr(tx, "connection"):
            raise LogError(f"tx= needs a SQLAlchemy Session or Connection, not {type(tx).__name__}")
        connection = tx.connection() if callable(tx.connection) else tx
        if hasattr(connection, "in_transaction"):
            if not connection.in_transaction():
                connection.begin()  # or its commit() would do nothing
            return connection.connection.driver_connection
    elif comes_from(tx, "django") and hasattr(tx, "ensure_connection"):
        if tx.get_autocommit():
            raise LogError("tx= is in autocommit mode; call inside `with transaction.atomic():`")
        return tx.connection
    return tx


@contextmanager
def savepoint(execute: Callable[[str], object], driver_error: type[Exception]) -> Iterator[None]:
    """Undoes the block's statements if it raises, and leaves the application's transaction usable."""
    execute("SAVEPOINT foldline")
    try:
        yield
    except BaseException:
        with suppress(driver_error):  # the failure may have ended the whole transaction
            execute("ROLLBACK TO SAVEPOINT foldline")
            execute("RELEASE SAVEPOINT foldline")
        raise
    execute("RELEASE SAVEPOINT foldline")


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs it on an event loop of its own, since this thread's loop may be blocked by the caller."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
