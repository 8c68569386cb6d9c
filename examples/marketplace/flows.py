"""The three workflows: an order, one seller's shipment, and a subscription."""

from datetime import timedelta
from typing import TypedDict

from sqlalchemy import update
from sqlalchemy.orm import Session

from foldline import (
    END,
    START,
    Abort,
    StateGraph,
    approval,
    connect,
    keep_effects,
    receive,
    spawn,
    transaction,
)
from marketplace import settings
from marketplace.calls import book_parcel, collect
from marketplace.tables import Order, Product

log = connect(settings.DATABASE, lease=settings.LEASE)


# A shipment. Each is a thread of its own, so one slow seller holds up no other.


class Shipment(TypedDict, total=False):
    seller: str
    address: str
    parcel: str


def send_parcel(shipment: Shipment) -> Shipment:
    receive("packed")
    return {"parcel": book_parcel(shipment["seller"], shipment["address"])}


shipments = (
    StateGraph(Shipment).add_node(send_parcel).add_edge(START, "send_parcel").compile(log, name="shipments")
)


# An order


class Purchase(TypedDict, total=False):
    request_id: str  # the id of the order and of its thread
    buyer: str
    items: dict[str, int]
    card: str
    address: str
    total: int
    sellers: list[str]
    charge: str
    parcels: dict[str, str]


def put_back(db: Session, taken: dict, items: dict[str, int]) -> None:
    for sku, count in sorted(items.items()):
        db.execute(update(Product).where(Product.sku == sku).values(stock=Product.stock + count))


@transaction(session=True, compensate=put_back)
def take_stock(db: Session, items: dict[str, int]) -> dict:
    total, sellers = 0, set()
    for sku, count in sorted(items.items()):  # in one order, so that two buyers cannot deadlock
        product = db.get(Product, sku, with_for_update=True)
        if product is None or product.stock < count:
            raise Abort(f"{sku} is out of stock")
        product.stock -= count
        total += product.price * count
        sellers.add(product.seller)
    return {"total": total, "sellers": sorted(sellers)}


@transaction(session=True)
def mark_dispatched(db: Session, order_id: str) -> None:
    db.get_one(Order, order_id).dispatched = True


def reserve(order: Purchase) -> dict:
    return take_stock(order["items"])


def approve(order: Purchase) -> None:
    if order["total"] >= settings.NEEDS_APPROVAL:
        decision = approval(
            {"buyer": order["buyer"], "items": order["items"], "total": order["total"]},
            name="finance",
            role="finance",
            exclude=[order["buyer"]],
            quorum=2,
            remind=timedelta(hours=4),
            timeout=timedelta(days=3),
        )
        if not decision.approved:
            raise Abort("nobody approved it in time" if decision.expired else "it was rejected")


def pay(order: Purchase) -> Purchase:
    return {"charge": collect(order["request_id"], order["card"], order["total"])}


def dispatch(order: Purchase) -> Purchase:
    """Once the order is marked, the API takes no new address, so the last one in the inbox is final."""
    mark_dispatched(order["request_id"])
    address = order["address"]
    while change := receive("address", timeout=0, default=None):
        address = change.value
    return {"address": address}


def ship(order: Purchase) -> Purchase:
    children = {
        seller: spawn(
            shipments,
            {"seller": seller, "address": order["address"]},
            thread_id=f"{order['request_id']}/{seller}",
        )
        for seller in order["sellers"]
    }
    return {"parcels": {seller: child.result()["parcel"] for seller, child in children.items()}}


orders = (
    StateGraph(Purchase)
    .add_sequence([reserve, approve, pay, dispatch, ship])
    .add_edge(START, "reserve")
    .compile(log, name="orders")
)


# A subscription


class Subscription(TypedDict, total=False):
    request_id: str
    card: str
    months: int
    stopped: bool


def bill(subscription: Subscription) -> Subscription:
    collect(subscription["request_id"], subscription["card"], 900)
    keep_effects()  # a month that is paid stays paid, even if a later one fails or an operator cancels
    return {"months": subscription.get("months", 0) + 1}


def wait(subscription: Subscription) -> Subscription:
    return {"stopped": receive("stop", timeout=settings.MONTH, default=None) is not None}


subscriptions = (
    StateGraph(Subscription)
    .add_sequence([bill, wait])
    .add_edge(START, "bill")
    .add_conditional_edges("wait", lambda subscription: END if subscription["stopped"] else "bill")
    .compile(log, name="subscriptions")
)
