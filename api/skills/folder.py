"""Reading a skill's files as text, and nothing outside its folder."""

import os
from pathlib import Path, PureWindowsPath

import webencodings

from foldline.kernel.errors import InvalidArgument, LimitExceeded, NotFound


def read_text(folder: Path, file: str, max_bytes: int) -> str:
    """`folder` is a real path, with no link in it. `file` may come from a model."""
    asked = PureWindowsPath(file)  # parses both kinds of slash, and drive letters
    try:
        path = Path(os.path.realpath(folder.joinpath(*asked.parts)))
        if asked.anchor or not path.is_relative_to(folder):
            raise InvalidArgument(f"{file!r} is not a relative path that stays inside the skill's folder")
        if any(part.startswith(".") for part in path.relative_to(folder).parts):
            raise InvalidArgument(f"{file!r} is hidden, and hidden files are not loaded")
        if not path.is_file():
            raise NotFound(f"there is no file {file!r}")
        with path.open("rb") as stream:
            content = stream.read(max_bytes + 1)
    except InvalidArgument:
        raise
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"{file!r} cannot be read: {getattr(error, 'strerror', error)}") from None
    if len(content) > max_bytes:
        raise LimitExceeded(f"{file!r} is larger than {max_bytes} bytes: split it, or raise max_bytes")
    try:
        text, _ = webencodings.decode(content, "utf-8", errors="strict")  # a byte order mark overrides it
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidArgument(f"{file!r} is not UTF-8 text (line {line}): save it as UTF-8") from None
    if "\0" in text:
        raise InvalidArgument(f"{file!r} is not UTF-8 text (it holds NUL bytes): save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
