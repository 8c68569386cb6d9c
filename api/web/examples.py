"""An earlier result of an effect, to show a person what shape the result of a verdict should have."""

from itertools import chain, islice
from typing import Any

from msgspec import Struct

from foldline.kernel.decide import no_thread
from foldline.kernel.log import EventStore
from foldline.kernel.values import plain
from foldline.projections.brief import brief

_THREADS_SEARCHED = 20


class Example(Struct):
    found: bool
    result: Any = None


def example_result(event_store: EventStore, thread_id: str, name: str) -> Example:
    """A result that a person entered does not count, since it may be a mistake."""
    if (head := event_store.head(thread_id)) is None:
        raise no_thread(thread_id)
    finished = islice(event_store.heads("done", graph=head.graph, newest_first=True), _THREADS_SEARCHED)
    for each in chain([head], finished):
        for effect in reversed(event_store.load(each.thread_id).thread.effects.values()):
            if (
                effect.name == name
                and effect.state in ("completed", "compensated")
                and effect.resolved_by is None
            ):
                return Example(True, brief(plain(effect.result)))
    return Example(False)
