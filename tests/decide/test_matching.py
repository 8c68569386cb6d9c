import pytest
from decide.history import AT_PAY, PAY, Given

from foldline.kernel.decide import records
from foldline.kernel.decide.matching import Unmet, is_due_to_edit
from foldline.kernel.model import events as e


def unmet(*events):
    thread = Given(*AT_PAY, *events).thread
    return thread, Unmet(thread, thread.scopes[""], PAY)


def made(context, slot):
    return e.EffectIntended(context, slot, "key", 1), e.EffectCompleted(context, slot, "key", 1)


def question(value, id="", **more):
    return e.Interrupted(PAY, id, value, **more)


def test_meeting_a_subtask_accounts_for_the_effects_in_it():
    thread, records = unmet(*made(f"{PAY}/@settle#a#0", "charge#a#0"), *made(PAY, "charge#b#0"))
    assert len(records.effects) == 2
    records.take(thread, "@settle#a#0")
    assert list(records.effects) == [f"{PAY}/charge#b#0"]


def test_a_new_call_ahead_of_a_record_is_a_divergence_and_one_after_it_is_not():
    for order, diverged in ((["charge#x#0"], True), (["charge#a#0", "charge#x#0"], False)):
        thread, records = unmet(*made(PAY, "charge#a#0"))
        for slot in order:
            records.take(thread, slot)
            records.diverges_at(thread, slot)
        assert records.diverged is diverged


def test_questions_are_found_by_content_and_each_once():
    _, records = unmet(
        question({"a": 1, "b": 2}, "first"), question("B?", "second"), question(1, "third", key="k")
    )
    assert records.take_question(question("B?", choices=["yes"])) is None
    assert records.take_question(question("B?")).asked.id == "second"
    assert records.take_question(question("B?")) is None
    assert records.take_question(question({"b": 2, "a": 1})).asked.id == "first"
    assert records.take_question(question(2, key="k")).asked.id == "third"


@pytest.mark.parametrize(
    ("shown", "asked", "explained"),
    [
        ({"row": "A", "amount": 10}, {"row": "A", "amount": 1200}, True),
        ("Pay 10 for A?", "Pay 1,200.00 for A?", True),
        ({"row": "A", "amount": 10}, {"row": "B", "amount": 1200}, False),
        ("Pay 10 for A?", "Pay 2400 for A?", False),
    ],
)
def test_an_edit_explains_only_the_words_that_it_wrote(shown, asked, explained):
    edit = {"amount": 10, "rows": ["A", "B"]}, {"amount": 1200, "rows": ["A", "B"]}
    assert is_due_to_edit(question(shown), question(asked), edit) is explained


def test_a_task_whose_step_is_over_logs_nothing():
    late = e.ValueRecorded("review:1.0", "=now##0", 1)
    assert Given(*AT_PAY).when(records.note, late.task, late).events == []


def test_of_two_attempts_of_a_subtask_the_first_result_counts():
    given = Given(*AT_PAY, e.CallCompleted(PAY, "@t##0", "first"))
    assert given.when(records.end_call, e.CallCompleted(PAY, "@t##0", "second")) == ([], "first")
