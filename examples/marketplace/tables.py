"""The application's own tables. `python -m marketplace.tables` creates them, with some stock."""

from sqlalchemy import CheckConstraint, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from marketplace import settings

engine = create_engine(settings.DATABASE.replace("postgresql:", "postgresql+psycopg:", 1))


class Table(DeclarativeBase):
    pass


class Product(Table):
    __tablename__ = "products"
    __table_args__ = (CheckConstraint("stock >= 0"),)

    sku: Mapped[str] = mapped_column(primary_key=True)
    seller: Mapped[str]
    price: Mapped[int]
    stock: Mapped[int]


class Order(Table):
    __tablename__ = "orders"

    id: Mapped[str] = mapped_column(primary_key=True)
    buyer: Mapped[str]
    dispatched: Mapped[bool] = mapped_column(default=False)


def create() -> None:
    Table.metadata.create_all(engine)
    with Session(engine) as db, db.begin():
        db.merge(Product(sku="desk", seller="oakworks", price=60_000, stock=10))
        db.merge(Product(sku="lamp", seller="lumen", price=4_000, stock=10))


if __name__ == "__main__":
    create()
