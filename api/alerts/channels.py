"""Default names of alert callbacks. Senders of one name, in any process, send each alert once in all."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FunctionType

from foldline.kernel.errors import InvalidArgument
from foldline.kernel.log import EventStore


def name_of(send: Callable[..., object]) -> str:
    """A lambda is named by the names and strings in its code, which are stabler than its line number."""
    if isinstance(send, partial):
        return name_of(send.func)
    name = f"{getattr(send, '__module__', '')}.{getattr(send, '__qualname__', type(send).__qualname__)}"
    if isinstance(send, FunctionType) and send.__name__ == "<lambda>":
        code = send.__code__
        texts = [constant for constant in code.co_consts if isinstance(constant, str)]
        return f"{name}{[*code.co_names, *code.co_freevars, *texts]}"
    return name


@dataclass(eq=False)
class Channel:
    """A callback that was given no name, and the incidents that it wants."""

    event_store: EventStore
    send: Callable[..., object]
    rules: set[tuple[str, int]]  # each with its age
    graph: str | None

    def __post_init__(self) -> None:
        self.name = name_of(self.send)
        if any(map(self._collides_with, list(_IN_USE))):
            raise InvalidArgument(
                "another Alerts on this log has a different callback of the same name, and each alert "
                "would reach only one of them. Give each its own name=, or the same to share the work"
            )
        _IN_USE.add(self)

    def _collides_with(self, other: "Channel") -> bool:
        return (
            (other.event_store, other.name) == (self.event_store, self.name)
            and not self.rules.isdisjoint(other.rules)
            and (other.graph == self.graph or None in (other.graph, self.graph))
            and _parts(other.send) != _parts(self.send)
        )


_IN_USE: weakref.WeakSet[Channel] = weakref.WeakSet()


def _parts(send: Callable[..., object]) -> object:
    """Equal for two callbacks that run the same code on the same objects."""
    if isinstance(send, partial):
        return _parts(send.func), [*map(id, send.args)], {key: id(v) for key, v in send.keywords.items()}
    if isinstance(send, FunctionType):
        return send.__code__, [*map(id, send.__closure__ or ())], [*map(id, send.__defaults__ or ())]
    return send
