"""An answer that does not fit is refused, and the question stays open."""

import dataclasses
import threading

import pytest
from flows import chain, side_by_side, thread

import foldline
from foldline import Command, InvalidAnswer, InvalidArgument, interrupt


@pytest.fixture
def log():
    with foldline.connect("memory:") as log:
        yield log


@dataclasses.dataclass
class Verdict:
    ok: bool
    limit: int


def asking(log, **options):
    def ask(state):
        return {"value": interrupt("ok?", **options)}

    graph = chain(log, ask)
    return graph, graph.invoke({}, thread())["__interrupt__"][0].id


@pytest.mark.parametrize(
    ("options", "wrong", "right", "seen"),
    [
        ({"choices": ["yes", "no"]}, "Yes", "yes", "yes"),
        ({"choices": [True, False]}, 1, True, True),
        ({"response_schema": {"type": "integer", "minimum": 1}}, 0, 1, 1),
        ({"response_schema": Verdict}, {"ok": "yes"}, {"ok": True, "limit": 5}, Verdict(True, 5)),
        ({"response_schema": Verdict}, Verdict(True, "5"), Verdict(True, 5), Verdict(True, 5)),
    ],
)
def test_an_answer_that_does_not_fit_leaves_the_question_open(log, options, wrong, right, seen):
    graph, id = asking(log, **options)
    with pytest.raises(InvalidAnswer, match=id):
        graph.invoke(Command(resume=wrong), thread())
    with pytest.raises(InvalidAnswer, match=id):
        log.answer("t", id, wrong)
    with pytest.raises(foldline.UnstorableValue):
        log.answer("t", id, threading.Lock())
    assert log.thread("t").status == "waiting"
    assert graph.invoke(Command(resume={id: right}), thread())["value"] == seen


@pytest.mark.parametrize("bare", ["yes", {"approved": "yes"}])
def test_a_named_question_takes_no_bare_answer(log, bare):
    graph, id = asking(log, name="manager")
    with pytest.raises(InvalidAnswer, match=id):
        graph.invoke(Command(resume=bare), thread())


def test_of_several_answers_in_one_command_none_counts_if_one_is_wrong(log):
    def first(state):
        interrupt("a", choices=[1])

    def second(state):
        interrupt("b", choices=[1])

    graph = side_by_side(log, first, second)
    a, b = (each.id for each in graph.invoke({}, thread())["__interrupt__"])
    with pytest.raises(InvalidAnswer):
        graph.invoke(Command(resume={a: 1, b: 2}), thread())
    assert len(log.thread("t").interrupts) == 2


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"choices": "yes"}, "choices"),
        ({"choices": []}, "choices"),
        ({"choices": 3}, "choices"),
        ({"default": "no"}, "timeout"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": "1h"}, "timeout"),
        ({"timeout": float("inf")}, "timeout"),
        ({"timeout": 1e18}, "timeout"),
        ({"name": ""}, "name"),
        ({"response_schema": {"type": "text"}}, "response_schema"),
        ({"response_schema": ["yes", "no"]}, "response_schema"),
    ],
    ids=str,
)
def test_a_question_that_cannot_be_meant_fails_its_node(log, options, named):
    with pytest.raises(InvalidArgument, match=named):
        asking(log, **options)
    assert log.thread("t").status == "failed"


def test_a_question_outside_a_graph_is_refused():
    with pytest.raises(foldline.OutsideRun):
        interrupt("ok?")


@pytest.mark.parametrize("mistype", [lambda id: id[:-1], str.upper, lambda id: f"{id}\n"])
def test_a_refusal_under_a_mistyped_id_is_not_taken_for_a_bare_answer(log, mistype):
    graph, id = asking(log)
    with pytest.raises(InvalidAnswer, match=id):
        graph.invoke(Command(resume={mistype(id): False}), thread())
