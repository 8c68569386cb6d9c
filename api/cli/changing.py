"""Commands that append to a thread. A worker, or the application, carries on from there."""

import re
from datetime import timedelta
from typing import Annotated

import typer

from foldline.cli.fleet import Concurrency, PerKey, Rate, queue_of
from foldline.cli.opening import existing_thread, open_log
from foldline.cli.options import Actor, AsJson, Comment, LogUrl, Roles, ThreadId, duration
from foldline.cli.output import limits_of, note, print_json, say, status
from foldline.cli.values import answer_of, json_of, text_of, value_of
from foldline.kernel.control import NOT_DONE, Failed
from foldline.kernel.decide import interrupts
from foldline.kernel.errors import InvalidArgument, NotFound
from foldline.kernel.model import Interrupted, checked_thread_id
from foldline.kernel.values import freeze, plain
from foldline.log import Log

AsText = Annotated[bool, typer.Option("--text", help="Take the value as text, exactly as it is typed.")]


def start(
    target: Annotated[str, typer.Argument(metavar="MODULE:GRAPH", help="The graph, or path/file.py:graph.")],
    input: Annotated[
        str, typer.Argument(metavar="INPUT", help="A JSON object, @file, or - for stdin.")
    ] = "{}",
    thread: Annotated[
        str | None, typer.Option("--thread", metavar="ID", help="By default the request id, else a new id.")
    ] = None,
    request: Annotated[
        str | None, typer.Option("--request", metavar="ID", help="By default the input's request_id.")
    ] = None,
    queue: Annotated[str | None, typer.Option(metavar="NAME", help="The queue to put it in.")] = None,
    concurrency: Concurrency = None,
    per_key: PerKey = None,
    rate: Rate = None,
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="Keys take turns in a queue.")
    ] = None,
    priority: Annotated[int, typer.Option(metavar="N", help="A higher one goes first in a queue.")] = 0,
    delay: Annotated[
        timedelta | None, typer.Option(parser=duration, metavar="DURATION", help="No worker takes it sooner.")
    ] = None,
    url: LogUrl = None,
    actor: Actor = None,
    comment: Comment = None,
    json: AsJson = False,
) -> None:
    """Log a new run for a worker. The same request again starts nothing."""
    from foldline._inputs.submissions import config_for
    from foldline.cli.graphs import graphs_on_log, the_only

    values = json_of(text_of(input))
    if not isinstance(values, dict):
        raise InvalidArgument("the input is a JSON object of state keys, such as '{\"amount\": 120}'")
    with graphs_on_log([target], url) as graphs:
        graph = the_only(graphs, target)
        config = config_for(graph, values, thread, request)
        thread, request = config["configurable"]["thread_id"], config["configurable"]["request_id"]
        known = graph.event_store.load(checked_thread_id(thread)).thread.requests
        duplicate = request is not None and str(request) in known
        chosen = queue_of(queue, concurrency, per_key, rate)
        graph.start(
            values,
            config,
            queue=chosen,
            key=key,
            priority=priority,
            delay=delay or 0,
            actor=actor,
            comment=comment,
        )
        if chosen and not duplicate and (place := graph.event_store.load(thread).thread.queue):
            note(f"The run's limits in queue {place.queue}: {limits_of(place.quota)}")
        report(
            Log(graph.event_store),
            thread,
            "started before" if duplicate else "started",
            json,
            duplicate=duplicate,
        )


def answer(
    thread_id: ThreadId,
    interrupt: Annotated[str, typer.Argument(metavar="INTERRUPT", help="The question's id or name.")],
    value: Annotated[str, typer.Argument(metavar="VALUE", help="JSON, plain text, @file, or - for stdin.")],
    text: AsText = False,
    url: LogUrl = None,
    actor: Actor = None,
    roles: Roles = None,
    comment: Comment = None,
    json: AsJson = False,
) -> None:
    """Answer a thread's open question, or vote yes or no on an approval."""
    if not text and re.match("--?[A-Za-z]", value):  # unknown options are let through, to allow -5
        raise InvalidArgument(f"there is no option {value}; if that is the answer, add --text")
    with open_log(url) as log:
        asked = _question(log, thread_id, interrupt)
        given = value if text else answer_of(value, asked)
        log.answer(thread_id, asked.id, given, actor, comment, roles=roles or ())
        what = "answered" if asked.policy is None else "voted"
        report(log, thread_id, what, json, interrupt_id=asked.id, value=plain(freeze(given)))


