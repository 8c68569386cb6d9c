"""The state machine of a session: what it knows of its thread, and whether it owns the thread."""

import enum


class Phase(enum.StrEnum):
    GUESSED = enum.auto()  # the fold is empty or from the cache; only a stored commit or a load proves it
    BEHIND = enum.auto()  # the fold is from the cache, and is to take in what others have committed since
    CURRENT = enum.auto()  # the fold is as the log had it
    STALE = enum.auto()  # the fold is missing, or holds events that are not stored
    OWNING = enum.auto()  # as CURRENT, and the log names the session's owner
    OWNING_STALE = enum.auto()  # as STALE, likewise
    RELEASED = enum.auto()  # it has given the thread up; the fold is as it left it
    CLOSED = enum.auto()  # it owns nothing any more, and loads the thread for each late commit


GUESSED, BEHIND, CURRENT, STALE, OWNING, OWNING_STALE, RELEASED, CLOSED = Phase

MOVES: dict[Phase, dict[str, Phase]] = {
    # "decide": rules begin to change the fold.
    # "stored" or "loaded": the fold equals the log again, which does not name the session's owner.
    # "owned": the same, and the log does name it.
    GUESSED: {"decide": STALE},
    BEHIND: {"decide": STALE, "loaded": GUESSED},
    CURRENT: {"decide": STALE},
    STALE: {"decide": STALE, "stored": CURRENT, "loaded": CURRENT, "owned": OWNING},
    OWNING: {"decide": OWNING_STALE},
    OWNING_STALE: {"decide": OWNING_STALE, "stored": RELEASED, "loaded": CLOSED, "owned": OWNING},
    RELEASED: {"decide": CLOSED, "loaded": CLOSED, "owned": CLOSED},
    CLOSED: {"decide": CLOSED, "stored": CLOSED, "loaded": CLOSED, "owned": CLOSED},
}

NEEDS_LOAD = frozenset({BEHIND, STALE, OWNING_STALE, RELEASED, CLOSED})
CACHEABLE = frozenset({CURRENT, OWNING, RELEASED})
