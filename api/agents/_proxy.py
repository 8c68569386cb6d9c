"""A base for objects that replace a few methods of a library's object."""

from typing import Any


class Proxy:
    """Forwards all that a subclass does not define, and passes the `isinstance` checks of its target."""

    __slots__ = ("_target",)
    _target: Any

    def __init__(self, target: Any, **own: Any) -> None:
        for name, value in {"_target": target, **own}.items():
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._target.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_target"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)
