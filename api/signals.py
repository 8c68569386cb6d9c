"""What a node calls to take a signal, to start another thread, and to wait for that thread's end."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar, overload

from foldline._maintenance.log_identity import same_log
from foldline._results import error_of
from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.control import UNSET, Command, Duration, micros, seconds
from foldline.kernel.driver import Context, children, current, signals
from foldline.kernel.errors import InterruptTimeout, InvalidArgument, OutsideRun
from foldline.kernel.model import checked_id, checked_thread_id
from foldline.projections.signals import Signal, signal_of

T = TypeVar("T")


def _logged(what: str) -> Context:
    context = current(what)
    if context.loop.run.event_store is None:
        raise OutsideRun(f"{what} needs a log: compile the graph with checkpointer=connect(url)")
    return context


@overload
def receive(*names: str, timeout: Duration | None = None) -> Signal: ...
@overload
def receive(*names: str, timeout: Duration, default: T) -> Signal | T: ...
def receive(*names: str, timeout: Duration | None = None, default: Any = UNSET) -> Any:
    """Takes the oldest signal that has one of these names. If there is none, the thread pauses for it.

    At the deadline the node gets `default`, or InterruptTimeout if there is none. `timeout=0` polls.
    """
    context = _logged("receive()")
    if not names:
        raise InvalidArgument("receive() needs the name of at least one signal")
    if timeout is None and default is not UNSET and default is not None:
        raise InvalidArgument("receive(default=...) needs a timeout, at which the default is taken")
    wanted = sorted({checked_id(name, "name of a signal") for name in names})
    span = None if timeout is None else micros(seconds(timeout, "the timeout of receive()", zero=True))
    if signal := signals.receive(context, wanted, span):
        return signal_of(signal, context.thaw)
    if default is UNSET:
        raise InterruptTimeout(f"no signal {' or '.join(wanted)} came to {context.where} in time")
    return default


@dataclass(frozen=True, slots=True)
class Child:
    """A thread that a node has spawned. It can be kept in the state, and awaited by a later node."""

    thread_id: str

    def result(self) -> Any:
        """The child's output. Until there is one, the thread pauses. Raises ThreadFailed if there is none."""
        context = _logged("child.result()")
        end = children.result(context, self.thread_id, lambda end: error_of(self.thread_id, end))
        return context.thaw(end.value)


def spawn(
    graph: CompiledStateGraph[Any, Any, Any, Any],
    input: Any,
    *,
    thread_id: str | None = None,
    on_cancel: Literal["cancel", "keep"] = "cancel",
) -> Child:
    """Starts a graph in a thread of its own, once, for a worker to run.

    A cancel of this run also cancels the child, and undoes its effects, unless `on_cancel` is "keep".
    """
    context = _logged("spawn()")
    if not isinstance(graph, CompiledStateGraph):
        raise InvalidArgument(f"spawn() takes a compiled graph, not a {type(graph).__name__}")
    if input is None or isinstance(input, Command):
        raise InvalidArgument("spawn() takes the input of a new run")
    if on_cancel not in ("cancel", "keep"):
        raise InvalidArgument(f"on_cancel is 'cancel' or 'keep', not {on_cancel!r}")
    store = context.loop.run.event_store
    if store is None or not same_log(graph.event_store, store):
        raise InvalidArgument(f"{context.where} cannot spawn graph {graph.name}, which is on another log")
    id = None if thread_id is None else checked_thread_id(thread_id)
    return Child(children.spawn(context, graph.plan, graph._as_input(input), id, on_cancel))
