"""Each question is answered once, with exactly what was given."""

import contextlib

import pytest
from faults.marks import in_memory
from flows import chain, side_by_side, thread, types_of

import foldline
from foldline import AlreadyAnswered, Command, InvalidAnswer, ThreadBusy, interrupt


def approve(state):
    return {"value": interrupt("ok?", name="manager", choices=["approved", "rejected"])}


def ask(state):
    return {"value": interrupt("what?")}


def ask_too(state):
    return {"n": interrupt("how many?")}


def first_id(result):
    return result["__interrupt__"][0].id


def test_two_approvals_at_once_log_one_answer_and_run_later_nodes_once(log, race, provider):
    def ship(state):
        provider.do("ship")

    graph = chain(log, approve, ship)
    answer = Command(resume={first_id(graph.invoke({}, thread())): "approved"})
    outcomes = race(*[lambda: graph.invoke(answer, thread())] * 2)
    assert {type(outcome) for outcome in outcomes} in ({dict}, {dict, ThreadBusy})
    assert (types_of(log).count("Resumed"), provider.count("ship")) == (1, 1)
    assert log.thread("t").status == "done"


def test_of_an_approval_and_a_rejection_one_wins_and_the_other_is_told_by_whom(log, race):
    graph = chain(log, approve)
    id = first_id(graph.invoke({}, thread()))
    li, wu = race(
        lambda: graph.invoke(Command(resume={id: "approved"}, actor="li"), thread()),
        lambda: graph.invoke(Command(resume={id: "rejected"}, actor="wu"), thread()),
    )
    winner, loser, actor = (li, wu, "li") if isinstance(li, dict) else (wu, li, "wu")
    assert isinstance(loser, AlreadyAnswered)
    assert f"by {actor}" in str(loser)
    assert winner["value"] in str(loser)
    assert log.thread("t").values["value"] == winner["value"]
    assert [event.actor for event in log.audit("t") if event.type == "Resumed"] == [actor]


def test_an_answer_that_comes_again_leaves_the_next_question_open(log):
    graph = chain(log, ask, ask_too)
    id = first_id(graph.invoke({}, thread()))
    following = first_id(graph.invoke(Command(resume={id: "yes"}), thread()))
    events = log.audit("t", everything=True)
    assert first_id(graph.invoke(Command(resume={id: "yes"}), thread())) == following != id
    log.answer("t", id, "yes")
    with pytest.raises(AlreadyAnswered):
        log.answer("t", id, "no")
    assert log.audit("t", everything=True) == events


def test_a_bare_answer_to_two_open_questions_is_refused_with_their_ids(log):
    graph = side_by_side(log, ask, ask_too)
    what, many = (each.id for each in graph.invoke({}, thread())["__interrupt__"])
    with pytest.raises(InvalidAnswer, match=f"{what}.*{many}|{many}.*{what}"):
        graph.invoke(Command(resume="yes"), thread())
    assert first_id(graph.invoke(Command(resume={many: 3}), thread())) == what
    result = graph.invoke(Command(resume="yes"), thread())
    assert (result["value"], result["n"]) == ("yes", 3)


def test_an_answer_that_nothing_waits_for_is_an_error_and_starts_nothing(log):
    graph, stray = chain(log, ask), "0" * 32
    graph.invoke({}, thread("open"))
    graph.invoke({}, thread("done"))
    graph.invoke(Command(resume=1), thread("done"))
    before = [log.audit(name, everything=True) for name in ("open", "done")]
    for name, error in (("open", InvalidAnswer), ("done", InvalidAnswer), ("none", foldline.NotFound)):
        with pytest.raises(error, match=name):
            graph.invoke(Command(resume={stray: 1}), thread(name))
        with pytest.raises(error, match=name):
            log.answer(name, stray, 1)
        if name != "open":
            with pytest.raises(error, match=name):
                graph.invoke(Command(resume=1), thread(name))
    assert [log.audit(name, everything=True) for name in ("open", "done")] == before
    assert sorted(each.thread_id for each in log.threads()) == ["done", "open"]


def test_the_node_gets_exactly_the_answer(log):
    graph = chain(log, ask)
    for number, answer in enumerate([None, False, 0, "", {}, [], (), {"ok": True}, {1: 2}]):
        graph.invoke({}, thread(f"bare {number}"))
        bare = graph.invoke(Command(resume=answer), thread(f"bare {number}"))
        id = first_id(graph.invoke({}, thread(f"addressed {number}")))
        addressed = graph.invoke(Command(resume={id: answer}), thread(f"addressed {number}"))
        assert repr(bare["value"]) == repr(addressed["value"]) == repr(answer)


def test_an_update_keeps_the_question_and_the_finished_siblings(log):
    runs = []

    def sibling(state):
        runs.append(1)
        return {"seen": ["sibling"]}

    graph = side_by_side(log, approve, sibling)
    id = first_id(graph.invoke({}, thread()))
    graph.update_state(thread(), {"n": 7})
    assert [each.id for each in log.thread("t").interrupts] == [id]
    result = graph.invoke(Command(resume={id: "approved"}), thread())
    assert (result, runs) == ({"n": 7, "value": "approved", "seen": ["sibling"]}, [1])


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_node_that_catches_the_pause_still_pauses(log, caught):
    def stubborn(state):
        answer = "swallowed"
        with contextlib.suppress(caught):
            answer = interrupt("ok?")
        return {"value": answer}

    graph = chain(log, stubborn)
    assert "value" not in graph.invoke({}, thread())
    assert log.thread("t").status == "waiting"
    assert graph.invoke(Command(resume="yes"), thread())["value"] == "yes"


@in_memory
def test_a_withdrawn_or_cancelled_question_takes_no_answer(log):
    graph = chain(log, approve)
    old = first_id(graph.invoke({"n": 1}, thread()))
    new = first_id(graph.invoke({"n": 1000}, thread()))
    with pytest.raises(InvalidAnswer, match=new):
        log.answer("t", old, "approved")
    log.cancel("t")
    with pytest.raises(InvalidAnswer, match="cancelled"):
        log.answer("t", new, "approved")


@in_memory
def test_the_order_of_choices_is_no_change(log):
    choices = ["approve", "reject"]
    graph = chain(log, lambda state: {"value": interrupt("Pay?", choices=choices)})
    graph.invoke({}, thread())
    choices.reverse()  # as a set may be in the next process
    assert graph.invoke(Command(resume="approve"), thread())["value"] == "approve"


@in_memory
def test_start_does_not_replace_a_run_that_has_been_answered(log):
    graph = chain(log, lambda state: {"value": interrupt("Pay?", name="pay")})
    graph.invoke({}, thread())
    log.answer("t", "pay", "yes")
    with pytest.raises(ThreadBusy, match="waits for a worker"):
        graph.start({}, thread())
    assert graph.invoke(None, thread())["value"] == "yes"
