"""Commands for the personal tokens of the HTTP API."""

from datetime import timedelta
from typing import Annotated

import typer

from foldline.cli.opening import open_log
from foldline.cli.options import Actor, AsJson, LogUrl, Roles, duration
from foldline.cli.output import note, print_json, say, table
from foldline.tokens import id_of


def create_token(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Its holder, who is the actor of changes.")],
    roles: Roles = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="It can change nothing.")] = False,
    expires: Annotated[
        timedelta | None,
        typer.Option(
            "--expires", parser=duration, metavar="DURATION", help="How long it lasts, such as 90d."
        ),
    ] = None,
    url: LogUrl = None,
    actor: Actor = None,
    json: AsJson = False,
) -> None:
    """Create a personal token for the HTTP API and the dashboard. It is shown only once."""
    with open_log(url) as log:
        secret = log.tokens.create(
            name, role="reader" if read_only else "operator", roles=roles or (), expires=expires, actor=actor
        )
    if json:
        print_json({"id": id_of(secret), "token": secret})
        return
    say(secret)
    note(f"This token cannot be shown again. To end it: foldline revoke-token {id_of(secret)}")


def tokens(url: LogUrl = None, json: AsJson = False) -> None:
    """List the personal tokens, and who created and revoked them."""
    with open_log(url) as log:
        found = log.tokens.list()
    if json:
        print_json(found)
        return
    headers = ("id", "name", "access", "roles", "status", "created", "by", "expires", "revoked by")
    rows = (
        (t.id, t.name, t.role, ", ".join(t.roles), t.status, t.created_at, t.created_by, *ends)
        for t in found
        for ends in [(t.expires_at, t.revoked_by)]
    )
    if not table(headers, rows):
        note("no tokens")


def revoke_token(
    id: Annotated[str, typer.Argument(metavar="ID", help="As `foldline tokens` lists it.")],
    url: LogUrl = None,
    actor: Actor = None,
    json: AsJson = False,
) -> None:
    """End a personal token, and the logins that were made with it."""
    with open_log(url) as log:
        token = log.tokens.revoke(id, actor)
    if json:
        print_json(token)
    else:
        say(f"revoked: token {token.id} of {token.name}")
