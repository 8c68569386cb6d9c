"""The HTTP API. It starts threads and signals them; workers do the rest."""

import hmac
from contextlib import suppress
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field, PositiveInt
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from foldline import NotFound, RequestConflict, StateConflict
from foldline.web import create_app
from marketplace import settings
from marketplace.flows import log, orders, subscriptions
from marketplace.tables import Order, engine

app = FastAPI(title="Marketplace")
app.mount("/ops", create_app(log))  # where approvers vote and operators cancel


@app.exception_handler(NotFound)
@app.exception_handler(RequestConflict)
@app.exception_handler(StateConflict)
def refuse(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, NotFound) else 409)


def logged_in(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    """Buyers are staff here, and have personal tokens. A public shop would use its own login."""
    if (token := log.tokens.find(bearer.credentials)) is None:
        raise HTTPException(401, "this token is not valid")
    return token.name


def from_partner(x_webhook_secret: Annotated[str, Header()] = "") -> None:
    if not hmac.compare_digest(x_webhook_secret.encode(), settings.WEBHOOK_SECRET.encode()):
        raise HTTPException(401, "the webhook's secret is wrong")


Buyer = Annotated[str, Depends(logged_in)]
Text = Annotated[str, Body(embed=True, min_length=1)]


class NewOrder(BaseModel):
    items: dict[str, PositiveInt] = Field(min_length=1)
    card: str
    address: str


@app.put("/orders/{number}", status_code=202)
def place_order(number: int, new: NewOrder, buyer: Buyer) -> None:
    """The row and the run are stored together. The same request again changes nothing."""
    id = f"order-{number}"
    with Session(engine) as db, db.begin():
        db.execute(insert(Order).values(id=id, buyer=buyer).on_conflict_do_nothing())
        purchase = {"request_id": id, "buyer": buyer, **new.model_dump()}
        orders.start(purchase, {"configurable": {"thread_id": id}}, tx=db, actor=buyer)


def own_order(db: Session, number: int, buyer: str, *, lock: bool = False) -> Order:
    order = db.get(Order, f"order-{number}", with_for_update=lock)
    if order is None or order.buyer != buyer:
        raise HTTPException(404, "you have no such order")
    return order


@app.get("/orders/{number}")
def get_order(number: int, buyer: Buyer) -> dict:
    with Session(engine) as db:
        thread = log.thread(own_order(db, number, buyer).id)
    shown = {key: thread.values.get(key) for key in ("total", "address", "parcels")}
    return {"status": thread.status, "at": thread.next, "reason": thread.error, **shown}


@app.put("/orders/{number}/address", status_code=202)
def change_address(number: int, address: Text, buyer: Buyer) -> None:
    """The row's lock orders this against the dispatch, so a change is either refused or used."""
    with Session(engine) as db, db.begin():
        order = own_order(db, number, buyer, lock=True)
        if order.dispatched:
            raise HTTPException(409, "the sellers already have this order")
        log.signal(order.id, "address", address, actor=buyer, tx=db)


@app.put("/subscriptions/{number}", status_code=202)
async def subscribe(number: int, card: Text, buyer: Buyer) -> None:
    id = f"subscription-{number}-{buyer}"
    config = {"configurable": {"thread_id": id}}
    await subscriptions.astart({"request_id": id, "card": card}, config, actor=buyer)


@app.delete("/subscriptions/{number}", status_code=202)
async def unsubscribe(number: int, buyer: Buyer) -> None:
    await log.asignal(f"subscription-{number}-{buyer}", "stop", id="stop", actor=buyer, create=False)


class ChargeEvent(BaseModel):
    id: str
    charge: str
    reference: str
    status: str


@app.post("/webhooks/charges", dependencies=[Depends(from_partner)])
async def charge_settled(event: ChargeEvent) -> None:
    """An early webhook waits in the thread's inbox, and a repeated one is known by its id."""
    with suppress(StateConflict):  # the thread has asked the provider itself, and has ended
        name = f"charge:{event.charge}"
        await log.asignal(event.reference, name, event.status, id=event.id, actor="provider", create=False)


@app.post("/webhooks/packed/{number}/{seller}", dependencies=[Depends(from_partner)])
async def parcel_packed(number: int, seller: str) -> None:
    await log.asignal(f"order-{number}/{seller}", "packed", id="packed", actor=seller, create=False)
