"""The client of the demo's payment provider, as a provider's own library would be."""

import json
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from typing import Any, TypedDict
from urllib.parse import urlencode


class Receipt(TypedDict):
    id: str
    key: str
    amount: int


class CardDeclined(Exception):
    """No money was taken."""


class Undeliverable(Exception):
    """No message was sent."""


class ProviderError(Exception):
    """The request may or may not have been carried out."""


_SURE_FAILURES: dict[int, type[Exception]] = {
    HTTPStatus.PAYMENT_REQUIRED: CardDeclined,
    HTTPStatus.UNPROCESSABLE_ENTITY: Undeliverable,
}


class Payments:
    port = 0  # on the loopback interface; set once the provider listens

    def charge(self, amount: int, *, idempotency_key: str) -> Receipt:
        receipt: Receipt = self._request("/charges", {"amount": amount}, idempotency_key)
        return receipt

    def find_charge(self, key: str) -> Receipt | None:
        return next(iter(self.list("charges", key)), None)

    def refund(self, charge_id: str, *, idempotency_key: str) -> None:
        self._request("/refunds", {"charge": charge_id}, idempotency_key)

    def send_receipt(self, customer: str, *, idempotency_key: str) -> None:
        self._request("/receipts", {"to": customer}, idempotency_key)

    def list(self, what: str, key: str) -> Any:
        """The "charges" made under a key, or the "refunds" of those."""
        return self._request(f"/{what}?{urlencode({'key': key})}")

    def _request(self, path: str, body: object = None, key: str | None = None) -> Any:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=10)) as connection:
            if key is None:
                connection.request("GET", path)
            else:
                connection.request("POST", path, json.dumps(body).encode(), {"Idempotency-Key": key.encode()})
            response = connection.getresponse()
            reply = json.load(response)
        if response.status != HTTPStatus.OK:
            raise _SURE_FAILURES.get(response.status, ProviderError)(reply)
        return reply


payments = Payments()
