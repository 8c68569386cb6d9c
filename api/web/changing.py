"""The operations that change a thread. They append, and a worker carries on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import UNSET, Struct
from starlette.responses import Response

from foldline._answering import answer
from foldline._inputs.choices import shown_as
from foldline._inputs.schema_errors import field_errors
from foldline._inputs.submissions import config_for
from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.control import NOT_DONE, Failed
from foldline.kernel.decide import interrupts
from foldline.kernel.errors import (
    AlreadyAnswered,
    InvalidAnswer,
    InvalidArgument,
    LogError,
    NotFound,
    StateConflict,
    VoteRefused,
)
from foldline.kernel.log import public
from foldline.kernel.model import Thread, checked_thread_id
from foldline.kernel.values import Stored, freeze, thaw
from foldline.queues import Queue, queue_or_name
from foldline.web.operations import operation
from foldline.web.problems import FieldsRefused, problem_response
from foldline.web.service import Call


class Signed(Struct, kw_only=True, forbid_unknown_fields=True):
    """With a login or a personal token, the actor is the user. Otherwise it defaults to "token"."""

    actor: str | None = None
    comment: str | None = None

    def by(self, call: Call) -> tuple[str, str | None]:
        return call.caller.actor(self.actor), self.comment


class QueueSpec(Struct, kw_only=True, forbid_unknown_fields=True):
    """Without limits, the run gets those that were last declared for the queue."""

    name: str
    concurrency: int | None = None
    per_key: int | None = None
    rate: str | None = None

    def queue(self) -> Queue | str:
        return queue_or_name(self.name, self.concurrency, self.per_key, self.rate)


class Start(Signed, kw_only=True):
    """`graph` may be left out if only one is served. `thread_id` defaults to the request id, or a new id."""

    input: dict[str, Any]
    graph: str | None = None
    thread_id: str | None = None
    request_id: str | None = None
    queue: QueueSpec | None = None
    key: str | None = None
    priority: int = 0
    delay: float = 0  # seconds


class Answer(Signed, kw_only=True):
    """`interrupt_id` may be the question's name, if no other question of the thread has had it."""

    interrupt_id: str
    value: Any


class Conditional(Signed, kw_only=True):
    """`if_match` is the thread's `etag` as the sender saw it. If it has another by now, this is refused."""

    if_match: str | None = None


class Verdict(Conditional, kw_only=True):
    """If `done`, with the call's `result`. With `attempt`, it is refused once a later one has been made.

    If not `done`, an `error` says that it surely failed.
    With `correct`, it replaces a result that a person gave before.
    """

    key: str
    done: bool
    result: Any = UNSET
    attempt: int | None = None
    correct: bool = False
    error: str | None = None


class Cancel(Conditional, kw_only=True):
    """Without `compensate`, nothing is undone."""

    compensate: bool = True


class Changed(Struct):
    thread_id: str
    status: str


@contextmanager
def _naming_fields(schema: Stored, value: Any) -> Iterator[None]:
    """Adds the wrong fields to a refusal, so that a form can mark them."""
    try:
        yield
    except (AlreadyAnswered, StateConflict, VoteRefused):
        raise
    except (InvalidAnswer, InvalidArgument) as error:
        raise FieldsRefused(error, field_errors(schema, freeze(value)) if schema else []) from error


def changed(call: Call, thread_id: str) -> Changed:
    head = call.log.event_store.head(thread_id)
    assert head is not None  # a head is never deleted
    return Changed(thread_id, public(head.status))


def served_graph(call: Call, name: str | None) -> CompiledStateGraph:
    graphs = call.service.graphs
    name = next(iter(graphs)) if name is None and len(graphs) == 1 else name
    if name is None or name not in graphs:
        served = f"name one of {', '.join(graphs)}" if graphs else "this server was given no graphs"
        raise InvalidArgument(
            f"this needs the code of {'a graph' if name is None else f'graph {name}'}: {served}"
        )
    return graphs[name]


