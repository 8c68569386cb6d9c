"""Votes over HTTP and from the command line, and the personal tokens that say who casts them."""

import asyncio
import json
from datetime import timedelta

import pytest
from approvals.purchases import Purchase
from command import in_process
from starlette.testclient import TestClient

import foldline
from foldline import InvalidArgument, NotFound
from foldline.testing import Sandbox
from foldline.web import User, create_app


def client_of(log, token=None, **options):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return TestClient(create_app(log, token="shared", **options), headers=headers)


def vote(client, value=True, **more):
    return client.post("/api/threads/t/answer", json={"interrupt_id": "finance", "value": value, **more})


def refusal(response):
    return response.status_code, response.json()["error"]


def test_a_personal_token_votes_under_its_own_name_and_roles_until_it_is_revoked(log):
    purchase = Purchase(log).ask()
    secrets = [log.tokens.create(name, roles=["finance"], actor="admin") for name in ("li", "LI", "bo")]
    li, li_again, bo = (client_of(log, secret) for secret in secrets)
    session = li.get("/api/session").json()
    assert (session["name"], session["roles"]) == ("li", ["finance"])
    assert vote(li, actor="wu").status_code == 403
    assert vote(li, comment="checked").json() == {"thread_id": "t", "status": "waiting"}
    assert vote(li_again).json()["status"] == "waiting"
    assert refusal(vote(li_again, False)) == (409, "AlreadyAnswered")
    (case,) = li.get("/api/inbox?need=answer").json()["cases"]
    approval = case["interrupts"][0]["approval"]
    assert (approval["quorum"], approval["role"], approval["exclude"]) == (2, "finance", ["Ana Díaz"])
    assert [(vote["actor"], vote["comment"]) for vote in approval["votes"]] == [("li", "checked")]

    first = log.tokens.list()[0]
    assert bo.post(f"/api/tokens/{first.id}/revoke", json={}).json()["revoked_by"] == "bo"
    assert li.get("/api/session").status_code == 401
    assert vote(bo).json()["status"] == "ready"
    assert [vote.actor for vote in purchase.go_on().votes] == ["li", "bo"]
    listed = bo.get("/api/tokens").json()["tokens"]
    assert [(each["status"], each["created_by"]) for each in listed[:2]] == [
        ("revoked", "admin"),
        ("active", "admin"),
    ]
    assert log.verify().ok


def test_the_shared_token_cannot_vote_even_where_the_policy_names_no_role(memory):
    purchase = Purchase(memory, role=None, exclude=[], quorum=1).ask()
    by_cookie = client_of(memory)
    by_cookie.get("/?token=shared")
    for client in (client_of(memory, "shared"), by_cookie):
        for more in ({}, {"actor": "li"}):
            assert refusal(vote(client, **more)) == (403, "VoteRefused")
        assert vote(client, actor="li", roles=["finance"]).status_code == 422
    assert purchase.voters() == []


def test_a_login_gives_the_voter_and_the_roles(memory):
    purchase, user = Purchase(memory).ask(), None
    client = client_of(memory, login=lambda request: user)
    for user, status in [  # noqa: B007
        (User("li", "operator"), 403),
        (User("li", "reader", roles=["finance"]), 403),
        (User("ana díaz", "operator", roles=["finance"]), 403),
        (User("li", "operator", roles=["finance"]), 200),
    ]:
        assert vote(client).status_code == status
    assert purchase.voters() == ["li"]


def test_a_login_by_a_personal_token_ends_by_logging_out_or_with_the_token(log):
    Purchase(log).ask()
    secret = log.tokens.create("li", roles=["finance"])
    browser, other_server, laptop = client_of(log), client_of(log), client_of(log)
    for client in (browser, laptop):
        assert client.get(f"/?token={secret}").status_code == 200
    assert secret[17:] not in str(dict(browser.cookies))
    other_server.cookies = dict(browser.cookies)
    assert vote(other_server).status_code == 200
    browser.request("DELETE", "/api/session", json={})
    assert [each.get("/api/session").status_code for each in (other_server, laptop)] == [401, 200]
    log.tokens.revoke(secret)
    assert laptop.get("/api/session").status_code == 401
    assert laptop.get(f"/?token={secret}").status_code == 401


def test_a_token_expires_may_be_read_only_and_is_stored_only_as_a_hash(tmp_path):
    sandbox = Sandbox()
    log = sandbox.log
    Purchase(log).ask()
    secret = asyncio.run(log.tokens.acreate("li", role="reader", roles="finance", expires=timedelta(days=1)))
    client = client_of(log, secret)
    assert (client.get("/api/threads").status_code, vote(client).status_code) == (200, 403)
    assert client.get("/api/tokens").status_code == 403
    mistyped = secret[:-1] + ("A" if secret[-1] != "A" else "B")
    assert client_of(log, mistyped).get("/api/threads").status_code == 401
    log.export(tmp_path / "export")
    assert '"li"' in (text := (tmp_path / "export").read_text()) and secret[17:] not in text
    sandbox.clock.advance(timedelta(days=1))
    assert (client.get("/api/threads").status_code, log.tokens.list()[0].status) == (401, "expired")
    with pytest.raises(NotFound):
        log.tokens.revoke("0" * 12)
    with pytest.raises(InvalidArgument, match="'reader' or 'operator'"):
        log.tokens.create("li", role="finance")


def test_the_commands_vote_show_the_count_and_manage_tokens(fresh_url):
    url = fresh_url("sqlite")

    def run(*words, code=0):
        return in_process(*words, "--log", url, code=code)

    with foldline.connect(url) as log:
        purchase = Purchase(log).ask()
        li = ("answer", "t", "finance", "yes", "--actor", "li")
        assert "needs the role finance" in run(*li, code=1)
        assert "voted: thread t is waiting" in run(*li, "--role", "hr", "--role", "finance")
        shown = run("show", "t")
        assert "1 of 2" in shown and "VALUE --role finance" in shown
        run("answer", "t", "finance", "no", "--actor", "bo", "--role", "finance")
        run(*li, "--role", "finance")
        assert [vote.approved for vote in purchase.go_on().votes] == [True, False]
        assert "rejected" in run("audit", "t")

        made = json.loads(run("create-token", "wu", "--role", "finance", "--expires", "90d", "--json"))
        assert log.tokens.find(made["token"]).roles == ("finance",)
        assert made["id"] in run("tokens") and made["token"] not in run("tokens", "--json")
        run("revoke-token", made["id"], "--actor", "admin")
        assert (log.tokens.find(made["token"]), log.tokens.list()[0].revoked_by) == (None, "admin")
