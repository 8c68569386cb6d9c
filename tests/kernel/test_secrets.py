"""A SecretStr is stored only where it cannot be read in clear, and is always shown masked."""

import pydantic
import pytest
from flows import chain, thread
from msgspec.msgpack import encode

import foldline
from foldline import Command, UnstorableValue, effect, interrupt
from foldline.kernel.patches import diff
from foldline.kernel.values import digest, freeze, holds_secret

SECRET = "hunter2"


class Account(pydantic.BaseModel):
    key: pydantic.SecretStr
    pin: pydantic.Secret[int] = pydantic.Secret[int](1234)


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_memory_or_encrypted_log_stores_a_secret_and_masks_it(tmp_path, encrypted):
    sent = []

    @effect
    def call(key):
        sent.append(key.get_secret_value())

    def use(state):
        interrupt(state["value"])
        call(state["value"].key)

    url, key = (f"sqlite:///{tmp_path}/log.db", foldline.generate_key()) if encrypted else ("memory:", None)
    with foldline.connect(url, key=key) as log:
        graph, account = chain(log, use), Account(key=SECRET)
        graph.invoke({"value": account}, thread())
        assert graph.invoke(Command(resume=1), thread())["value"] == account
        shown = repr([log.thread("t"), log.thread("t", json=True), [event.data for event in log.events("t")]])
        with pytest.raises(UnstorableValue, match="export that is not encrypted"):
            log.export(tmp_path / "clear.jsonl", decrypt=encrypted)
    assert sent == [SECRET]
    assert "**********" in shown
    assert SECRET not in shown
    assert SECRET.encode() not in on_disk(tmp_path)


@pytest.mark.parametrize("place", ["input", "write", "argument", "question", "store"])
def test_any_other_log_refuses_a_secret_and_names_the_cure(tmp_path, place):
    account, sent = Account(key=SECRET), []

    @effect
    def call(account):
        sent.append(account)

    def use(state):
        acts = {
            "argument": call,
            "question": interrupt,
            "store": lambda a: log.store.put(("a",), "k", {"a": a}),
        }
        return {"value": acts.get(place, lambda account: [account] * 20)(account)}

    with foldline.connect(f"sqlite:///{tmp_path}/log.db") as log:
        with pytest.raises(UnstorableValue, match="pass key= to connect"):
            chain(log, use).invoke({"value": account if place == "input" else None}, thread())
        assert not list(log.threads(status="running"))
    assert not sent
    assert SECRET.encode() not in on_disk(tmp_path)


def test_a_changed_secret_keeps_its_mark_and_has_another_digest():
    old, new = (freeze(Account(key="x" * 500 + end)) for end in ("", SECRET))
    assert holds_secret(encode(diff(old, new)))
    assert digest(old) != digest(new)
