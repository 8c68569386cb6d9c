"""A question can be answered by its name, unless the name could mean another question."""

import pytest
from flows import chain, thread
from pydantic import BaseModel, field_validator

from foldline import AlreadyAnswered, Command, InvalidAnswer, approval, interrupt


def manager(state):
    return {"seen": [interrupt("pay?", name="manager")]}


def form(state):
    return {"seen": [interrupt("details?")]}


def test_a_name_answers_and_a_repeat_is_known_as_one(log):
    graph = chain(log, manager)
    graph.invoke({}, thread())
    with pytest.raises(InvalidAnswer, match=r"no open interrupt manger.*\(manager\)"):
        log.answer("t", "manger", "yes")
    log.answer("t", "manager", "yes", actor="li")
    assert graph.invoke(Command(resume={"manager": "yes"}, actor="li"), thread()) == {"seen": ["yes"]}
    with pytest.raises(AlreadyAnswered):
        log.answer("t", "manager", "no")


def test_an_answer_sent_twice_by_name_does_not_reach_the_next_question_of_that_name(log):
    def each(state):
        return {"seen": [interrupt(f"pay {row}?", name="manager") for row in "AB"]}

    graph = chain(log, each)
    graph.invoke({}, thread())
    (second,) = graph.invoke(Command(resume={"manager": "yes"}), thread())["__interrupt__"]
    with pytest.raises(InvalidAnswer, match=f"more than one question has been named manager.*{second.id}"):
        graph.invoke(Command(resume={"manager": "yes"}), thread())
    with pytest.raises(InvalidAnswer, match="more than one"):
        log.answer("t", "manager", "yes")
    assert log.thread("t").interrupts == [second]


def test_a_late_vote_by_name_is_not_taken_for_the_answer_to_an_unnamed_question(log):
    def finance(state):
        approval("pay?", name="finance")

    graph = chain(log, finance, form)
    graph.invoke({}, thread())
    graph.invoke(Command(resume={"finance": True}, actor="li"), thread())
    with pytest.raises(InvalidAnswer, match="finance is no longer open"):
        graph.invoke(Command(resume={"finance": False}, actor="bo"), thread())


def test_a_dict_still_answers_an_unnamed_question_whatever_its_keys(log):
    graph = chain(log, manager, form)
    graph.invoke({}, thread())
    graph.invoke(Command(resume={"manager": "yes"}), thread())
    with pytest.raises(InvalidAnswer, match="manager is no longer open"):
        graph.invoke(Command(resume={"manager": "yes"}), thread())
    assert graph.invoke(Command(resume={"manager": "li"}), thread()) == {"seen": ["yes", {"manager": "li"}]}


def test_a_name_still_serves_after_a_validator_has_refused_an_answer(log):
    class Even(BaseModel):
        n: int

        @field_validator("n")
        @classmethod
        def even(cls, n):
            assert n % 2 == 0
            return n

    def count(state):
        return {"n": interrupt("how many?", name="count", response_schema=Even).n}

    graph = chain(log, count)
    graph.invoke({}, thread())
    with pytest.raises(InvalidAnswer, match="was refused"):
        graph.invoke(Command(resume={"count": {"n": 1}}), thread())
    assert graph.invoke(Command(resume={"count": {"n": 2}}), thread())["n"] == 2
