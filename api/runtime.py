"""What a node can ask for beside its state."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Self

from foldline.kernel.control import RunControl
from foldline.kernel.driver import CURRENT, Context, note_progress
from foldline.kernel.errors import OutsideRun
from foldline.kernel.model import Scope
from foldline.projections.checkpoints import checkpoint_id
from foldline.typing import ContextT

if TYPE_CHECKING:
    from foldline.store.base import BaseStore

__all__ = ["ExecutionInfo", "RunControl", "Runtime", "StreamWriter", "get_runtime"]

StreamWriter = Callable[[Any], None]


@dataclass(frozen=True, slots=True)
class ExecutionInfo:
    checkpoint_id: str
    checkpoint_ns: str
    task_id: str
    thread_id: str | None = None
    run_id: str | None = None
    node_attempt: int = 1
    node_first_attempt_time: float | None = None

    def patch(self, **changes: Any) -> Self:
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class Runtime(Generic[ContextT]):
    """What a node gets through a parameter named `runtime`, or from `get_runtime()`."""

    context: ContextT = None  # type: ignore[assignment]
    store: "BaseStore | None" = None
    stream_writer: StreamWriter = lambda chunk: None
    heartbeat: Callable[[], None] = lambda: None
    previous: Any = None  # in an entrypoint: what the thread's last run saved
    execution_info: ExecutionInfo | None = None
    server_info: None = None  # as in LangGraph outside of its server
    control: RunControl | None = None

    @property
    def drain_reason(self) -> str | None:
        return self.control.drain_reason if self.control else None

    @property
    def drain_requested(self) -> bool:
        return self.drain_reason is not None

    def merge(self, other: "Runtime[ContextT]") -> Self:
        """A copy that takes each field which `other` has set."""
        given = {name: value for name, value in vars(other).items() if value is not getattr(Runtime, name)}
        return replace(self, **given)

    def override(self, **changes: Any) -> Self:
        return replace(self, **changes)


def running(what: str) -> Context:
    context = CURRENT.get()
    if context is None:
        raise OutsideRun(f"{what} can only be used in a node of a running graph")
    return context


def writer_of(context: Context) -> StreamWriter:
    def write(chunk: Any) -> None:
        note_progress(context)
        if context.loop.watcher:
            context.loop.watcher.custom(context, chunk)

    return write


def runtime_of(context: Context) -> Runtime[Any]:
    loop = context.loop
    settings = loop.settings
    scope = context.thread.scopes.get(loop.path) or Scope()  # a node that was given up outlives its step
    run_id = settings.config.get("run_id")
    info = ExecutionInfo(
        checkpoint_id=checkpoint_id(scope.checkpoint),
        checkpoint_ns=context.task.id,
        task_id=context.task.id,
        thread_id=settings.thread_id if loop.run.event_store else None,
        run_id=None if run_id is None else str(run_id),
        node_attempt=context.task.failures + 1,
        node_first_attempt_time=(context.first_attempt_at or loop.run.session.clock.now()) / 1e6,
    )
    return Runtime(
        context=settings.context,
        store=settings.store,
        stream_writer=writer_of(context),
        heartbeat=lambda: note_progress(context, "heartbeat"),
        previous=loop.run.codec.thaw(scope.values.get("__previous__")) if loop.plan.bare else None,
        execution_info=info,
        control=settings.control,
    )


def get_runtime(context_schema: type[ContextT] | None = None) -> Runtime[ContextT]:
    """The `Runtime` of the running node."""
    return runtime_of(running("get_runtime()"))
