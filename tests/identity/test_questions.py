"""An answer reaches only the question that the person saw."""

import asyncio
import itertools
from contextlib import suppress

import pytest
from flows import chain, thread
from identity.apps import App

from foldline import Command, FoldlineError, InvalidAnswer, Worker, check, connect, interrupt


def paying_if_approved(app, rows):
    async def review(state):
        for row in list(rows):
            if interrupt(f"pay {row}?"):
                await app.pay(row)

    return app.graph(review)


def reject_the_rest(app, graph):
    """Gives the questions that were still to be answered."""
    rejected = []
    while app.asked:
        rejected.append(app.asked[0])
        assert len(rejected) < 10
        app.answer(graph, app.asked[0], False)
    return rejected


@pytest.mark.parametrize("later", ["AB", "XBA", "BXA"])
def test_an_approval_follows_its_row_when_the_rows_come_in_another_order(app, later):
    rows = ["B", "A"]
    graph = paying_if_approved(app, rows)
    app.run(graph, {})
    rows[:] = later
    app.answer(graph, "pay B?")
    assert set(app.paid) <= {"B"}
    assert reject_the_rest(app, graph) == [f"pay {row}?" for row in later if row != "B"]
    app.assert_done(None, ["B"])


def test_the_approval_of_a_row_that_is_gone_pays_no_other(app):
    rows = ["B", "A"]
    graph = paying_if_approved(app, rows)
    app.run(graph, {})
    rows.remove("B")
    app.answer(graph, "pay B?")
    assert reject_the_rest(app, graph) == ["pay A?"]
    app.assert_done(None, [])


@pytest.mark.parametrize("place", ["node", "task", "subgraph"])
def test_gathered_questions_that_come_in_another_order_keep_their_answers(memory, place):
    app, turns = App(memory, "async"), {"A": 5, "B": 0}
    app.place = place

    async def one(row):
        for _ in range(turns[row]):
            await asyncio.sleep(0)
        if interrupt(f"pay {row}?"):
            await app.pay(row)

    async def review(state):
        await asyncio.gather(one("A"), one("B"))

    graph = app.graph(review)
    app.run(graph, {})
    turns.update(A=0, B=5)
    assert check(graph).ok
    app.answer(graph, "pay B?")
    assert "A" not in app.paid
    assert reject_the_rest(app, graph) == ["pay A?"]
    app.assert_done(None, ["B"])


def test_equal_questions_are_answered_one_by_one(app):
    async def review(state):
        return {"value": [interrupt("again?") for _ in range(3)]}

    graph = app.graph(review)
    app.run(graph, {})
    for answer in "xyz":
        app.answer(graph, "again?", answer)
    app.assert_done(list("xyz"), [])


def charging(app, **options):
    async def review(state):
        if interrupt({"amount": state["n"]}, **options):
            await app.pay(state["n"])

    return app.graph(review)


@pytest.mark.parametrize("options", [{}, {"name": "finance"}], ids=["unnamed", "named"])
def test_an_approval_of_one_amount_does_not_charge_an_edited_one(flat, options):
    graph = charging(flat, **options)
    [shown] = flat.run(graph, {"n": 10}).interrupts
    graph.update_state(thread(), {"n": 99_999})
    [again] = flat.answer(graph, {"amount": 10}).interrupts
    assert (again.value, flat.paid) == ({"amount": 99_999}, [])
    assert again.id != shown.id
    flat.answer(graph, {"amount": 99_999})
    flat.assert_done(None, [99_999])


def test_an_edit_between_the_answer_and_the_worker_is_not_approved(memory):
    app = App(memory, "worker")
    graph = charging(app)
    memory.answer("t", app.run(graph, {"n": 10}).interrupts[0].id, True)
    graph.update_state(thread(), {"n": 99_999})
    Worker(graph).run_due()
    assert (app.asked, app.paid) == ([{"amount": 99_999}], [])


def test_an_edit_of_something_else_keeps_the_question_and_its_answer(flat):
    graph = charging(flat)
    flat.run(graph, {"n": 10})
    graph.update_state(thread(), {"value": "a note"})
    flat.answer(graph, {"amount": 10})
    flat.assert_done("a note", [10])


