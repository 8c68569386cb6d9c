"""Every error that Foldline raises. Each says what happened, where, and what to do next."""


class FoldlineError(Exception):
    """The base of all errors."""

    def __reduce__(self) -> tuple[object, ...]:
        """Crosses to another process as it is, whatever a subclass's constructor takes."""
        return type(self).__new__, (type(self), *self.args), self.__dict__


class InvalidArgument(FoldlineError, ValueError):
    """A call, an id or a setting that cannot be meant."""


class MissingExtra(FoldlineError, ImportError):
    """An optional dependency is not installed. The message names the extra."""

    def __init__(self, extra: str, needed_for: str) -> None:
        super().__init__(f"{needed_for} needs the {extra!r} extra: install foldline[{extra}]")


# The log


class LogError(FoldlineError):
    """The log cannot be opened, read or written."""


class LogUnavailable(LogError):
    """The database is out of reach. A write that raised this may or may not have been stored."""


class LogDamaged(LogError):
    """Stored bytes are not what was written."""


class NewerFormat(LogError):
    """A later version of Foldline wrote this, and this version cannot read it. It is not damaged."""


class SearchIncomplete(FoldlineError):
    """The index may lack threads that a search would match, so the search is refused."""


class ImportConflict(FoldlineError):
    """An export holds a thread or a business key that the log has with another history."""


class UnstorableValue(FoldlineError, TypeError):
    """A value that would not come back from the log as itself."""


class UnavailableValue(FoldlineError):
    """A value that this process cannot give to a node: its class is missing, or it was never logged."""


class LimitExceeded(FoldlineError, ValueError):
    """An id or a value is past a stated limit."""


class NotFound(FoldlineError, LookupError):
    """The log has no such thread, request, checkpoint, interrupt or effect."""


# Graphs


class InvalidGraph(FoldlineError, ValueError):
    """A graph that cannot run as it was built."""


class UnknownNode(FoldlineError, ValueError):
    """A route, or a thread's open step, names a node that the graph does not have."""


class InvalidUpdateError(FoldlineError):
    """A node returned something that cannot be applied to the state."""


class EmptyInputError(FoldlineError):
    """There is neither input nor a run to continue."""


class GraphRecursionError(FoldlineError, RecursionError):
    """A call made more steps than its `recursion_limit` allows."""


class NodeTimeoutError(FoldlineError):
    """A node ran, or was silent, for longer than its timeout."""

    passing = True  # the default retry policy covers it

    def __init__(
        self,
        node: str,
        elapsed: float,
        kind: str,
        timeout: float | None = None,
        *,
        run_timeout: float | None = None,
        idle_timeout: float | None = None,
    ) -> None:
        self.timeout = timeout or (run_timeout if kind == "run" else idle_timeout) or elapsed
        super().__init__(f"node {node} passed its {kind} timeout of {self.timeout:g} s")
        self.node, self.elapsed, self.kind = node, elapsed, kind
        self.run_timeout, self.idle_timeout = run_timeout, idle_timeout


class NodeCancelledError(FoldlineError):
    """A node raised asyncio.CancelledError although nobody had cancelled the run."""

    def __init__(self, node: str, message: str | None = None) -> None:
        super().__init__(message or f"node {node} raised CancelledError, but its run was not cancelled")
        self.node = node


class GraphDrained(FoldlineError):
    """The run stopped between two steps because it was asked to. It can be continued."""

    def __init__(self, reason: str = "shutdown") -> None:
        super().__init__(f"the run was drained ({reason}); continue it with invoke(None, config)")
        self.reason = reason


class OutsideRun(FoldlineError, RuntimeError):
    """An effect or an interrupt was called where it cannot be recorded."""


# Threads


class ThreadBusy(FoldlineError):
    """Another caller runs this thread, or has taken it over."""


class ThreadBlocked(FoldlineError):
    """The thread has unfinished business that this call would drop."""


class StateConflict(InvalidArgument):
    """The thread or effect is not, or no longer, in the state that this change is meant for."""


class ThreadParked(FoldlineError):
    """A thread's process ended again and again in one step, so workers leave it."""


class ThreadErased(FoldlineError):
    """The thread's data was erased."""


class ThreadFailed(FoldlineError):
    """A thread whose result was awaited has none. `status` is "failed", "cancelled" or "erased"."""

    def __init__(self, message: str, thread_id: str = "", status: str = "failed") -> None:
        super().__init__(message)
        self.thread_id, self.status = thread_id, status


class RequestConflict(FoldlineError):
    """A request id was used before on this thread, with other input."""


class Abort(FoldlineError):
    """Raise this in a node to end the run and compensate its effects."""

    def __init__(self, reason: str = "aborted") -> None:
        super().__init__(reason)
        self.reason = reason


class RunCancelled(Abort):
    """The run was aborted or cancelled, and its effects have been compensated."""


class CompensationFailed(FoldlineError):
    """Undoing an effect failed or needs a person. The thread can be continued."""


# Interrupts


class InvalidAnswer(FoldlineError, ValueError, RuntimeError):
    """The answer fits no open question. Nothing was changed."""


class AlreadyAnswered(InvalidAnswer):
    """The question has another answer."""


class VoteRefused(InvalidAnswer):
    """The approval's policy does not let this person vote."""


class InterruptTimeout(FoldlineError):
    """Raised by `interrupt()` or `receive()` when its deadline passed and it has no default."""


# Effects


class EffectInDoubt(FoldlineError):
    """A call may or may not have happened."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class EffectConflict(FoldlineError):
    """A call does not agree with what the log holds for it."""


class AttemptsExhausted(FoldlineError):
    """Every attempt that `retry` allows was found not to have happened."""


class RecordedFailure(FoldlineError):
    """Stands in, on replay, for a logged exception whose class this program has not loaded."""
