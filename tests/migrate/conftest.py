"""One program is built on LangGraph with a real saver, and on Foldline with a log."""

from contextlib import ExitStack
from importlib import import_module
from types import SimpleNamespace

import pytest

import foldline
from foldline.migrate import import_langgraph

MODULES = ("graph", "types", "func", "channels", "prebuilt")


def library(package):
    modules = [import_module(f"{package}.{name}") for name in MODULES]
    return SimpleNamespace(**{name: value for m in reversed(modules) for name, value in vars(m).items()})


def thread(id="t"):
    return {"configurable": {"thread_id": id}}


class Move:
    """`program(library, calls)` gives a builder, or a function that takes a checkpointer."""

    def __init__(self, url, saver, log):
        self.url, self.saver, self.log = url, saver, log
        self.old_calls, self.new_calls = [], []

    def build(self, program, **options):
        def graph(package, calls, checkpointer):
            built = program(library(package), calls)
            return built(checkpointer) if callable(built) else built.compile(checkpointer, **options)

        self.old = graph("langgraph", self.old_calls, self.saver)
        self.new = graph("foldline", self.new_calls, self.log)
        return self.old

    def run(self, **options):
        report = import_langgraph(self.url, self.new, **options)
        assert self.new_calls == []
        return report

    def assert_same_position(self):
        old, new = self.old.get_state(thread()), self.new.get_state(thread())
        assert new.values == old.values
        assert sorted(new.next) == sorted(old.next)
        return new

    def assert_same_ending(self, *answers, ids=None):
        """Each answer goes to both. They must make the same calls from here on, and give the same output."""
        self.old_calls.clear()
        for answer in answers:
            ours = {ids[id]: value for id, value in answer.items()} if ids else answer
            old = self.old.invoke(answer and library("langgraph").Command(resume=answer), thread())
            new = self.new.invoke(answer and foldline.Command(resume=ours), thread())
        assert new == old
        assert sorted(self.new_calls) == sorted(self.old_calls)
        assert self.log.thread("t").status == "done"
        assert self.log.verify().ok
        return new


@pytest.fixture(params=["sqlite", "postgresql"])
def move(request, fresh_url):
    from langgraph.checkpoint.postgres import PostgresSaver
    from langgraph.checkpoint.sqlite import SqliteSaver

    url = fresh_url(request.param)
    with ExitStack() as stack:
        if request.param == "sqlite":
            saver = stack.enter_context(SqliteSaver.from_conn_string(url.removeprefix("sqlite:///")))
        else:
            saver = stack.enter_context(PostgresSaver.from_conn_string(url))
        saver.setup()
        yield Move(url, saver, stack.enter_context(foldline.connect("memory:")))