@pytest.mark.parametrize("by_id", [True, False])
@pytest.mark.parametrize("driver", ["sync", "async"])
def test_an_edit_in_the_same_command_as_the_answer_keeps_the_answer(memory, driver, by_id):
    app = App(memory, driver)
    graph = charging(app)
    [shown] = app.run(graph, {"n": 10}).interrupts
    app.run(graph, Command(update={"n": 12}, resume={shown.id: True} if by_id else True))
    app.assert_done(None, [12])


def test_an_edit_with_the_answer_holds_when_the_node_runs_a_third_time(flat):
    async def review(state):
        if interrupt({"amount": state["n"]}) and interrupt("sure?"):
            await flat.pay(state["n"])

    graph = flat.graph(review)
    flat.run(graph, {"n": 10})
    flat.run(graph, Command(update={"n": 12}, resume=True))
    flat.answer(graph, "sure?")
    flat.assert_done(None, [12])


def test_an_edit_with_the_answer_does_not_cover_a_later_edit(flat):
    async def review(state):
        if interrupt({"amount": state["n"]}) and interrupt("sure?"):
            await flat.pay(state["n"])

    graph = flat.graph(review)
    flat.run(graph, {"n": 10})
    flat.run(graph, Command(update={"n": 12}, resume=True))
    graph.update_state(thread(), {"n": 99_999})
    flat.answer(graph, "sure?")
    assert (flat.asked, flat.paid) == ([{"amount": 99_999}], [])


def test_an_edit_with_one_answer_does_not_change_what_another_person_approved(flat):
    async def review(state):
        if interrupt({"amount": state["n"]}, name="finance") and interrupt("ship?", name="sales"):
            await flat.pay(state["n"])

    graph = flat.graph(review)
    flat.run(graph, {"n": 10})
    [sales] = flat.answer(graph, {"amount": 10}).interrupts
    flat.run(graph, Command(update={"n": 99_999}, resume={sales.id: True}))
    assert (flat.asked, flat.paid) == ([{"amount": 99_999}], [])


def test_an_answer_with_an_edit_goes_to_its_own_question_when_the_edit_changes_two(flat):
    async def review(state):
        return {"value": {row: interrupt(f"pay {row} {state['n']}?") for row in "AB"}}

    graph = flat.graph(review)
    flat.run(graph, {"n": 10})
    flat.answer(graph, "pay A 10?", "for A")
    flat.run(graph, Command(update={"n": 12}, resume="for B"))
    assert flat.thread.interrupts[0].previous.value == "pay A 10?"
    flat.answer(graph, "pay A 12?", "for A again")
    flat.assert_done({"A": "for A again", "B": "for B"}, [])


def drafting(app, drafts, **options):
    async def review(state):
        draft = next(drafts)
        if interrupt(draft, **options):
            await app.pay(draft)

    return app.graph(review)


def test_a_new_draft_is_asked_again_and_the_old_answer_stays_in_the_audit(app):
    graph = drafting(app, itertools.chain(["Dear Li"], itertools.repeat("Dear Wu")))
    [first] = app.run(graph, {}).interrupts
    [second] = app.answer(graph, "Dear Li", "send the first").interrupts
    assert (second.value, app.paid) == ("Dear Wu", [])
    assert second.id != first.id
    app.answer(graph, "Dear Wu")
    app.assert_done(None, ["Dear Wu"])
    assert "send the first" in [event.data.get("value") for event in app.log.audit("t")]


def test_a_late_answer_to_a_question_that_was_replaced_is_refused(flat):
    graph = drafting(flat, itertools.chain(["Dear Li"], itertools.repeat("Dear Wu")))
    [first] = flat.run(graph, {}).interrupts
    flat.run(graph)
    if flat.asked == ["Dear Li"]:  # without an answer, the node need not run again
        flat.answer(graph, "Dear Li", False)
    with pytest.raises(InvalidAnswer):
        flat.log.answer("t", first.id, True)
    assert (flat.asked, flat.paid) == (["Dear Wu"], [])


def test_a_question_with_other_choices_is_asked_again(app):
    choices = ["keep", "delete one"]

    async def review(state):
        return {"value": interrupt("what now?", choices=choices)}

    graph = app.graph(review)
    app.run(graph, {})
    choices[1] = "delete all"
    [again] = app.answer(graph, "what now?", "delete one").interrupts
    assert again.choices == ["keep", "delete all"]


