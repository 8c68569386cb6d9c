"""Operations on personal tokens. None creates one, or whoever has a token could vote under any name."""

from msgspec import Struct
from starlette.exceptions import HTTPException

from foldline.tokens import Token
from foldline.web.operations import operation
from foldline.web.service import Call


class TokenList(Struct):
    tokens: list[Token]


class Revocation(Struct, forbid_unknown_fields=True):
    actor: str | None = None


@operation("GET", "/api/tokens")
def list_tokens(call: Call) -> TokenList:
    """The personal tokens, without their secrets. For operators only."""
    if call.caller.role != "operator":
        raise HTTPException(403, "listing tokens needs the operator role")
    return TokenList(call.log.tokens.list())


@operation("POST", "/api/tokens/{token_id}/revoke")
def revoke_token(call: Call, token_id: str, body: Revocation) -> Token:
    """Ends a personal token, and the logins that were made with it."""
    return call.log.tokens.revoke(token_id, call.caller.actor(body.actor))
