"""The requests and responses that errors of HTTP clients hold.

A response keeps its status, headers and body, and a request only its method and URL. Since that is
not the whole object, they are stored only as parts of an exception.
"""

import sys
from collections.abc import Callable
from typing import Any, Final

from foldline.kernel.values.form import ENCLOSING_ERRORS, Refused
from foldline.kernel.values.libraries import MAX_BODY, Converter, package_of


def converter_for(cls: type) -> Converter | None:
    for owner in cls.__mro__:
        package = package_of(owner)
        if found := _CLASSES.get((package.removesuffix("2"), owner.__name__)):  # httpx2 is a fork of httpx
            return _only_in_errors(cls, sys.modules[package], *found)
    return None


def _only_in_errors(
    cls: type, library: Any, split: Callable[[Any], Any], build: Callable[[Any, Any, Any], Any]
) -> Converter:
    def encode(value: Any) -> Any:
        if not ENCLOSING_ERRORS.get():
            raise Refused(f"a value of type {cls.__module__}.{cls.__qualname__}")
        return split(value)

    return encode, lambda parts: build(library, cls, parts)


def _split_request(request: Any) -> dict[str, Any]:
    return {"method": request.method, "url": str(request.url)}


def _split_headers(headers: Any) -> list[list[str]]:
    return [[str(name), value] for name, value in getattr(headers, "multi_items", headers.items)()]


def _build_headers(library: Any, cls: Any, pairs: Any) -> Any:
    return cls(list(map(tuple, pairs)))


def _split_requests_response(response: Any) -> dict[str, Any]:
    try:
        body = response.content or b""
    except (RuntimeError, OSError):  # it was streamed and consumed, or its connection is gone
        body = b""
    kept = ("status_code", "reason", "url", "encoding", "elapsed", "headers", "request")
    return {**{name: getattr(response, name) for name in kept}, "body": body[:MAX_BODY]}


def _build_requests_response(requests: Any, cls: Any, parts: Any) -> Any:
    response = requests.Response()
    response._content, response._content_consumed = parts.pop("body"), True
    vars(response).update(parts)
    return response


def _build_requests_request(requests: Any, cls: Any, parts: Any) -> Any:
    request = cls()
    vars(request).update(parts, headers=requests.structures.CaseInsensitiveDict())
    return request


def _split_httpx_response(response: Any) -> dict[str, Any]:
    held = vars(response)
    return {
        "status_code": response.status_code,
        "headers": response.headers,
        "request": held.get("_request"),
        "extensions": {k: v for k, v in response.extensions.items() if type(v) is bytes},
        "elapsed": held.get("_elapsed"),
        "body": held.get("_content", b"")[:MAX_BODY],
    }


def _build_httpx_response(httpx: Any, cls: Any, parts: Any) -> Any:
    # The headers come last: the body is decoded already, whatever their Content-Encoding says.
    response = httpx.Response(
        parts["status_code"], content=parts["body"], request=parts["request"], extensions=parts["extensions"]
    )
    response.headers = parts["headers"]
    if parts["elapsed"] is not None:
        response.elapsed = parts["elapsed"]
    return response


def _build_aiohttp_request(aiohttp: Any, cls: Any, parts: Any) -> Any:
    multidict, url = sys.modules["multidict"], sys.modules["yarl"].URL(parts["url"], encoded=True)
    return cls(url, parts["method"], multidict.CIMultiDictProxy(multidict.CIMultiDict()), url)


def _build_header_proxy(multidict: Any, cls: Any, pairs: Any) -> Any:
    return cls(_build_headers(multidict, multidict.CIMultiDict, pairs))


def _split_stripe_object(value: Any) -> dict[str, Any]:
    """Only its data: its attributes hold the API key."""
    return {"body": dict(value) if isinstance(value, dict) else value.to_dict()}


_CLASSES: Final[dict[tuple[str, str], tuple[Callable[[Any], Any], Callable[[Any, Any, Any], Any]]]] = {
    ("requests", "Response"): (_split_requests_response, _build_requests_response),
    ("requests", "Request"): (_split_request, _build_requests_request),
    ("requests", "PreparedRequest"): (_split_request, _build_requests_request),
    ("requests", "CaseInsensitiveDict"): (_split_headers, _build_headers),
    ("httpx", "Response"): (_split_httpx_response, _build_httpx_response),
    ("httpx", "Request"): (_split_request, lambda httpx, _, parts: httpx.Request(**parts)),
    ("httpx", "Headers"): (_split_headers, _build_headers),
    ("httpx", "URL"): (str, lambda _, cls, url: cls(url)),
    ("aiohttp", "RequestInfo"): (_split_request, _build_aiohttp_request),
    ("multidict", "CIMultiDict"): (_split_headers, _build_headers),
    ("multidict", "CIMultiDictProxy"): (_split_headers, _build_header_proxy),
    ("yarl", "URL"): (str, lambda _, cls, url: cls(url, encoded=True)),
    ("stripe", "StripeObject"): (_split_stripe_object, lambda _, cls, p: cls.construct_from(p["body"], None)),
}
