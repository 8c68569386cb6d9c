"""A batch of appends as one statement, for SQLite.

Python's driver gives up the GIL several times in each statement, and among busy callers each time is
a wait. So the statements of a batch become the rows of one INSERT into a view, whose triggers run
them. The view belongs to the connection, and is not in the file.
"""

import sqlite3
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from foldline.adapters.logs.statements import Statements

_UNMATCHED = "a statement matched no row"
_VIEW, _RARE = "foldline_script", "foldline_rare_script"
_WIDTH = 10  # parameters of the widest statement
_PADDING = (0,) * _WIDTH


class ScriptView:
    def __init__(self, sql: Statements) -> None:
        counted = (sql.advance_head, sql.replace_head, sql.add_head, sql.add_claim)
        usual = (*counted[:3], sql.add_commit)
        rare = (sql.add_claim, sql.add_label, sql.release, sql.put_snapshot, sql.put_record, sql.drop_record)
        self.kinds = {statement: kind for kind, statement in enumerate(usual + rare)}
        columns = ["kind", *(f"p{index}" for index in range(_WIDTH))]
        self.definition = "".join(
            f"CREATE TEMP VIEW {view} AS SELECT 0 AS {', 0 AS '.join(columns)};" for view in (_VIEW, _RARE)
        )
        # Each trigger of a view takes time for every row, so the rare statements are behind a second view.
        forward = f"INSERT INTO {_RARE} VALUES (NEW.{', NEW.'.join(columns)})"
        triggers = [(_VIEW, f">= {len(usual)}", forward)]
        for statement, kind in self.kinds.items():
            body = statement.replace("?", "NEW.{}").format(*columns[1:])
            if statement in counted:
                body += f"; SELECT RAISE(ABORT, '{_UNMATCHED}') WHERE changes() = 0"
            triggers.append((_VIEW if statement in usual else _RARE, f"= {kind}", body))
        for number, (view, test, body) in enumerate(triggers):
            self.definition += (
                f"CREATE TEMP TRIGGER {view}_{number} INSTEAD OF INSERT ON {view}"
                f" WHEN NEW.kind {test} BEGIN {body}; END;"
            )


class Script:
    """A session that collects statements to run later, assuming that each will match a row."""

    def __init__(self, view: ScriptView) -> None:
        self._kinds = view.kinds
        self._parameters: list[Any] = []

    def count(self, statement: str, parameters: Sequence[Any] = (), /) -> int:
        self._parameters += (self._kinds[statement], *parameters, *_PADDING[len(parameters) :])
        return 1

    def send(self, statement: str, parameters: Sequence[Any] = (), /) -> object:
        return statement.startswith("SAVEPOINT") or self.count(statement, parameters)

    def rows(self, statement: str, parameters: Sequence[Any] = (), /) -> Sequence[Any]:
        raise NotImplementedError("an append reads only after a statement has matched no row")

    def rollback(self) -> None:
        self._parameters.clear()

    def run(self, connection: sqlite3.Connection) -> bool:
        """As one transaction. False, with nothing changed, if it is too long or a statement did not match."""
        if len(self._parameters) > connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER):
            return False
        try:
            connection.execute(_insert(len(self._parameters) // (_WIDTH + 1)), self._parameters)
        except sqlite3.IntegrityError as error:
            if str(error) != _UNMATCHED:
                raise
            return False
        return True


@lru_cache(maxsize=128)
def _insert(rows: int) -> str:
    row = f"({', '.join('?' * (_WIDTH + 1))})"
    return f"INSERT INTO {_VIEW} VALUES {', '.join([row] * rows)}"
