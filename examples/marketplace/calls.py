"""Calls to the payment provider and the carrier."""

import httpx

from foldline import NOT_DONE, Abort, RetryPolicy, effect, effect_key, receive, task
from marketplace import settings

partners = httpx.Client(base_url=settings.PARTNERS, timeout=5)


def post(path: str, **body: object) -> dict:
    return partners.post(path, json={"key": effect_key(), **body}).raise_for_status().json()


def find_charge(reference: str, card: str, amount: int) -> object:
    found = partners.get("/charges", params={"key": effect_key()}).raise_for_status().json()
    return found[0] if found else NOT_DONE


@effect(idempotent=True, timeout=10)
def refund(charged: dict, reference: str, card: str, amount: int) -> None:
    """Also voids a charge that is pending, and does nothing to one that failed."""
    post("/refunds", charge=charged["id"])


@effect(timeout=10, reconcile=find_charge, compensate=refund)
def charge(reference: str, card: str, amount: int) -> dict:
    """This provider would charge twice if it were asked twice, so a lost reply is looked up."""
    return post("/charges", reference=reference, card=card, amount=amount)


@task(retry_policy=RetryPolicy(retry_on=httpx.HTTPError))
def status_of(charge_id: str) -> str:
    return partners.get(f"/charges/{charge_id}").raise_for_status().json()["status"]


def collect(thread_id: str, card: str, amount: int) -> str:
    """Charges the card, and waits for the outcome. Aborts the run unless the money came."""
    charge_id = charge(thread_id, card, amount)["id"]
    webhook = receive(f"charge:{charge_id}", timeout=settings.WEBHOOK_WAIT, default=None)
    status = webhook.value if webhook else status_of(charge_id).result()
    if status != "succeeded":
        raise Abort(f"charge {charge_id} is {status}")
    return charge_id


@effect(idempotent=True, timeout=10)
def book_parcel(seller: str, address: str) -> str:
    return post("/parcels", seller=seller, address=address)["id"]
