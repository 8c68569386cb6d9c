"""Errors as HTTP: a status, and JSON that names the cause."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from msgspec import Struct, json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from foldline._inputs.schema_errors import FieldError
from foldline.kernel import errors
from foldline.kernel.values import readable

_STATUSES: dict[type, int] = {
    errors.VoteRefused: 403,
    errors.NotFound: 404,
    errors.AlreadyAnswered: 409,
    errors.RequestConflict: 409,
    errors.StateConflict: 409,
    errors.SearchIncomplete: 409,
    errors.EffectConflict: 409,
    errors.EffectInDoubt: 409,
    errors.ThreadBusy: 409,
    errors.ThreadBlocked: 409,
    errors.ThreadParked: 409,
    errors.ThreadErased: 410,
    errors.LogUnavailable: 503,
    errors.LogError: 500,
    errors.FoldlineError: 422,
}


class Problem(Struct, omit_defaults=True):
    error: str
    message: str
    fields: list[FieldError] = []  # of an answer or a result that does not fit its schema


class FieldsRefused(Exception):
    """A refusal, with what is wrong in each field of the value that was sent."""

    def __init__(self, error: errors.FoldlineError, fields: list[FieldError]) -> None:
        self.error, self.fields = error, fields


def problem_of(error: Exception) -> tuple[int, Problem]:
    if isinstance(error, FieldsRefused):
        status, problem = problem_of(error.error)
        return status, Problem(problem.error, problem.message, error.fields)
    if isinstance(error, HTTPException):
        name = HTTPStatus(error.status_code).name.title().replace("_", "")
        return error.status_code, Problem(name, readable(str(error.detail)))
    if isinstance(error, errors.FoldlineError):
        status = next(_STATUSES[cls] for cls in type(error).__mro__ if cls in _STATUSES)
        return status, Problem(type(error).__name__, readable(str(error)))
    # Its text may come from the application's code, and hold anything.
    logging.getLogger("foldline.web").error("a request failed", exc_info=error)
    return 500, Problem("InternalError", f"{type(error).__name__} in the server, whose log has the details")


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.encode(content), status, headers, "application/json")


def problem_response(error: Exception) -> Response:
    status, problem = problem_of(error)
    return json_response(problem, status, error.headers if isinstance(error, HTTPException) else None)
