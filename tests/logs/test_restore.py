"""A backup is restored while a process has the log open."""

import sqlite3
from contextlib import closing
from typing import TypedDict

import pytest

import foldline
from foldline import START, StateGraph


class Count(TypedDict):
    n: int
    by: int


def copy(source, target):
    with closing(sqlite3.connect(source)) as a, closing(sqlite3.connect(target)) as b:
        a.backup(b)


def counter(log, node=lambda state: {"n": state["n"] + state["by"]}):
    return StateGraph(Count).add_node("add", node).add_edge(START, "add").compile(log)


CONFIG = {"configurable": {"thread_id": "t"}}


def test_a_cached_thread_is_not_continued_over_another_history(tmp_path):
    live, backup = tmp_path / "live.db", tmp_path / "backup.db"
    with foldline.connect(f"sqlite:///{backup}") as other:
        counter(other).invoke({"n": 100, "by": 1}, CONFIG)
    with foldline.connect(f"sqlite:///{live}") as log:
        graph = counter(log)
        graph.invoke({"n": 0, "by": 1}, CONFIG)
        copy(backup, live)
        assert graph.invoke({"by": 1}, CONFIG)["n"] == 102
        assert log.verify().ok


def test_a_run_stops_when_its_history_is_replaced(tmp_path):
    live, backup = tmp_path / "live.db", tmp_path / "backup.db"

    def back_up(state):
        copy(tmp_path / "other.db", backup)
        return {"n": 100}

    with foldline.connect(f"sqlite:///{tmp_path}/other.db") as other:
        counter(other, back_up).invoke({"n": 7, "by": 1}, CONFIG)
    with foldline.connect(f"sqlite:///{live}") as log:
        with pytest.raises(foldline.ThreadBusy):
            counter(log, lambda state: copy(backup, live)).invoke({"n": 0, "by": 1}, CONFIG)
        assert log.verify().ok and log.thread("t").values["n"] == 7
