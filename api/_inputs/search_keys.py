"""The state keys that a user asks to have indexed."""

from collections.abc import Iterable

from foldline.kernel.errors import InvalidArgument


def checked_keys(keys: Iterable[str]) -> tuple[str, ...]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InvalidArgument(f"search takes a list of state keys: write [{keys!r}]")
    listed = list(keys)
    for key in listed:
        if not (isinstance(key, str) and key.isprintable() and all(key.split("."))) or key.startswith("$"):
            raise InvalidArgument(f"search takes state keys, or paths such as 'order.id'; {key!r} is none")
    return tuple(sorted(set(listed)))
