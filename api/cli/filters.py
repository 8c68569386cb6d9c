"""The options that choose threads, as arguments of `Log.threads`."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from foldline.cli.options import ErrorText, GraphName, OlderThan, QueueName, Where
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.model import STATUSES

Chosen = dict[str, Any]
"""The filter's options that were given, as keyword arguments of `Log.threads`."""

_TEST = re.compile(r"\s*([^\s<>=!{\[\"'`]+)\s*(!=|>=|<=|==?|>|<)\s*(.*?)\s*", re.DOTALL)
_OPERATORS = {"=": "$in", "==": "$in", "!=": "$nin", ">": "$gt", ">=": "$gte", "<": "$lt", "<=": "$lte"}
_WORDS = {"true": True, "false": False, "null": None}


def _statuses(incomplete: str) -> list[str]:
    return [name for name in STATUSES if name.startswith(incomplete)]


Status = Annotated[
    str | None,
    typer.Option("--status", metavar="STATUS", help=f"{', '.join(STATUSES)}.", autocompletion=_statuses),
]


def with_filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the filter's options in the place of the command's keyword parameter `chosen`."""
    added = inspect.signature(_chosen).parameters

    @wraps(command)
    def filtered(**options: Any) -> None:
        chosen = _chosen(**{name: options.pop(name) for name in added})
        command(chosen=chosen, **options)

    own = inspect.signature(command).parameters
    place, parameters = list(own).index("chosen"), list(own.values())
    parameters[place : place + 1] = added.values()
    declare_parameters(filtered, parameters)
    return filtered


def declare_parameters(command: Callable[..., None], parameters: list[inspect.Parameter]) -> None:
    """Typer reads both the signature and the annotations."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}


def _chosen(
    *,
    status: Status = None,
    graph: GraphName = None,
    older_than: OlderThan = None,
    where: Where = None,
    error: ErrorText = None,
    queue: QueueName = None,
) -> Chosen:
    given = {
        "status": status and status.strip().lower().replace("-", "_").replace(" ", "_"),
        "graph": graph,
        "older_than": older_than,
        "where": _joined(where) if where else None,
        "error": error,
        "queue": queue,
    }
    return {name: value for name, value in given.items() if value is not None}


def _joined(arguments: list[str]) -> dict[str, Any]:
    where: dict[str, Any] = {}
    for argument in arguments:
        for key, wanted in _where(argument).items():
            if key not in where:
                where[key] = wanted
            elif isinstance(wanted, dict) and isinstance(where[key], dict) and not wanted.keys() & where[key]:
                where[key] |= wanted
            else:
                raise InvalidArgument(
                    f'--where tests {key} twice. For one of several values: {{"{key}": {{"$in": [...]}}}}'
                )
    return where


def _where(argument: str) -> dict[str, Any]:
    from foldline._inputs.json_text import json_of, where_from_json
    from foldline.cli.values import text_of

    text = text_of(argument)
    if "\n" in text or not (test := _TEST.fullmatch(text)):
        if "{" not in text:
            raise InvalidArgument(f"--where takes KEY=VALUE, 'KEY>=VALUE' or a JSON object, not {text!r:.80}")
        if not (where := where_from_json(text)):
            raise InvalidArgument("--where is an empty object, which every thread would match")
        return where
    key, operator, value = test[1], _OPERATORS[test[2]], test[3]
    if value.startswith(("<", ">", "=")):
        raise InvalidArgument(f"--where {text!r:.80} has no such operator; there are =, !=, <, <=, > and >=")
    if not value:  # as an unset shell variable leaves it
        raise InvalidArgument(f'--where {text!r:.80} has no value after {test[2]}; for empty text, write ""')
    if value[0] in '"[':
        readings = [json_of(value)]
    else:
        readings = [value, *([_WORDS[value.lower()]] if value.lower() in _WORDS else [])]
    return {key: {operator: readings if operator in ("$in", "$nin") else readings[0]}}
