"""Values as people give them: JSON or plain text, typed in a shell, saved in a file, or piped in."""

import json
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foldline._inputs.choices import shown_as
from foldline._inputs.json_text import json_of as json_of
from foldline._inputs.schema_errors import schema_error
from foldline.kernel.errors import InvalidArgument, LimitExceeded
from foldline.kernel.model import Interrupted
from foldline.kernel.values import MAX_SIZE, Stored, freeze, plain, thaw

_NEARLY_JSON = {"true": "true", "false": "false", "null": "null", "none": "null"}
_WORDS = {"true": ("yes", "y"), "false": ("no", "n"), "null": ("none",)}
_QUOTES = "\"'“‘"


def text_of(argument: str) -> str:
    """The argument itself, or what is in the file `@path`, or on stdin for `-`."""
    if argument in ("-", "@-"):
        return _decoded(sys.stdin.buffer.read(MAX_SIZE + 1), "standard input")
    if not argument.startswith("@"):
        return argument.removeprefix("\ufeff")  # as "$(cat file)" may leave
    try:
        with Path(argument[1:]).expanduser().open("rb") as file:
            return _decoded(file.read(MAX_SIZE + 1), argument[1:])
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise InvalidArgument(
            f"cannot read the file {argument[1:]}: {cause}. For text that begins with @, add --text"
        ) from None


def _decoded(data: bytes, source: str) -> str:
    if len(data) > MAX_SIZE:
        raise LimitExceeded(f"{source} is larger than the {MAX_SIZE // 2**20} MiB that a value may have")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise InvalidArgument(f"{source} is not UTF-8 or UTF-16 text: save it as UTF-8") from None
    if not text.strip():
        raise InvalidArgument(f"{source} is empty")
    return re.sub("\r\n?", "\n", text).strip()


def value_of(text: str) -> Any:
    """JSON if it is JSON, else text. What was probably meant as JSON is refused, not taken as text."""
    try:
        return json_of(text)
    except InvalidArgument as error:
        bare = text.strip()
        if meant := _NEARLY_JSON.get(bare.lower()):  # as text, "False" would be true to a node
            raise InvalidArgument(f"write {meant} for the JSON value, or add --text for the word") from None
        if _looks_like_json(bare):
            raise InvalidArgument(
                f"{error}. In a shell, write JSON as '{{\"id\": 7}}'; for plain text, add --text"
            ) from None
        return text


def _looks_like_json(text: str) -> bool:
    """Also with the quotes that cmd.exe leaves on, or under a comment or a code fence."""
    opens = text.lstrip(_QUOTES).startswith(("{", "[", "｛"))
    return opens or re.search(r'^[ \t]*\{\s*"', text, re.MULTILINE) is not None


def answer_of(argument: str, asked: Interrupted) -> Any:
    """Where the argument can be read in several ways, the question's choices or schema decide."""
    if asked.choices is not None:
        text = argument if argument.startswith("@") and argument in asked.choices else text_of(argument)
        found = _chosen(text, asked.choices)
        return thaw(found[0]) if len(found) == 1 else value_of(text)
    text = text_of(argument)
    if asked.schema is None:
        return value_of(text)
    try:
        value = value_of(text)
    except InvalidArgument:
        if schema_error(asked.schema, freeze(text)):
            raise
        return text
    return (
        text
        if schema_error(asked.schema, freeze(value)) and not schema_error(asked.schema, freeze(text))
        else value
    )


def _chosen(text: str, choices: list[Stored]) -> list[Stored]:
    """The choices that the text names: as JSON, else as it is, else without regard to case or width."""
    try:
        value = json_of(text)
    except InvalidArgument:
        value = text
    for meant in (value, text):
        if found := shown_as(meant, choices):
            return found
    typed = {_folded(each) for each in (text, value) if isinstance(each, str)}
    return [choice for choice in choices if typed & set(map(_folded, _spellings(plain(choice))))]


def _spellings(form: Any) -> Iterator[str]:
    if isinstance(form, dict) and "$type" in form:  # an enum goes by its name or value
        yield from (str(form[field]) for field in ("name", "value") if field in form)
    written = form if isinstance(form, str) else json.dumps(form, ensure_ascii=False)
    yield written
    if not isinstance(form, str):
        yield from _WORDS.get(written, ())


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip().strip(_QUOTES + "”’")
