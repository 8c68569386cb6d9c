"""Every error that Foldline raises. Each says what happened, where, and what to do next."""


class FoldlineError(Exception):
    """The base of all errors."""


class InvalidArgument(FoldlineError, ValueError):
    """A call, an id or a setting that cannot be meant."""


class MissingExtra(FoldlineError, ImportError):
    def __init__(self, extra: str, needed_for: str) -> None:
        super().__init__(f"{needed_for} needs the {extra!r} extra: install foldline[{extra}]")


# The log


class LogError(FoldlineError):
    """The log cannot be opened, read or written."""


class LogUnavailable(LogError):
    """The database is out of reach. A write that raised this may or may not have been stored."""


class LogDamaged(LogError):
    """Stored bytes are not what was written."""


class UnstorableValue(FoldlineError, TypeError):
    """A value that would not come back from the log as itself."""


class LimitExceeded(FoldlineError, ValueError):
    """An id or a value is past a stated limit."""
