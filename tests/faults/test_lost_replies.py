"""The database commits, and its reply never comes."""

import pytest
from flows import chain, thread

import foldline
from faults.proxy import proxied
from foldline import Command, effect, interrupt


def one_order(log, name):
    """Runs an order to its end, and gives what was logged of it."""
    calls = []
    charge = effect(lambda: calls.append(1), name="charge", key=lambda: name)

    def approve(state):
        return {"value": interrupt("ok?")}

    def pay(state):
        charge()

    graph = chain(log, approve, pay)
    graph.invoke({}, thread(name))
    assert graph.invoke(Command(resume="yes"), thread(name))["value"] == "yes"
    assert calls == [1]
    return [event.type for event in log.audit(name, everything=True)]


def test_a_writer_finds_each_commit_whose_reply_was_lost(log, monkeypatch):
    undisturbed, append, lost = one_order(log, "calm"), log.event_store.backend.append, []

    def append_and_lose_the_reply(batch):
        refusals = append(batch)
        if not any(refusals):
            lost.append(batch)
            raise foldline.LogUnavailable("the reply was lost")
        return refusals

    monkeypatch.setattr(log.event_store.backend, "append", append_and_lose_the_reply)
    assert one_order(log, "rough") == undisturbed
    assert len(lost) == len(list(log.event_store.commits("rough")))


@pytest.mark.parametrize("kind", ["postgresql", "redis"])
def test_the_connection_is_cut_in_place_of_the_reply_to_each_commit(kind, fresh_url):
    url = fresh_url(kind)
    with proxied(url) as proxy, foldline.connect(proxy.url) as log:
        undisturbed = one_order(log, "calm")
        marks = {b"RunStarted", b"Interrupted", b"Resumed", b"EffectIntended", b"EffectCompleted"}

        def first_with_a_mark(request):
            found = {mark for mark in marks if mark in request}
            marks.difference_update(found)
            return bool(found)

        proxy.loses_reply_to = first_with_a_mark
        assert one_order(log, "rough") == undisturbed
        assert not marks
        assert proxy.lost_replies >= 4
