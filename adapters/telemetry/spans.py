"""OpenTelemetry spans around graphs, nodes, routers and effects."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry import context as ambient
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from foldline.adapters.telemetry.instruments import display_name
from foldline.kernel.control import ParentCommand
from foldline.kernel.driver import EFFECT_KEY, Context, Halt, Run, RunState
from foldline.kernel.errors import Abort, GraphDrained
from foldline.kernel.model import TRACE, Thread, node_of
from foldline.kernel.model import events as e

_W3C = TraceContextTextMapPropagator()
_WITHIN = ambient.create_key("foldline-call")


@dataclass
class _Call:
    span: trace.Span
    graph: str
    identity: dict[str, str | int] | None = None  # known once the thread has been opened
    note: list[Any] | None = None


class Tracing:
    def __init__(self, tracer: trace.Tracer, *, record_exceptions: bool) -> None:
        self._tracer, self._record_exceptions = tracer, record_exceptions
        self._calls = WeakKeyDictionary[RunState, _Call]()

    def around(self, kind: str, name: str, subject: Any) -> AbstractContextManager[None]:
        return self._graph(name, subject) if kind == "graph" else self._code(kind, name, subject)

    def committed(self, thread: Thread, batch: e.Batch) -> None:
        for event in batch.events:
            if type(event) is e.Voted:
                self._vote(thread, event)

    def _vote(self, thread: Thread, vote: e.Voted) -> None:
        """A span in the voter's trace, linked to the call that asked. It does not name the voter."""
        attributes: dict[str, str | bool] = {
            "foldline.graph": thread.graph,
            "foldline.thread_id": thread.id,
            "foldline.request_id": thread.request or thread.id,
            "foldline.interrupt_id": vote.id,
            "foldline.approved": vote.approved,
        }
        span = self._tracer.start_span(f"vote {node_of(vote.task)}", attributes=attributes)
        _link_to_last_call(span, thread)
        span.end()

    @contextmanager
    def _graph(self, name: str, run: Run) -> Iterator[None]:
        """This span is never the current one: a stream hands control to its caller while it is open."""
        attributes = {"foldline.graph": name, "foldline.thread_id": run.loop.settings.thread_id}
        call = self._calls[run] = _Call(self._tracer.start_span(f"graph {name}", attributes=attributes), name)
        error = None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._identify(call, run)
            if status := run.session.thread.status:
                call.span.set_attribute("foldline.status", status)
            self._end(call.span, error, paused=not (error or run.past) and bool(run.session.thread.questions))

    @contextmanager
    def _code(self, kind: str, name: str, context: Context) -> Iterator[None]:
        call = self._calls[context.loop.run]
        attributes = {**self._identify(call, context.loop.run), "foldline.node": context.task.node}
        if (key := EFFECT_KEY.get()) is not None:
            attributes |= {"foldline.effect": name, "foldline.effect_key": key}
        elif kind == "node" and call.note and context.thread.notes.get(TRACE) != call.note:
            context.note(e.Noted(TRACE, call.note))  # with the node's first commit
        parent = ambient.get_current()
        if ambient.get_value(_WITHIN) is not call:
            parent = trace.set_span_in_context(call.span, ambient.set_value(_WITHIN, call))
        span = self._tracer.start_span(
            f"{kind} {display_name(kind, name, context)}", parent, attributes=attributes
        )
        token = ambient.attach(trace.set_span_in_context(span, parent))
        error = None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            ambient.detach(token)
            halted = key is None and (context.halted or isinstance(error, Halt))
            if halted:  # even if the node caught the error
                error = context.fatal or (None if context.waits else Halt())
            self._end(span, error, paused=halted and error is None)

    def _identify(self, call: _Call, run: RunState) -> dict[str, str | int]:
        """The first time, it also links the call to the one before it, which may have been killed."""
        if call.identity is None:
            thread = run.past or run.session.thread
            call.identity = {
                "foldline.graph": call.graph,
                "foldline.thread_id": thread.id,
                "foldline.request_id": thread.request or thread.id,
                "foldline.run": thread.run,
            }
            if thread.parent:
                call.identity["foldline.parent_thread_id"] = thread.parent.link.thread
            call.span.set_attributes(call.identity)
            _link_to_last_call(call.span, thread)
            if call.span.is_recording():
                carrier: dict[str, str] = {}
                _W3C.inject(carrier, trace.set_span_in_context(call.span))
                call.note = [thread.run, carrier["traceparent"]]
        return call.identity

    def _end(self, span: trace.Span, error: BaseException | None, *, paused: bool) -> None:
        outcome = "paused" if paused else _outcome(error)
        span.set_attribute("foldline.outcome", outcome)
        if error is not None and outcome == "error":
            span.set_attribute("error.type", type(error).__qualname__)
            span.set_status(trace.StatusCode.ERROR, type(error).__qualname__)
            if self._record_exceptions:  # a message may quote the state
                span.record_exception(error)
        span.end()


def _link_to_last_call(span: trace.Span, thread: Thread) -> None:
    if (before := thread.notes.get(TRACE)) and before[0] == thread.run:
        span.add_link(trace.get_current_span(_W3C.extract({"traceparent": before[1]})).get_span_context())


def _outcome(error: BaseException | None) -> str:
    if error is None or isinstance(error, ParentCommand):
        return "ok"
    if isinstance(error, Abort):
        return "aborted"
    return "error" if isinstance(error, Exception) and not isinstance(error, GraphDrained) else "stopped"