@operation("POST", "/api/threads", status=202)
def start_run(call: Call, body: Start) -> Changed:
    """Logs a run for a worker. The same request id with the same input again starts nothing."""
    graph = served_graph(call, body.graph)
    config = config_for(graph, body.input, body.thread_id, body.request_id)
    actor, comment = body.by(call)
    return changed(
        call,
        graph.start(
            body.input,
            config,
            queue=body.queue.queue() if body.queue else None,
            key=body.key,
            priority=body.priority,
            delay=body.delay,
            actor=actor,
            comment=comment,
        ),
    )


@operation("POST", "/api/threads/{thread_id}/answer")
def answer_interrupt(call: Call, thread_id: str, body: Answer) -> Changed:
    """Answers an open interrupt. The same answer again from the same actor changes nothing.

    A choice that JSON cannot hold, such as a Decimal or an enum, is given as the API shows it.
    On an approval, true or false is a vote, under the name and roles of the login or personal token.
    """

    def expected(thread: Thread) -> tuple[str, list[Stored], Stored]:
        """The question's id, the answers that it is known to take, and its schema."""
        id = interrupts.identified(thread, body.interrupt_id)
        if question := thread.questions.get(id):
            return id, question.asked.choices or [], question.asked.schema
        return id, [thread.answers[id].value] if id in thread.answers else [], None

    id, known, schema = call.log.event_store.look(checked_thread_id(thread_id), expected)
    caller, meant = call.caller, shown_as(body.value, known)
    value = thaw(meant[0]) if len(meant) == 1 else body.value
    with _naming_fields(schema, value):
        answer(
            call.log.event_store, thread_id, id, value, *body.by(call), caller.roles, known=bool(caller.name)
        )
    return changed(call, thread_id)


@operation("POST", "/api/threads/{thread_id}/resolve")
def resolve_effect(call: Call, thread_id: str, body: Verdict) -> Changed:
    """Ends a doubt: the call was made, with this result, or it was not and may be made again."""
    if body.done == (body.result is UNSET):
        raise InvalidArgument('send "done": true with the call\'s "result", or "done": false without one')
    effects = [effect for effect in call.log.thread(thread_id, json=True).effects if effect.key == body.key]
    if not effects:
        raise NotFound(f"thread {thread_id} has no effect with the key {body.key}")
    if body.done and body.error is not None:
        raise InvalidArgument('an "error" goes with "done": false')
    result = body.result if body.done else NOT_DONE if body.error is None else Failed(body.error)
    schema = next((effect.result_schema for effect in effects if effect.result_schema and body.done), None)
    with _naming_fields(freeze(schema), result):
        thread_id = call.log.resolve(
            body.key,
            result,
            *body.by(call),
            attempt=body.attempt,
            correct=body.correct,
            if_match=body.if_match,
        )
    return changed(call, thread_id)


@operation("POST", "/api/threads/{thread_id}/retry")
def retry_thread(call: Call, thread_id: str, body: Conditional) -> Changed:
    """Makes a failed thread ready again."""
    call.log.retry(thread_id, *body.by(call), if_match=body.if_match)
    return changed(call, thread_id)


@operation("POST", "/api/threads/{thread_id}/cancel")
def cancel_thread(call: Call, thread_id: str, body: Cancel) -> Changed:
    """Stops the thread's latest run, finished or not, and has its effects compensated."""
    call.log.cancel(thread_id, *body.by(call), compensate=body.compensate, if_match=body.if_match)
    return changed(call, thread_id)


@operation("DELETE", "/api/session", media_type="text/plain")
def log_out(call: Call) -> Response:
    """Revokes and removes the cookie that the login link set."""
    access, response = call.service.access, Response("logged out", media_type="text/plain")
    try:
        access.revoke_cookie(call.request)
    except LogError as error:  # this browser forgets the cookie all the same
        response = problem_response(error)
    access.delete_cookie(call.request, response)
    return response
