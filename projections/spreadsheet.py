"""The audit trail as CSV in which a spreadsheet finds no formula."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator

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
_CELL_START = re.compile(r"""(?:^|(?<=[;\n]))(?=(?:[^\S\n]|")*[-=+@＝＋－＠])""")


def audit_csv(events: Iterable[AuditEvent]) -> Iterator[str]:
    """Lines to be saved as UTF-8. Excel needs the byte order mark to read them as that."""
    yield "\ufeff" + _line(("at", *_COLUMNS, "data"))
    for event in events:
        data = json.dumps(event.data, ensure_ascii=False)
        yield _line((event.at.isoformat(), *(getattr(event, name) or "" for name in _COLUMNS), data))


def _line(cells: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(_as_text, cells))
    return line.getvalue()


def _as_text(cell: str) -> str:
    return _CELL_START.sub("'", _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", cell))
