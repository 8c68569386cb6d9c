"""Posts alerts as JSON. A webhook's URL is its secret, so no error shows more of it than the host."""

import base64
import dataclasses
import html
import re
from collections.abc import Mapping
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

import msgspec

from foldline.kernel.errors import FoldlineError, InvalidArgument
from foldline.projections.incidents import Alert


class Undelivered(FoldlineError):
    """The webhook did not accept an alert."""


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *arguments: object, **named: object) -> None:
        return None


def payload(url: str, alert: Alert) -> dict[str, object]:
    # Chat services show `text`, and would take <...> in an id for a link or a mention.
    text = {"text": html.escape(alert.message, quote=False)}
    if urlsplit(url).hostname == "chat.googleapis.com":  # it answers 400 to a field that it does not know
        return {**text}
    return dataclasses.asdict(alert) | text


class Webhook:
    def __init__(self, url: str, headers: Mapping[str, str], timeout: float) -> None:
        try:
            parts = urlsplit(url := url.strip())
            fit = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            fit = False
        if not fit or not re.fullmatch("[!-~]+", url):
            raise InvalidArgument(
                "a webhook's URL is http://host/path or https://host/path, "
                "with spaces, other scripts and any / ? or # in its password percent-encoded"
            )
        for name, value in headers.items():
            if not (
                re.fullmatch(r"(?a)[\w-]+", name) and type(value) is str and re.fullmatch("[ -~]*", value)
            ):
                raise InvalidArgument("a webhook's headers need plain names, and ASCII values on one line")
        login, _, self._host = parts.netloc.rpartition("@")
        self._url, self._timeout = parts._replace(netloc=self._host).geturl(), timeout
        self._headers = {"Content-Type": "application/json", "User-Agent": "foldline", **headers}
        if login:
            pair = unquote_to_bytes(login if ":" in login else f"{login}:")
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        self._opener = build_opener(_NoRedirects)

    def __call__(self, alert: Alert) -> None:
        body = msgspec.json.encode(payload(self._url, alert))
        request = Request(self._url, body, self._headers | {"Idempotency-Key": alert.id})
        try:
            self._opener.open(request, timeout=self._timeout).close()
        except HTTPError as refusal:
            refusal.close()
            raise Undelivered(f"the webhook at {self._host} answered {refusal.code}") from None
        except (OSError, HTTPException) as error:
            cause = error.reason if isinstance(error, URLError) else error
            why = getattr(cause, "strerror", None) or type(cause).__name__
            raise Undelivered(f"the webhook at {self._host} gave no answer: {why}") from None
