"""What a worker's node gets of the config and the context with which a run began."""

from datetime import date
from decimal import Decimal
from fractions import Fraction

import pytest
from command import in_process
from flows import chain, thread
from starlette.testclient import TestClient

import foldline
from foldline import UnavailableValue, get_config, get_runtime, interrupt
from foldline.web import create_app
from foldline.worker import Worker

SECRET = "hunter2"


def continued(log, read, config, own=None, **options):
    """A caller begins the run, and a worker finishes it."""

    def use(state):
        interrupt("go on?")
        return {"value": read()}

    graph = chain(log, use)
    (question,) = graph.invoke({}, config, **options)["__interrupt__"]
    log.answer("t", question.id, True)
    Worker(graph.with_config(own or {})).run_due()
    return log.thread("t")


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize("value", [Decimal("1.5"), ["eu", "us"], (1, date(2026, 1, 2)), None, "text"])
def test_a_worker_gets_an_entry(value):
    with foldline.connect("memory:") as log:
        seen = continued(log, lambda: get_config()["configurable"]["entry"], thread(entry=value))
        assert seen.values["value"] == value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tenant_key", SECRET),
        ("api_keys", [SECRET]),
        ("providers", {"openai": SECRET}),
        ("replicas", [f"postgresql://app:{SECRET}@db/shop"]),
        ("client", object()),
    ],
)
@pytest.mark.parametrize("use", [lambda v: v, bool, lambda v: f"{v}", lambda v: v == "acme", lambda v: v.id])
def test_an_entry_that_was_not_logged_raises_with_its_name(tmp_path, name, value, use):
    with foldline.connect(f"sqlite:///{tmp_path}/log.db") as log:
        seen = continued(log, lambda: use(get_config()["configurable"].get(name)), thread(**{name: value}))
    assert seen.status == "failed"
    assert f"config['configurable'][{name!r}] was not logged" in seen.error
    assert SECRET.encode() not in on_disk(tmp_path)


def test_a_workers_own_entry_stands_in_and_unused_entries_do_no_harm():
    with foldline.connect("memory:") as log:
        config = thread(api_key=SECRET, client=object(), __library=print)
        own = {"configurable": {"api_key": "the worker's"}}
        seen = continued(log, lambda: get_config()["configurable"]["api_key"], config, own)
        assert seen.values["value"] == "the worker's"


def test_a_worker_does_not_fall_back_on_an_entry_that_the_call_overrode():
    def use(state):
        return {"value": get_config()["configurable"]["tenant_key"]}

    with foldline.connect("memory:") as log:
        graph = chain(log, use).with_config({"configurable": {"tenant_key": "default"}})
        graph.start({}, thread("other", tenant_key="acme"))
        graph.start({}, thread("same", tenant_key="default"))
        Worker(graph).run_due()
        assert "['tenant_key'] was not logged" in log.thread("other").error
        assert log.thread("same").values["value"] == "default"
        assert graph.invoke(None, thread("other", tenant_key="acme"))["value"] == "acme"


def test_a_schedule_logs_its_config_as_start_does(tmp_path):
    with foldline.connect(f"sqlite:///{tmp_path}/log.db") as log:
        chain(log, dict).schedule("daily", {}, every=86400, config={"configurable": {"api_key": SECRET}})
    assert b"['api_key'] was not logged" in on_disk(tmp_path)
    assert SECRET.encode() not in on_disk(tmp_path)


def test_the_context_of_invoke_reaches_a_worker_only_through_an_encrypted_log(tmp_path):
    context = {"user": "li", "api_key": SECRET}
    with foldline.connect(f"sqlite:///{tmp_path}/a.db", key=foldline.generate_key()) as log:
        seen = continued(log, lambda: get_runtime().context["user"], thread(), context=context)
        assert seen.values["value"] == "li"
    with foldline.connect(f"sqlite:///{tmp_path}/b.db") as log:
        seen = continued(log, lambda: get_runtime().context.get("user"), thread(), context=context)
        assert seen.error.startswith(f"{UnavailableValue.__name__}: the context= of this run was not logged")
    assert SECRET.encode() not in on_disk(tmp_path)


def test_a_checkpoints_metadata_has_only_the_plain_entries():
    with foldline.connect("memory:") as log:
        graph = chain(log, interrupt)
        graph.invoke({}, thread(user="li", api_key=SECRET, regions=["eu"]))
        assert graph.get_state(thread()).metadata.keys() == {"user", "source", "step", "parents"}


def test_no_reading_surface_shows_a_value_of_the_config_or_the_context(tmp_path):
    url = f"sqlite:///{tmp_path}/log.db"
    config = thread(stripeKey=SECRET, jwt=SECRET, regions=[SECRET]) | {"metadata": {"database_url": SECRET}}
    with foldline.connect(url) as log:
        graph = chain(log, interrupt)
        graph.start({}, config, context={"api_key": SECRET})
        Worker(graph).run_due()
        graph.invoke(None, list(graph.get_state_history(thread()))[-1].config)
        events = [*log.events("t", everything=True), *log.audit("t"), *log.feed(everything=True)]
        assert {"RunStarted", "Forked"} <= {event.type for event in events}
        shown = [repr((event, event.data)) for event in events]
        client = TestClient(create_app(log, token="t" * 20), headers={"Authorization": f"Bearer {'t' * 20}"})
        for path in ("threads/t", "threads/t/events", "audit/t", "audit/t/csv", "inbox"):
            shown.append(client.get(f"/api/{path}").raise_for_status().text)
    for command in (["show", "t"], ["audit", "t"], ["audit", "t", "--json"], ["show", "t", "--json"]):
        shown.append(in_process(*command, "--log", url))
    assert "stripeKey" in "".join(shown)
    assert SECRET not in "".join(shown)


def test_a_number_too_long_for_text_is_exported_and_pruned(tmp_path):
    with foldline.connect(f"sqlite:///{tmp_path}/log.db") as log:
        chain(log, dict).invoke({"value": Fraction(10**4400, 3)}, thread())
        log.export(tmp_path / "all.jsonl")
        assert foldline.verify_export(tmp_path / "all.jsonl").ok
        log.prune(older_than=0, archive=tmp_path / "old.jsonl")
        assert not list(log.threads(status="done"))
