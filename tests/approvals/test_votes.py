"""An approval's policy holds, however the vote comes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from approvals.purchases import Purchase
from flows import chain, side_by_side, thread, types_of

import foldline
from foldline import (
    AlreadyAnswered,
    Command,
    Decision,
    InvalidAnswer,
    InvalidArgument,
    VoteRefused,
    approval,
    interrupt,
)
from foldline.testing import Sandbox, crash_everywhere


@pytest.fixture(params=["vote", "resume"])
def way(request):
    return request.param


def test_a_quorum_approves_and_the_node_gets_every_vote(log, way):
    purchase = Purchase(log).ask()
    vote = getattr(purchase, way)
    vote("li", comment="checked")
    assert (log.thread("t").status, purchase.voters(), purchase.go_on()) == ("waiting", ["li"], None)
    assert purchase.open().id == purchase.question.id
    vote("bo", roles=["hr", "finance"])
    decision = purchase.go_on()
    assert (decision.approved, decision.expired, purchase.paid) == (True, False, [100])
    votes = [event for event in log.audit("t") if event.type == "Voted"]
    assert [(v.actor, v.approved, v.comment, v.at) for v in decision.votes] == [
        ("li", True, "checked", votes[0].at),
        ("bo", True, None, votes[1].at),
    ]
    assert [(vote.actor, vote.data["roles"]) for vote in votes] == [
        ("li", ["finance"]),
        ("bo", ["finance", "hr"]),
    ]
    assert log.thread("t").values["value"] == decision
    assert log.verify().ok


def test_one_rejection_ends_it(log, way):
    purchase = Purchase(log, quorum=3).ask()
    vote = getattr(purchase, way)
    vote("li")
    vote("bo", False)
    with pytest.raises(AlreadyAnswered, match="already rejected by bo"):
        vote("wu")
    decision = purchase.go_on()
    assert (bool(decision), decision.expired, purchase.paid) == (False, False, [])
    assert [vote.approved for vote in decision.votes] == [True, False]


@pytest.mark.parametrize(
    ("vote", "error", "cause"),
    [
        ({"actor": "li", "roles": ["hr"]}, VoteRefused, "needs the role finance, and li has hr"),
        ({"actor": "li", "roles": "fi nance", "value": False}, VoteRefused, "needs the role finance"),
        ({"actor": None}, VoteRefused, "who casts it"),
        ({"actor": " \u200b"}, VoteRefused, "who casts it"),
        ({"actor": "Ana Díaz"}, VoteRefused, "is excluded"),
        ({"actor": "ana  di\u0301az ", "value": False}, VoteRefused, "is excluded"),
        ({"actor": "li", "value": "no"}, InvalidAnswer, "True to approve or False"),
        ({"actor": "li", "value": 1}, InvalidAnswer, "True to approve or False"),
        ({"actor": "li", "roles": {"finance": False}}, InvalidArgument, "list of names"),
    ],
)
def test_a_vote_against_the_policy_is_refused_and_logs_nothing(memory, way, vote, error, cause):
    purchase = Purchase(memory).ask()
    before = memory.thread("t").position
    with pytest.raises(error, match=cause):
        getattr(purchase, way)(**vote)
    assert memory.thread("t").position == before


@pytest.mark.parametrize(
    "spelling", ["José Li", "JOSÉ LI", "jose\u0301 li", " José\u00a0 Li ", "Ｊosé Li", "Jo\u200bsé Li\ufe0f"]
)
def test_a_person_votes_once_under_any_spelling(memory, way, spelling):
    purchase = Purchase(memory).ask()
    vote = getattr(purchase, way)
    vote("José Li")
    vote(spelling)
    with pytest.raises(AlreadyAnswered, match="José Li has already approved"):
        vote(spelling, False)
    assert purchase.voters() == ["José Li"]
    vote("Jose Li")  # another name, and so another person
    vote(spelling)  # a repeat is known as one after the decision too
    assert types_of(memory).count("Voted") == 2


def test_a_vote_by_both_id_and_name_is_refused(memory):
    purchase = Purchase(memory).ask()
    both = {purchase.question.id: True, "finance": True}
    with pytest.raises(InvalidAnswer, match="twice"):
        purchase.graph.invoke(Command(resume=both, actor="li", roles=["finance"]), thread())
    assert purchase.voters() == []


def test_of_racing_votes_exactly_the_quorum_count(log):
    purchase = Purchase(log, quorum=3).ask()

    def vote(name):
        with suppress(AlreadyAnswered):
            purchase.vote(name)
            return name.lower()

    with ThreadPoolExecutor(8) as pool:
        acknowledged = set(pool.map(vote, ["a", "A", "b", "B", "c", "C", "d", "e"])) - {None}
    assert sorted(vote.actor.lower() for vote in purchase.go_on().votes) == sorted(acknowledged)
    assert (len(acknowledged), purchase.paid) == (3, [100])


@pytest.mark.parametrize("change", ["edit", "edit with the last vote", "policy"])
def test_a_changed_question_starts_with_no_votes(log, change):
    purchase = Purchase(log).ask()
    purchase.vote("li")
    if change == "edit":
        purchase.graph.update_state(thread(), {"n": 99_999})
    elif change == "policy":
        purchase.options["quorum"] = 3
    purchase.resume("bo", update={"n": 99_999} if change == "edit with the last vote" else None)
    again = purchase.open()
    assert (purchase.paid, again.approval.votes, again.previous.id) == ([], (), purchase.question.id)
    (changed,) = log.thread("t").asked_again[again.id].changes
    assert changed.after == (3 if change == "policy" else 99_999)
    assert [event.unused for event in log.audit("t") if event.type == "Voted"] == [True, True]
    with pytest.raises(InvalidAnswer, match="the id of the one that you saw"):
        log.answer("t", "finance", True, "wu", roles=["finance"])


def test_votes_stay_with_the_form_that_they_were_cast_on(memory):
    purchase = Purchase(memory).ask()
    purchase.vote("li")
    purchase.graph.update_state(thread(), {"n": 5})
    purchase.go_on()
    assert purchase.voters() == []
    assert [event.unused for event in memory.audit("t") if event.type == "Voted"] == [True]
    with pytest.raises(InvalidAnswer, match="no open interrupt"):
        purchase.vote("bo")
    purchase.graph.update_state(thread(), {"n": 100})
    purchase.go_on()
    assert purchase.voters() == ["li"]
    purchase.vote("bo")
    assert (purchase.go_on().approved, purchase.paid) == (True, [100])
    assert [event.unused for event in memory.audit("t") if event.type == "Voted"] == [False, False]


def test_an_answer_to_a_plain_question_does_not_count_once_a_deploy_gives_it_a_policy(memory):
    def approve(state):
        return {"value": ask(state["n"], name="finance")}

    graph, ask = chain(memory, approve), lambda n, name: interrupt(n, name=name, choices=[True, False])
    graph.invoke({"n": 1}, thread())
    ask = approval
    (question,) = graph.invoke(Command(resume={"finance": True}, update={"n": 2}), thread())["__interrupt__"]
    assert (question.value, question.approval.votes) == (2, ())


def test_neither_the_order_of_exclusions_nor_the_timers_change_the_question(memory):
    purchase = Purchase(memory, exclude=["x", "y"], remind=60, timeout=600).ask()
    purchase.vote("li")
    purchase.options |= {"exclude": {"y", "x"}, "remind": 120, "timeout": 900}
    purchase.go_on()
    assert (purchase.open().id, purchase.voters()) == (purchase.question.id, ["li"])


def test_a_fork_asks_again_with_no_votes(memory):
    purchase = Purchase(memory).ask()
    before = purchase.graph.get_state(thread()).config
    purchase.vote("li")
    purchase.resume("bo", False)
    purchase.graph.invoke(None, before)
    assert purchase.voters() == []


def test_at_the_deadline_it_expires_with_the_votes_so_far():
    sandbox = Sandbox()
    purchase = Purchase(sandbox.log, timeout=timedelta(days=3)).ask()
    purchase.vote("li")
    sandbox.clock.advance(timedelta(days=3))
    with pytest.raises(AlreadyAnswered, match="deadline"):
        purchase.vote("bo")
    sandbox.advance(0, purchase.graph)
    decision = sandbox.log.thread("t").values["value"]
    assert (decision.approved, decision.expired, [v.actor for v in decision.votes]) == (False, True, ["li"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quorum": 0}, "quorum"),
        ({"quorum": True}, "quorum"),
        ({"exclude": [None]}, "name to exclude"),
        ({"exclude": None}, "exclude must be a list"),
        ({"role": ["a", "b"]}, "role must be text"),
        ({"remind": 0}, "reminders"),
        ({"timeout": "3d"}, "timeout"),
    ],
)
def test_a_policy_that_cannot_be_meant_fails_its_node(memory, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Purchase(memory, **options).ask()


def test_approvals_in_an_async_subgraph_and_a_task_are_voted_on_apart(memory):
    @foldline.task
    def legal():
        return approval("contract", name="legal", exclude="li")

    async def finance(state):
        return {"seen": [approval("price", name="finance", quorum=2).approved]}

    def contract(state):
        return {"seen": [legal().result().approved]}

    inner = chain(None, finance)

    async def price(state):
        return await inner.ainvoke({})

    graph = side_by_side(memory, contract, price)

    async def main():
        await graph.ainvoke({}, thread())
        with pytest.raises(VoteRefused):  # and the vote on the other question is not logged either
            await graph.ainvoke(Command(resume={"finance": False, "legal": True}, actor="li"), thread())
        await graph.ainvoke(Command(resume={"finance": True, "legal": False}, actor="bo"), thread())
        await memory.aanswer("t", "finance", True, actor="li")
        return await graph.ainvoke(None, thread())

    assert asyncio.run(main()) == {"seen": [False, True]}
    assert foldline.replay(graph, "t").difference is None


def test_check_and_replay_follow_votes_and_report_another_policy(memory):
    purchase = Purchase(memory).ask()
    purchase.vote("li", comment="fine")
    assert foldline.check(purchase.graph).stranded == []
    assert foldline.replay(purchase.graph, "t").difference is None
    purchase.options["role"] = "cfo"
    assert "would ask a changed question" in foldline.check(purchase.graph).stranded[0].problems[0]
    purchase.options["role"] = "finance"
    purchase.resume("bo")
    assert foldline.replay(purchase.graph, "t").difference is None
    purchase.options["quorum"] = 1
    difference = foldline.replay(purchase.graph, "t").difference
    assert (difference.what, difference.replayed["quorum"]) == ("asks under another policy", 1)
    assert purchase.paid == [100]


def test_votes_and_tokens_are_encrypted_and_survive_an_export(tmp_path):
    key = foldline.generate_key()
    with foldline.connect(f"sqlite:///{tmp_path}/a.db", key=key) as log:
        Purchase(log).ask().vote("Li Wei", comment="budget checked")
        secret = log.tokens.create("Bo Chen", roles=["finance"])
        log.export(tmp_path / "export")
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert [text for text in (b"Li Wei", b"budget checked", b"Bo Chen", b"finance") if text in stored] == []
    with foldline.connect("memory:", key=key) as log:
        log.import_(tmp_path / "export")
        holder = log.tokens.find(secret)
        log.answer("t", "finance", True, holder.name, roles=holder.roles)
        assert [vote.actor for vote in Purchase(log).go_on().votes] == ["Li Wei", "Bo Chen"]


def test_a_crash_at_any_point_neither_loses_a_vote_nor_counts_one_twice():
    def approve(state):
        return {"value": approval("pay?", quorum=2)}

    def scenario(sandbox):
        graph = chain(sandbox.log, approve)
        sandbox.invoke(graph, {}, thread())
        for actor in ("li", "li", "bo"):
            result = sandbox.invoke(graph, Command(resume={"approval": True}, actor=actor), thread())
        return result["value"]

    trials = crash_everywhere(scenario)
    assert len(trials) > 8
    assert {type(trial.result) for trial in trials} == {Decision}
    assert {tuple(vote.actor for vote in trial.result.votes) for trial in trials} == {("li", "bo")}
