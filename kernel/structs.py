"""Quick assignment to the fields of a msgspec Struct."""

from typing import Any, TypeVar

C = TypeVar("C", bound=type[Any])


def often_changed(cls: C) -> C:
    """Makes assignments about six times quicker, since CPython specializes only the default `__setattr__`.

    msgspec's own also has the garbage collector track an instance once it is given a container. So this
    is for a Struct with `gc=False`, or one that is made with a container. Subclasses do not inherit it.
    """
    for name in ("__setattr__", "__delattr__"):
        setattr(cls, name, getattr(object, name))
    return cls
