"""Writes reference.md from the docstrings of the public names: python docs/make_reference.py"""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from textwrap import indent
from typing import Any

import foldline

PAGE = Path(__file__).with_name("reference.md")
HEAD = """# Reference

Each name that `foldline` exports, and those of its modules for other libraries. A method or function that
is marked † also has an async form, whose name starts with `a`. The modules that mirror LangGraph's are
listed in [Porting](porting.md). `python docs/make_reference.py` writes this page from the docstrings.
"""
MODULES = ["agents.openai", "agents.pydantic_ai", "celery", "metrics", "otel", "recorder", "testing", "web"]


def is_ours(thing: Any) -> bool:
    return getattr(thing, "__module__", "").startswith("foldline")


def described(thing: Any) -> str:
    """Its own docstring as Markdown. Lines of the form `name  meaning` become a list."""
    text = inspect.cleandoc(thing.__doc__ or "")
    if text.startswith(f"{getattr(thing, '__name__', '')}("):  # what a dataclass writes for itself
        return ""
    return re.sub(r"^([\w, ]*?\w)  +(?=\S)", r"- `\1`: ", text, flags=re.M)


def parameters(thing: Any) -> str:
    """As a caller writes them: without annotations, and with `...` for a default that is no literal."""
    try:
        given = inspect.signature(thing).parameters.values()
    except ValueError:
        return ""
    plain = [
        each.replace(annotation=each.empty, default=_shown(each.default))
        for each in given
        if each.name not in ("self", "cls") and (each.name[0] != "_")
    ]
    return str(inspect.Signature(plain)).replace("Ellipsis", "...")


def _shown(default: Any) -> Any:
    literal = default is inspect.Parameter.empty or type(default) in (type(None), bool, int, float, str)
    return default if literal or default == () else ...


def members(cls: type, base: type) -> Iterator[str]:
    """Those that it adds to `base`, and that do not merely implement another library's interface."""
    found = {
        name: member
        for each in reversed(cls.__mro__)
        if is_ours(each) and each not in base.__mro__
        for name, member in vars(each).items()
        if name[0] != "_"
    }
    for name, member in sorted(found.items()):
        is_property = isinstance(member, property | cached_property)
        if (name[0] == "a" and name[1:] in found) or not (is_property or inspect.isroutine(member)):
            continue
        text = described(member if is_property else getattr(cls, name))
        inherited = any(hasattr(each, name) for each in cls.__mro__ if each is base or not is_ours(each))
        if text or not inherited:
            head = name if is_property else name + parameters(getattr(cls, name))
            mark = "†" if f"a{name}" in found else ""
            yield f"- `{head}`{mark}: {indent(text, '  ').lstrip()}".removesuffix(": ")


def entry(name: str, thing: Any, names: dict[str, Any]) -> str:
    lines = [f"### {name}{'†' if f'a{name}' in names else ''}"]
    if not is_ours(thing):
        return f"{lines[0]}\n\nThat of `{thing.__module__}`."
    if (own := thing.__name__) != name.rpartition(".")[2]:
        return f"{lines[0]}\n\nAnother name for `{own}`."
    lines += [f"`{name}{parameters(thing)}`", described(thing)]
    if inspect.isclass(thing):
        base = next((each for each in thing.__mro__[1:] if names.get(each.__name__) is each), object)
        lines.append("" if base is object else f"It has the methods of `{base.__name__}`.")
        lines.append("\n".join(members(thing, base)))
    return "\n\n".join(filter(None, lines))


def page() -> str:
    names = {name: getattr(foldline, name) for name in {*foldline.__all__, *foldline._LAZY}}
    exported = [*names.values()]
    for module in MODULES:
        for name, thing in vars(import_module(f"foldline.{module}")).items():
            own = getattr(thing, "__module__", "").startswith(f"foldline.{module}") and callable(thing)
            if own and name[0] != "_" and not any(thing is other for other in exported):
                names[f"{module}.{name}"] = thing
    groups: dict[str, list[str]] = {"Functions": [], "Classes": [], "Constants and annotations": []}
    errors = ["| Error | Is a | Raised when |", "|---|---|---|"]
    for name, thing in sorted(names.items(), key=lambda item: ("." in item[0], item[0].lower())):
        if inspect.isclass(thing) and issubclass(thing, BaseException):
            bases = ", ".join(f"`{base.__name__}`" for base in thing.__bases__)
            errors.append(f"| `{name}` | {bases} | {' '.join(described(thing).split())} |")
        elif not (inspect.isclass(thing) or inspect.isroutine(thing)):
            groups["Constants and annotations"].append(f"`{name}`")
        elif not (name[0] == "a" and name[1:] in names):
            group = "Classes" if inspect.isclass(thing) else "Functions"
            groups[group].append(entry(name, thing, names))
    groups["Constants and annotations"] = [", ".join(groups["Constants and annotations"])]
    sections = [f"## {title}\n\n" + "\n\n".join(entries) for title, entries in groups.items()]
    text = "\n\n".join([HEAD, *sections, "## Errors", "\n".join(errors)])
    return re.sub(r"\n{3,}", "\n\n", text) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
