import asyncio
import gzip
import json
import subprocess
import sys
import threading
import types
import urllib.request
from dataclasses import dataclass
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import openai
import pydantic
import pytest
import requests
import stripe
from flows import chain, thread
from msgspec.msgpack import decode, encode

from foldline import Command, EffectInDoubt, connect, effect, interrupt
from foldline.kernel.errors import RecordedFailure, UnstorableValue
from foldline.kernel.values import (
    describe_error,
    digest,
    freeze,
    freeze_error,
    plain,
    redact,
    thaw,
    thaw_error,
)

KEY = "sk_test_" + "hunter2"
BODY = {"error": {"type": "card_error", "code": "card_declined", "message": "No", "decline_code": "lost"}}


class Declined(Exception):
    def __init__(self, code, *, card):
        super().__init__(f"declined: {code}")
        self.code, self.card, self.socket = code, card, object()


@pytest.mark.parametrize(
    "error",
    [
        Declined(Decimal(51), card="visa"),
        KeyError(("a", 1)),
        FileNotFoundError(2, "No such file", "a.txt"),
        OSError("plain"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        json.JSONDecodeError("bad", "{", 1),
        subprocess.CalledProcessError(3, ["ls"]),
        ExceptionGroup("two", [ValueError("a"), KeyError("b")]),
        ValueError("\ud800"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_comes_back_as_its_class(error):
    stored = decode(encode(freeze_error(error)))
    back = thaw_error(stored)
    assert (type(back), str(back), repr(back.args)) == (type(error), str(error), repr(error.args))
    assert vars(back) | {"socket": None} == vars(error) | {"socket": None}
    assert stored["type"] == type(error).__name__


def test_an_error_of_an_unknown_class_is_a_recorded_failure():
    stored = {**freeze_error(Declined(51, card="visa")), "class": "elsewhere:Declined"}
    assert repr(thaw_error(stored)) == repr(RecordedFailure("Declined: declined: 51"))
    assert thaw_error(stored, [Declined]).card == "visa"
    assert type(thaw_error(freeze_error(SystemExit(1)))) is RecordedFailure


def test_an_error_that_prints_an_unstorable_attribute_keeps_its_message():
    class Rejected(Exception):
        def __str__(self):
            return f"status {self.response.number}"

    error = Rejected()
    error.response = types.SimpleNamespace(number=402)
    back = thaw_error(freeze_error(error))
    assert isinstance(back, Rejected)
    assert freeze_error(back) == freeze_error(error)
    assert str(back) == "status 402"


def test_freezing_an_error_never_raises():
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    assert freeze_error(Unprintable(object()))["message"] == "<unprintable Unprintable>"
    assert len(encode(freeze_error(ValueError("x" * 2**27)))) < 2**20


def raised(call):
    with pytest.raises(Exception) as caught:
        call()
    return caught.value


def replayed(error, *known):
    data = encode(freeze_error(error))
    assert b"hunter2" not in data
    json.dumps(plain(decode(data)))
    back = thaw_error(decode(data), known)
    assert type(back) is type(error)
    return back


@pytest.fixture(scope="module")
def provider():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = gzip.compress(json.dumps(BODY).encode())
            self.send_response(402)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Retry-After", "7")
            self.send_header("Request-Id", "req_1")
            self.send_header("Set-Cookie", f"session={KEY}")
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            self.close_connection = True

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize("client", [requests, httpx])
def test_an_http_error_keeps_its_response_and_no_request_header(provider, client):
    sent = {"headers": {"X-Signed-With": KEY}, "json": {"card": KEY}}
    error = raised(client.post(f"{provider}/pay?api_key={KEY}&n=1", **sent).raise_for_status)
    for back in (replayed(error, type(error)), replayed(replayed(error))):
        response = back.response
        assert (response.status_code, response.json(), response.text) == (402, BODY, json.dumps(BODY))
        assert response.headers["retry-after"] == "7"
        assert (back.request.method, str(back.request.url)) == ("POST", f"{provider}/pay?api_key=***&n=1")
        assert str(back) == str(error).replace(KEY, "***")
        assert type(raised(response.raise_for_status)) is type(error)
    with pytest.raises(UnstorableValue, match="Response"):
        freeze(error.response)


@pytest.mark.parametrize("client", [requests, httpx])
def test_a_dropped_connection_comes_back(provider, client):
    error = raised(lambda: client.get(f"{provider}/?token={KEY}", headers={"Authorization": KEY}))
    back = replayed(error)
    assert (str(back), back.request.method) == (str(error), "GET")
    assert type(back.__cause__) is type(error.__cause__)


def test_a_node_takes_the_same_branch_on_a_caught_http_error_when_it_resumes(provider):
    calls = []

    @effect(fails_on=requests.HTTPError)
    def pay_a():
        calls.append("A")
        requests.post(provider, headers={"Authorization": KEY}).raise_for_status()

    @effect
    def pay_b(reason):
        calls.append(reason)

    def pay(state):
        try:
            pay_a()
        except requests.HTTPError as error:
            pay_b([error.response.status_code, error.response.json()["error"]["code"]])
        return {"value": interrupt("ship?")}

    with connect("memory:") as log:
        chain(log, pay).invoke({}, thread())
        assert chain(log, pay).invoke(Command(resume="yes"), thread())["value"] == "yes"
    assert calls == ["A", [402, "card_declined"]]


def test_the_reason_of_a_doubt_has_no_credential():
    @effect
    def charge():
        raise TimeoutError(f"no reply from https://shop:{KEY}@pay.example/?key={KEY}")

    def pay(state):
        charge()

    with connect("memory:") as log:
        with pytest.raises(EffectInDoubt):
            chain(log, pay).invoke({}, thread())
        shown = repr([event.data for event in log.events("t")])
    assert "https://shop:***@pay.example/?key=***" in shown
    assert KEY not in shown


def test_a_urllib_error_keeps_its_body_and_can_still_be_read(provider):
    request = urllib.request.Request(f"{provider}/pay?key={KEY}", b"{}", {"Authorization": KEY})
    error = raised(lambda: urllib.request.build_opener().open(request))
    for each in (replayed(error), replayed(replayed(error)), error):
        with each:
            assert (each.code, each.headers["retry-after"], str(each)) == (402, "7", str(error))
            assert json.loads(gzip.decompress(each.read())) == BODY


def test_an_openai_error_keeps_its_status_and_body(provider):
    with openai.OpenAI(api_key=KEY, base_url=provider, max_retries=0) as client:
        error = raised(lambda: client.embeddings.create(model="m", input="hi"))
    back = replayed(error, openai.APIError)
    assert (back.status_code, back.code, back.body) == (402, "card_declined", BODY["error"])
    assert (back.response.json(), str(back)) == (BODY, str(error))


def test_a_stripe_error_keeps_its_status_and_body(provider):
    client = stripe.StripeClient(KEY, base_addresses={"api": provider}, max_network_retries=0)
    error = raised(lambda: client.v1.charges.create({"amount": 1}))
    back = replayed(error, stripe.StripeError)
    assert (back.http_status, back.code, back.json_body) == (402, "card_declined", BODY)
    assert (back.error.decline_code, back.headers["request-id"]) == ("lost", "req_1")
    assert (str(back), back.user_message, back.http_body) == (str(error), "No", error.http_body)


def test_an_aiohttp_error_keeps_its_status_and_no_request_header(provider):
    async def pay():
        async with aiohttp.ClientSession(headers={"X-Signed-With": KEY}, raise_for_status=True) as session:
            await session.post(f"{provider}/pay?key={KEY}")

    error = raised(lambda: asyncio.run(pay()))
    back = replayed(error, aiohttp.ClientError)
    assert (back.status, back.headers["retry-after"], back.request_info.method) == (402, "7", "POST")
    assert str(back) == str(error).replace(KEY, "***")
    replayed(RuntimeError("failed", error.request_info, error))


class Card(pydantic.BaseModel):
    number: int = pydantic.Field(gt=0)
    holder: str
    country: str
    password: int = 0

    @pydantic.field_validator("holder")
    @classmethod
    def known(cls, holder):
        raise ValueError("unknown holder")


def test_a_validation_error_keeps_its_errors():
    error = raised(lambda: Card(number=-1, holder="li"))
    back = replayed(error, pydantic.ValidationError)
    assert (str(back), back.json()) == (str(error), error.json())
    assert replayed(raised(lambda: Card(password=KEY))).error_count() == 4


def deployed(monkeypatch, source, name="billing"):
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    exec(source, vars(module))
    return module


BEFORE = "class Failure(Exception): pass\nclass Refused(Failure): pass\nclass Fraud(Failure): pass"


@pytest.mark.parametrize("fails_on", [["Rejected"], ["Rejected", "Fraud"], ["Failure"]])
def test_a_renamed_class_is_still_caught(monkeypatch, fails_on):
    error = deployed(monkeypatch, BEFORE).Refused("no")
    error.code = 51
    stored = freeze_error(error)
    now = deployed(monkeypatch, BEFORE.replace("Refused", "Rejected"))
    back = thaw_error(stored, [getattr(now, name) for name in fails_on])
    assert (type(back), str(back), back.code) == (now.Rejected, "no", 51)


def test_a_deleted_class_is_caught_by_its_base_and_never_as_its_sibling(monkeypatch):
    stored = freeze_error(deployed(monkeypatch, BEFORE).Refused("no")) | {
        "class": "billing:Gone",
        "type": "Gone",
    }
    now = deployed(monkeypatch, BEFORE.replace("class Refused(Failure): pass", ""))
    assert type(thaw_error(stored, [now.Fraud])) is RecordedFailure
    back = thaw_error(stored, [now.Failure])
    assert (type(back).__name__, type(back).__bases__) == ("Gone", (now.Failure,))


def test_a_record_of_format_1_finds_the_one_class_that_took_its_place(monkeypatch):
    stored = {"type": "Old", "message": "no", "class": "billing:Old", "args": ["no"], "attributes": {}}
    now = deployed(monkeypatch, BEFORE)
    assert type(thaw_error(stored, [now.Refused, TimeoutError])) is now.Refused
    assert type(thaw_error(stored, [now.Refused, now.Fraud])) is RecordedFailure


def test_an_unstorable_argument_is_stored_as_the_name_of_its_type():
    client = types.SimpleNamespace(signed_with=KEY)
    assert replayed(ValueError("bad", client)).args == ("bad", "<SimpleNamespace>")
    assert describe_error(KeyError(client)) == "KeyError: <SimpleNamespace>"
    assert replayed(ValueError(pydantic.SecretStr(KEY))).args == ("<SecretStr>",)


def test_an_unstorable_attribute_keeps_its_status_and_says_what_is_missing():
    error = RuntimeError()
    error.response = types.SimpleNamespace(status_code=503, session=KEY)
    error.headers = {"Authorization": KEY, "Accept": "*/*"}
    back = replayed(replayed(error))
    assert (back.response.status_code, back.headers) == (503, {"Authorization": "***", "Accept": "*/*"})
    with pytest.raises(AttributeError, match="held a SimpleNamespace"):
        _ = back.response.session


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach postgresql://app:{}@db:5432/shop",
        "redis://:{}@cache",
        "mysql://app:p@ss/{}@db/shop",
        "https://{}@git.example/repo",
        "Max retries exceeded with url: /v1?city=x&appid={} (Caused by",
        "https://b.example/o?X-Amz-Signature={}&part=1",
        "https://a.example/#access_token={}",
        "host=db password={} user=app",
        "{{'Authorization': 'Basic {}'}}",
        '{{"x-api-key": "{}"}}',
        "Authorization: Bearer {}",
        "https://api.telegram.org/bot123:{}/sendMessage",
    ],
)
def test_a_credential_in_the_text_of_an_error_is_masked(text):
    error = ConnectionError(text.format(KEY))
    error.url = text.format(KEY)
    error.add_note(text.format(KEY))
    assert "***" in str(replayed(error))
    assert KEY not in describe_error(error)
    assert redact(redact(error.url)) == redact(error.url)


@pytest.mark.parametrize(
    "text", ["http://shop:8000/users/li@example.com?page=2&author=li", "a=b, key=c", "Bearer tokens expire"]
)
def test_other_text_stays(text):
    assert redact(text) == text


def test_an_error_has_a_bounded_traceback_its_causes_and_its_members():
    def descend(levels):
        if levels:
            descend(levels - 1)
        try:
            {}["sku"]
        except KeyError as missing:
            raise ExceptionGroup("two", [ValueError("a"), raised(lambda: 1 / 0)]) from missing

    shown = plain(freeze_error(raised(lambda: descend(100))))
    assert len(shown["traceback"]) == 20
    assert shown["traceback"][-1] == [__file__, descend.__code__.co_firstlineno + 6, "descend"]
    assert (shown["cause"]["type"], shown["cause"]["traceback"][0][2]) == ("KeyError", "descend")
    assert [member["type"] for member in shown["group"][1]] == ["ValueError", "ZeroDivisionError"]


def test_errors_that_hold_each_other_are_stored():
    first, second = ValueError("first"), ValueError("second")
    first.__cause__ = first.other = second
    second.__cause__ = second.other = first
    back = replayed(first)
    assert (str(back.__cause__), str(back.other)) == ("second", "second")


@dataclass
class Outcome:
    error: Exception


def test_an_exception_is_a_value():
    errors = [Declined(51, card="visa"), FileNotFoundError(2, "No", "a"), raised(lambda: Card(number=1))]
    errors += [ExceptionGroup("g", [raised(lambda: 1 / 0)]), KeyboardInterrupt()]
    back = [outcome.error for outcome in thaw(decode(encode(freeze([*map(Outcome, errors)]))))]
    assert [(type(error), str(error)) for error in back] == [(type(error), str(error)) for error in errors]
    assert back[0].card == "visa"
    assert digest(freeze(back)) == digest(freeze(errors))
