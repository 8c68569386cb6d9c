"""An application's own table, in the database of a log."""

import sqlalchemy

DRIVERS = {"sqlite": "sqlite", "postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql"}
KINDS = list(DRIVERS)


def engine_of(url, make=sqlalchemy.create_engine):
    scheme, _, rest = url.partition(":")
    return make(f"{DRIVERS[scheme]}:{rest}", poolclass=sqlalchemy.NullPool)


def sql(url, *statements):
    """The first column of the last statement's rows, if it has any."""
    with engine_of(url).begin() as connection:
        *_, result = map(connection.exec_driver_sql, statements)
        return result.scalars().all() if result.returns_rows else None


def with_stock(url):
    sql(url, "CREATE TABLE reserved (sku varchar(20))")
    return url


def insert(db, sku):
    db.cursor().execute(f"INSERT INTO reserved VALUES ('{sku}')")


def rows(url):
    return sorted(sql(url, "SELECT sku FROM reserved"))
