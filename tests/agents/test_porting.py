"""The porting page names what is missing, and the former names that programs still use work."""

import asyncio
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TypedDict

import pytest
from langchain_core.messages import AIMessage

import foldline

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PAGE = Path(__file__).parents[2] / "docs" / "porting.md"
EVERYDAY = ["constants", "errors", "func", "graph", "graph.message", "prebuilt", "pregel", "runtime", "types"]
THREAD = {"configurable": {"thread_id": "1"}}


def listed_as_missing():
    rows = PAGE.read_text().partition("## Not supported")[2].splitlines()
    return {name for row in rows if row.startswith("|") for name in re.findall("`(.*?)`", row.split("|")[1])}


@pytest.mark.parametrize("module", EVERYDAY)
def test_the_page_lists_a_public_name_exactly_if_it_is_missing(module):
    theirs, ours = set(import_module(f"langgraph.{module}").__all__), import_module(f"foldline.{module}")
    assert {name for name in theirs if not hasattr(ours, name)} == theirs & listed_as_missing()


def test_the_modules_that_the_page_lists_are_missing():
    def exists(name):
        try:
            return find_spec(name) is not None
        except ModuleNotFoundError:
            return False

    modules = [n for n in listed_as_missing() if re.fullmatch("[a-z.]+", n) and exists(f"langgraph.{n}")]
    assert len(modules) > 5 and not any(exists(f"foldline.{name}") for name in modules)


class Question(TypedDict):
    question: str


class Answer(TypedDict):
    answer: str


class State(Question, Answer):
    pass


def test_former_names_of_arguments(agree):
    def program(lib):
        seen = []

        def flaky(state, runtime):
            seen.append(state)
            if len(seen) == 1:
                raise ConnectionError
            return {"answer": runtime.context["user"]}

        builder = lib.StateGraph(State, input=Question, output=Answer, config_schema=dict)
        builder.add_node(flaky, retry=lib.RetryPolicy(0, jitter=False), input=Question)
        graph = builder.add_edge(lib.START, "flaky").compile(lib.InMemorySaver())
        input = {"question": "who?", "answer": "dropped"}
        return graph.invoke(input, THREAD, context={"user": "li"}, checkpoint_during=True), seen

    assert agree(program) == ({"answer": "li"}, [{"question": "who?"}] * 2)


@pytest.mark.parametrize("package", ["langgraph", "foldline"])
def test_node_interrupt_pauses_until_the_state_has_changed(package):
    graph, errors = import_module(f"{package}.graph"), import_module(f"{package}.errors")

    def check(state):
        if len(state["question"]) > 5:
            raise errors.NodeInterrupt("too long")
        return {"answer": "fine"}

    saver = import_module(f"{package}.checkpoint.memory").InMemorySaver()
    app = graph.StateGraph(State).add_node(check).add_edge(graph.START, "check").compile(saver)
    assert isinstance(app, import_module(f"{package}.pregel").Pregel)
    for input in ({"question": "how long?"}, None, import_module(f"{package}.types").Command(resume="go")):
        app.invoke(input, THREAD)
        assert [asked.value for asked in app.get_state(THREAD).interrupts] == ["too long"]
    app.update_state(THREAD, {"question": "hi"})
    assert app.invoke(None, THREAD) == {"question": "hi", "answer": "fine"}


def test_message_graph(agree):
    def program(lib):
        builder = lib.MessageGraph().add_node("reply", lambda chat: AIMessage(f"{len(chat)} so far"))
        return [m.content for m in builder.set_entry_point("reply").compile().invoke([("user", "hi")])]

    assert agree(program) == ["hi", "1 so far"]


def test_a_command_without_an_answer_has_a_false_resume():
    assert not foldline.Command().resume and not foldline.Command(goto="a").resume


@pytest.mark.parametrize(("status", "retried"), [(429, True), (503, True), (400, False)])
def test_the_default_policy_retries_a_rate_limit(status, retried):
    import httpx

    error = httpx.HTTPStatusError("refused", request=None, response=httpx.Response(status))
    assert foldline.RetryPolicy().covers(error) is retried


def reopened_store(module, name, where):
    """Writes through the sync class, and reads through the async one."""
    with getattr(module, name).from_conn_string(where) as store:
        store.setup()
        store.put(("users", "li"), "likes", {"drink": "tea"})

    async def read():
        async with getattr(module, f"Async{name}").from_conn_string(where) as store:
            await store.setup()
            return [item.value for item in await store.asearch(("users",), filter={"drink": "tea"})]

    return asyncio.run(read())


@pytest.mark.parametrize("package", ["langgraph", "foldline"])
def test_the_sqlite_store_classes(package, tmp_path):
    module = import_module(f"{package}.store.sqlite")
    assert reopened_store(module, "SqliteStore", str(tmp_path / "store.db")) == [{"drink": "tea"}]


def test_the_postgresql_store_classes(postgres_url):
    module = import_module("foldline.store.postgres")
    assert reopened_store(module, "PostgresStore", postgres_url) == [{"drink": "tea"}]
