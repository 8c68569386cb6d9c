"""How the classes of some well-known libraries are stored.

No module here imports its library. It is used only for a class of that library, which is then loaded.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Final

Converter = tuple[Callable[[Any], Any], Callable[[Any], Any]]
"""From an instance to storable data, and back."""

MAX_BODY: Final = 2**19
"""How many bytes are kept of the body of a response in an error."""

_MODULES: Final = {
    "numpy": "arrays",
    "pandas": "frames",
    "pydantic": "secrets",
    **dict.fromkeys(("aiohttp", "httpx", "httpx2", "multidict", "requests", "stripe", "yarl"), "http"),
}


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def converter_for(cls: type) -> Converter | None:
    for module in dict.fromkeys(filter(None, map(_MODULES.get, map(package_of, cls.__mro__)))):
        converter: Converter | None = import_module(f"{__name__}.{module}").converter_for(cls)
        if converter is not None:
            return converter
    return None
