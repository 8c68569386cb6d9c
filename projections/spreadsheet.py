"""The audit trail as CSV in which a spreadsheet finds no formula."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from foldline.projections.audit import AuditEvent

_COLUMNS = (
    "request_id",
    "thread_id",
    "node",
    "type",
    "key",
    "checkpoint",
    "actor",
    "compensation",
    "comment",
)
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Where semicolons separate cells, our quotes are not seen, and a cell begins after any semicolon or line.
_FORMULA_FOLLOWS = r"""(?=(?:[^\S\n]|")*[-=+@＝＋－＠])"""
_FORMULA_START = re.compile(rf"(?:^|(?<=[;\n])){_FORMULA_FOLLOWS}")
_SEMICOLON_BEFORE_FORMULA = re.compile(f";{_FORMULA_FOLLOWS}")


def audit_csv(events: Iterable[AuditEvent]) -> Iterator[str]:
    """Lines to be saved as UTF-8. Excel needs the byte order mark to read them as that."""
    yield "\ufeff" + _line(("at", *_COLUMNS, "data", "path"))
    for event in events:
        texts = (_as_text(getattr(event, name) or "") for name in _COLUMNS)
        yield _line((event.at.isoformat(), *texts, _as_json(event.data), _as_text(" / ".join(event.path))))


def _line(cells: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue()


def _escape(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"


def _as_text(cell: str) -> str:
    return _FORMULA_START.sub("'", _CONTROL.sub(_escape, cell))


def _as_json(data: dict[str, Any]) -> str:
    """Made safe with JSON's own escapes, so that it parses to the same data."""
    text = json.dumps(data, ensure_ascii=False)
    return _SEMICOLON_BEFORE_FORMULA.sub(_escape, _CONTROL.sub(_escape, text))