def test_the_order_of_a_dict_or_a_set_does_not_make_another_question(app):
    values = iter([{"a": 1, "b": {0, 8}}, {"b": {8, 0}, "a": 1}])

    async def review(state):
        return {"value": interrupt(next(values))}

    graph = app.graph(review)
    app.run(graph, {})
    app.answer(graph, {"a": 1, "b": {0, 8}}, "yes")
    app.assert_done("yes", [])


def test_a_key_identifies_a_question_whose_value_holds_something_incidental(app):
    ticks, rows = itertools.count(), ["B", "A"]

    async def review(state):
        for row in list(rows):
            if interrupt({"row": row, "at": next(ticks)}, key=row):
                await app.pay(row)

    graph = app.graph(review)
    app.run(graph, {})
    rows.reverse()
    app.answer(graph, app.asked[0])
    assert [shown["row"] for shown in reject_the_rest(app, graph)] == ["A"]
    app.assert_done(None, ["B"])


def test_a_question_that_keeps_changing_says_so_and_names_the_cures(app, caplog, recwarn):
    graph = drafting(app, (f"draft {number}" for number in itertools.count()))
    app.run(graph, {})
    for _ in range(6):
        if app.asked:
            with suppress(FoldlineError):
                app.answer(graph, app.asked[0])
    said = f"{app.thread!r} {caplog.text} {[str(warning.message) for warning in recwarn]}"
    assert app.paid == []
    assert [cure for cure in ("key=", "@task", "now()") if cure not in said] == []


def test_a_draft_from_a_task_is_asked_once(app):
    numbers = itertools.count()

    async def write():
        return f"draft {next(numbers)}"

    async def review(state):
        return {"value": interrupt(await app.task(write)())}

    graph = app.graph(review)
    app.run(graph, {})
    app.answer(graph, "draft 0", "good")
    app.assert_done("good", [])


def deployed(app, *questions):
    async def review(state):
        return {"value": {question: interrupt(question) for question in questions}}

    return app.graph(review)


def test_a_question_that_a_deploy_puts_first_is_asked(app):
    app.run(deployed(app, "ship?"), {})
    graph = deployed(app, "legal?", "ship?")
    app.answer(graph, "ship?", "by sea")
    assert app.asked == ["legal?"]
    app.answer(graph, "legal?", "fine")
    app.assert_done({"legal?": "fine", "ship?": "by sea"}, [])


def test_the_answer_to_a_question_that_a_deploy_removes_goes_to_no_other(app):
    app.run(deployed(app, "legal?", "ship?"), {})
    app.answer(deployed(app, "ship?"), "legal?", "fine")
    assert app.asked == ["ship?"]


@pytest.mark.parametrize("through", ["subgraph", "task"])
def test_questions_in_work_that_is_started_for_each_row_follow_their_rows(flat, through):
    rows = ["B", "A"]

    class Row:
        def __init__(self, id):
            self.id = id

    async def ask(state):
        return {"value": interrupt(f"pay {state['value']}?")}

    async def ask_about(row):
        return interrupt(f"pay {row.id}?")

    inner, in_task = flat.subgraph(ask), flat.task(ask_about)

    async def is_approved(row):
        if through == "task":
            return await in_task(Row(row))
        return (await flat.invoke(inner, {"value": row}))["value"]

    async def review(state):
        return {"value": {row: await is_approved(row) for row in list(rows)}}

    graph = flat.graph(review)
    flat.run(graph, {})
    rows.reverse()
    flat.answer(graph, "pay B?")
    reject_the_rest(flat, graph)
    flat.assert_done_or_conflict({"A": False, "B": True}, [], paid_before=[])


def test_a_changed_question_is_asked_again_after_the_log_is_reopened(durable_url):
    def review(state):
        return {"value": interrupt({"amount": state["n"]})}

    with connect(durable_url) as log:
        graph = chain(log, review)
        [shown] = graph.invoke({"n": 10}, thread())["__interrupt__"]
        graph.update_state(thread(), {"n": 99_999})
    with connect(durable_url) as log:
        [again] = chain(log, review).invoke(Command(resume={shown.id: "no"}), thread())["__interrupt__"]
    with connect(durable_url) as log:
        ended = chain(log, review).invoke(Command(resume={again.id: "yes"}), thread())
    assert (again.value, ended) == ({"amount": 99_999}, {"n": 99_999, "value": "yes", "seen": []})
