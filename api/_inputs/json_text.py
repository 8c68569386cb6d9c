"""JSON that a person typed."""

import json
import math
from collections import Counter
from typing import Any

from foldline.kernel.errors import InvalidArgument, LimitExceeded
from foldline.kernel.values import MAX_DEPTH


def json_of(text: str) -> Any:
    """Strict JSON, in which no part of the text is dropped or changed."""
    try:
        return json.loads(text, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise LimitExceeded(f"a value is nested at most {MAX_DEPTH} deep") from None
    except ValueError as error:
        found = text[error.pos :].partition("\n")[0][:20] if isinstance(error, json.JSONDecodeError) else ""
        where = f", at {found!r}" if found else ""  # shows a code fence, a comment or a curly quote
        raise InvalidArgument(f"the value is not valid JSON: {error}{where}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return members


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:30]} is not a finite number")
    return number


def where_from_json(text: str) -> dict[str, Any]:
    where = json_of(text)
    if not isinstance(where, dict):
        raise InvalidArgument('where is a JSON object of state keys, such as {"customer": "c1"}')
    return where
