"""Stands in for a payment provider and a carrier. It keeps its records in memory.

The card says when the webhook comes: "early" (before the reply to the charge), "twice", "never", or for
any other card, just after the reply. A charge to the card "declined" fails.
"""

from contextlib import suppress
from itertools import count

import httpx
from fastapi import BackgroundTasks, FastAPI

from marketplace import settings

app = FastAPI(title="Partners")
charges: dict[str, dict] = {}
refunds: dict[str, dict] = {}
parcels: dict[str, dict] = {}
_numbers = count(1)


def send_webhook(charge: dict) -> None:
    event = {"id": f"evt_{charge['id']}", "charge": charge["id"]}
    event |= {"reference": charge["reference"], "status": charge["status"]}
    with suppress(httpx.TransportError):  # the shop is down, and the webhook is lost
        headers = {"X-Webhook-Secret": settings.WEBHOOK_SECRET}
        httpx.post(f"{settings.SHOP}/webhooks/charges", json=event, headers=headers)


@app.post("/charges")
def create_charge(request: dict, after_reply: BackgroundTasks) -> dict:
    """It drops no repeats."""
    card, id = request["card"], f"ch_{next(_numbers)}"
    charges[id] = charge = request | {"id": id, "status": "failed" if card == "declined" else "succeeded"}
    if card == "early":
        send_webhook(charge)
    for _ in range({"early": 0, "never": 0, "twice": 2}.get(card, 1)):
        after_reply.add_task(send_webhook, charge)
    return {"id": id}


@app.get("/charges")
def list_charges(key: str | None = None) -> list[dict]:
    return [charge for charge in list(charges.values()) if key in (None, charge["key"])]


@app.get("/charges/{id}")
def get_charge(id: str) -> dict:
    return charges[id]


@app.post("/refunds")
def create_refund(request: dict) -> dict:
    return refunds.setdefault(request["key"], request)


@app.post("/parcels")
def create_parcel(request: dict) -> dict:
    return parcels.setdefault(request["key"], request | {"id": f"parcel_{next(_numbers)}"})
