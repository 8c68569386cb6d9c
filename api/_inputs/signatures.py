"""Who made a change, and why."""

from collections.abc import Iterable, Mapping

from foldline.kernel.errors import InvalidArgument, LimitExceeded
from foldline.kernel.model import checked_id

MAX_COMMENT = 10_000


def signed(actor: object, comment: object) -> tuple[str | None, str | None]:
    if comment is not None:
        if not isinstance(comment, str):
            raise InvalidArgument(f"a comment must be text, not {type(comment).__name__}")
        if len(comment) > MAX_COMMENT:
            raise LimitExceeded(f"a comment has at most {MAX_COMMENT:,} characters, not {len(comment):,}")
        comment = comment.encode(errors="backslashreplace").decode()
    return None if actor is None else checked_id(actor, "name of an actor"), comment


def names_of(given: object, argument: str, what: str) -> tuple[str, ...]:
    """People or roles, sorted and without repeats. A string is one name, not a list of its letters."""
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Iterable) or isinstance(names, bytes | Mapping):
        raise InvalidArgument(f"{argument} must be a list of names, not {type(given).__name__}")
    return tuple(sorted({checked_id(name, what) for name in names}))
