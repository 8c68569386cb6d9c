"""The three fields of a SKILL.md's front matter that we use.

Each is read as YAML on its own. Other programs' fields, which often are not valid YAML, do no harm.
"""

import re
import textwrap
from typing import NamedTuple

import yaml

from foldline.kernel.errors import InvalidArgument

_FENCE = re.compile(r"^(?:-{3,}|\.{3})[^\S\n]*$", re.MULTILINE)
_KEY = re.compile(r"""^["']?(\w[\w -]{0,63})["']?[ \t]*[:：]""", re.MULTILINE)
_QUOTED_OR_BLOCK = re.compile(r"""[|>][-+\d]*\s.*|("([^"\\]|\\.)*+"|'([^']|'')*+')(\s+#.*)?""", re.DOTALL)
_NAME = re.compile(r"\w[\w .:+-]{0,63}")
_TOOL = re.compile(r"[^\s,;()]+(?:\(_*\))?")
_TOOLS = re.compile(rf"[\s,;]*+(?:(?>{_TOOL.pattern})(?:[\s,;]++|$))*+")


class FrontMatter(NamedTuple):
    name: str
    description: str
    allowed_tools: tuple[str, ...] | None


def parse(text: str, default_name: str) -> FrontMatter:
    before, *blocks = _FENCE.split(text.lstrip(), maxsplit=2)
    if before or not blocks:
        raise InvalidArgument(
            "it does not begin with front matter: name and description between two lines of ---"
        )
    if len(blocks) < 2:
        raise InvalidArgument("its front matter has no closing line of ---")
    _, *parts = _KEY.split(textwrap.dedent(blocks[0].expandtabs(2)))
    fields: dict[str, object] = {}
    for written, value in zip(parts[::2], parts[1::2], strict=True):
        key = re.sub(r"[ _-]", "", written).lower()
        if key in fields:
            raise InvalidArgument(f"its front matter gives {written!r} twice")
        if key == "description" and not _QUOTED_OR_BLOCK.fullmatch(value.strip()):
            # Unquoted, it is prose: YAML would stumble at a colon, and silently drop all after a #.
            fields[key] = re.sub(r"\n#.*", "", value)
        elif key in ("name", "description", "allowedtools"):
            fields[key] = _yaml(written, value)

    name, description = fields.get("name") or default_name, fields.get("description")
    if not isinstance(name, str) or not _NAME.fullmatch(name := name.strip()):
        raise InvalidArgument("its name must be at most 64 letters, digits, spaces and any of _ . : + -")
    if not isinstance(description, str) or not description.strip():
        raise InvalidArgument("its front matter has no description")
    return FrontMatter(name, " ".join(description.split()), _tools(fields.get("allowedtools")))


def _yaml(key: str, value: str) -> object:
    try:
        # This loader builds only text, lists and mappings, so a skill named 404 or no keeps its name.
        loaded = yaml.load(f"value: {value}", yaml.BaseLoader)["value"]
        # JSON writes an emoji as two \u escapes, which PyYAML leaves unpaired.
        return loaded.encode("utf-16", "surrogatepass").decode("utf-16") if type(loaded) is str else loaded
    except (ValueError, OverflowError):
        cause = "a backslash escape names no character"
    except (yaml.YAMLError, RecursionError) as error:
        cause = str(getattr(error, "problem", error)).partition("\n")[0]
    advice = ". For a literal backslash, use single quotes" if "escape" in cause else ""
    raise InvalidArgument(f"its {key} is not valid YAML: {cause}{advice}")


def _tools(value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, str):
        return _split_tools(value)
    if isinstance(value, list) and all(isinstance(tool, str) for tool in value):
        for tool in value:
            _split_tools(tool)  # YAML cuts [Bash(a, b)] into two items
        return tuple(value)
    raise InvalidArgument("its allowed-tools must be a list of names, or names with commas or spaces between")


def _split_tools(text: str) -> tuple[str, ...]:
    """Names, each with its whole restriction in parentheses. Dropping one would grant the bare tool."""
    depth, masked = 0, ""  # the text, with all that is inside parentheses replaced by _
    for character in text:
        depth -= character == ")"
        masked += "_" if depth > 0 else character
        depth += character == "("
    if not _TOOLS.fullmatch(masked):
        raise InvalidArgument(
            f"its allowed-tools cannot be read at {text[:80]!r}: write each as Name or Name(pattern), with "
            "balanced parentheses and no space before them. Quote an entry that holds a comma or a #"
        )
    return tuple(text[slice(*tool.span())] for tool in _TOOL.finditer(masked))