def _question(log: Log, thread_id: str, address: str) -> Interrupted:
    """The question of this id or name. It may be closed, so that a repeat is recognised."""
    thread = existing_thread(log, thread_id)
    id = interrupts.identified(thread, address)
    if id in thread.questions:
        return thread.questions[id].asked
    past = (entry.event for entry in log.events(thread_id))
    if found := [asked for asked in past if isinstance(asked, Interrupted) and asked.id == id]:
        return found[-1]
    names = ", ".join([q.asked.name or q.asked.id for q in thread.questions.values()][:20])
    hint = f"Open: {names}" if names else f"It is {thread.status}, with none open"
    raise NotFound(f"thread {thread_id} has no interrupt {address}. {hint}")


def resolve(
    key: Annotated[str, typer.Argument(metavar="KEY", help="The key of the effect in doubt.")],
    done: Annotated[
        str | None,
        typer.Option(
            "--done", metavar="RESULT", help="It happened, with this result: JSON, text, @file or -."
        ),
    ] = None,
    not_done: Annotated[
        bool, typer.Option("--not-done", help="It did not happen, and may be called again.")
    ] = False,
    failed: Annotated[
        str | None,
        typer.Option("--failed", metavar="ERROR", help="It surely failed, as in 'CardDeclined: expired'."),
    ] = None,
    attempt: Annotated[
        int | None,
        typer.Option(
            "--attempt", metavar="N", help="The attempt that you checked. Refused if there is a later."
        ),
    ] = None,
    correct: Annotated[
        bool, typer.Option("--correct", help="Replace a result that a person gave before.")
    ] = False,
    text: AsText = False,
    url: LogUrl = None,
    actor: Actor = None,
    comment: Comment = None,
    json: AsJson = False,
) -> None:
    """Say whether an effect in doubt happened. Ask its provider first."""
    if not_done + (done is not None) + (failed is not None) != 1:
        raise InvalidArgument("give either --done RESULT or --not-done or --failed ERROR")
    if failed is not None and failed.startswith("--"):
        raise InvalidArgument(f"--failed needs the error before {failed}")
    if done is not None and done.startswith("--") and not text:
        raise InvalidArgument(f"--done needs the call's result before {done}; write null if it has none")
    undone = NOT_DONE if failed is None else Failed(failed)
    result = undone if done is None else done if text else value_of(text_of(done))
    with open_log(url) as log:
        try:
            thread_id = log.resolve(key, result, actor, comment, attempt=attempt, correct=correct)
        except NotFound as error:
            raise NotFound(f"{error}. `foldline show THREAD` gives the keys of a thread's doubts") from None
        report(log, thread_id, "resolved", json, key=key, done=done is not None)


def retry(
    thread_id: ThreadId,
    url: LogUrl = None,
    actor: Actor = None,
    comment: Comment = None,
    json: AsJson = False,
) -> None:
    """Make a failed thread ready to run again."""
    with open_log(url) as log:
        log.retry(thread_id, actor, comment)
        report(log, thread_id, "retried", json)


def cancel(
    thread_id: ThreadId,
    keep: Annotated[bool, typer.Option("--no-compensate", help="Stop it, and undo nothing.")] = False,
    url: LogUrl = None,
    actor: Actor = None,
    comment: Comment = None,
    json: AsJson = False,
) -> None:
    """Stop a thread's latest run, finished or not, and have its effects compensated."""
    with open_log(url) as log:
        log.cancel(thread_id, actor, comment, compensate=not keep)
        report(log, thread_id, "cancel requested", json)


def report(log: Log, thread_id: str, what: str, json: bool, **more: object) -> None:
    thread = log.event_store.load(thread_id).thread
    if json:
        print_json({"thread_id": thread_id, "status": thread.status, **more})
        return
    say(f"{what}: thread {thread_id} is ", status(thread.status))
    if thread.status in ("ready", "compensating") and not thread.owner:
        note("A worker carries it on. If none runs: foldline worker MODULE:GRAPH")
