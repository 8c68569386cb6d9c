"""What a node calls to wait, for a person or for a time, and for values that hold on replay."""

import uuid
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from foldline._flows import take_own_slot
from foldline._inputs import answer_schemas as answers
from foldline.kernel.concurrency import Clock
from foldline.kernel.control import UNSET, Duration, micros, moment, seconds
from foldline.kernel.driver import CURRENT, ask, current, recorded
from foldline.kernel.errors import InterruptTimeout, InvalidAnswer, InvalidArgument, OutsideRun
from foldline.kernel.model import checked_id
from foldline.kernel.model import events as e
from foldline.kernel.values import digest, freeze


def interrupt(
    value: Any,
    *,
    name: str | None = None,
    choices: Iterable[Any] | None = None,
    response_schema: Any = None,
    timeout: Duration | None = None,
    default: Any = UNSET,
    key: Any = None,
) -> Any:
    """Pauses the thread with a question, and returns the answer when the node runs again.

    A named question is answered by its id or name. At the deadline the node gets `default`, or
    InterruptTimeout if there is none.

    An answer holds only for the value and choices that were shown: a question that has changed when the
    node runs again is asked again. `key` identifies it in place of a value that holds something incidental.
    """
    context = current("interrupt()")
    run = context.loop.run
    if timeout is None and default is not UNSET:
        raise InvalidArgument("interrupt(default=...) needs a timeout, at which the default is taken")
    listed = choices is not None and isinstance(choices, Iterable) and not isinstance(choices, str)
    options = [run.codec.freeze(choice) for choice in choices or ()] if listed else None
    if choices is not None and not options:
        raise InvalidArgument(f"choices must be a list of the allowed answers, not {choices!r}")
    question = e.Interrupted(
        context.id,
        "",
        run.codec.freeze(value),
        None if name is None else checked_id(name, "name of an interrupt"),
        options,
        schema=None if response_schema is None else run.codec.freeze(answers.json_schema(response_schema)),
        key=None if key is None else digest(freeze(key)),
    )
    span = None if timeout is None else micros(seconds(timeout, "an interrupt's timeout"))
    while True:
        answer = ask(context, question, span)
        if answer.expired:
            if default is UNSET:
                raise InterruptTimeout(f"nobody answered {name or 'the question'} in {context.where} in time")
            return default
        given = context.thaw(answer.value)
        try:
            given = given if response_schema is None else answers.converted(response_schema, given)
        except Exception as error:  # from a validator that JSON Schema cannot express; so it is asked again
            reason = answers.refusal(error)
            question = replace(question, note=f"The last answer was refused: {reason}")
            run.pause_error = InvalidAnswer(
                f"the answer in {context.where} was refused, and is asked anew: {reason}"
            )
        else:
            if isinstance(run.pause_error, InvalidAnswer):
                run.pause_error = None
            return given


def sleep(duration: Duration) -> None:
    """A durable timer. The thread waits without a process, and a worker carries it on."""
    context = current("sleep()")
    if context.loop.run.event_store is None:
        raise OutsideRun("sleep() needs a log: compile the graph with checkpointer=connect(url)")
    ask(context, e.Interrupted(context.id, "", kind="sleep"), micros(seconds(duration, "a sleep", zero=True)))


def _clock() -> Clock:
    context = CURRENT.get()
    return context.loop.run.session.clock if context else Clock()


def now() -> datetime:
    """The time in UTC, as it was when this call in this task was first made."""
    return recorded("now", (), lambda: moment(_clock().now()), take_own_slot)


def uuid4() -> uuid.UUID:
    """A random id that is the same each time this task runs."""
    return recorded("uuid4", (), lambda: uuid.UUID(bytes=_clock().entropy(16), version=4), take_own_slot)
