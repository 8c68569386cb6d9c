"""What a commit changes in the indexes beside the thread's head: labels and claims."""

from collections.abc import Iterable, Sequence

from foldline.kernel.model import events as e
from foldline.kernel.model.ids import call_id, key_label, request_label, reuse_label, signal_label
from foldline.kernel.model.thread import Thread

_DOUBTS = frozenset({e.EffectInDoubt, e.EffectDisputed})
_KEY_MOVES = frozenset({e.EffectFailed, e.EffectDisputed, e.DisputeClosed})
_INDEXED = frozenset(
    {e.RunStarted, e.Erased, e.EffectReused, e.Signalled, e.EffectIntended, *_DOUBTS, *_KEY_MOVES}
)

IndexChanges = tuple[Sequence[str], Sequence[str], Sequence[str]]
"""Labels, claims and releases."""


def index_changes(thread: Thread, events: Iterable[e.Event]) -> IndexChanges:
    """Given the thread after these events."""
    labels: list[str] = []
    keys: list[str] = []
    for event in events:
        if type(event) not in _INDEXED:
            continue
        if type(event) is e.RunStarted:
            if event.request is not None:
                labels.append(request_label(event.request))
        elif type(event) is e.Signalled:
            if event.id is not None:
                labels.append(signal_label(thread.id, event.id))
        elif type(event) is e.Erased:
            labels += event.requests
        elif type(event) is e.EffectReused:
            labels.append(reuse_label(key_label(event.key)))
        elif type(event) is e.EffectIntended:
            if event.business:
                keys.append(event.key)
        elif isinstance(event, e.EffectEvent):
            if type(event) in _DOUBTS:
                labels.append(key_label(event.key))
            if type(event) in _KEY_MOVES and thread.effects[call_id(event.task, event.slot)].business:
                keys.append(event.key)
    if not keys:
        return sorted(set(labels)) if len(labels) > 1 else labels, (), ()
    held = thread.keys.keys() & keys
    return sorted(set(labels)), [*map(key_label, sorted(held))], [*map(key_label, sorted({*keys} - held))]


def whole_index(thread: Thread) -> tuple[list[str], list[str]]:
    """All the labels and claims that the thread needs."""
    effects = thread.effects.values()
    labels = {
        *map(request_label, thread.requests),
        *thread.forgotten,
        *(key_label(effect.key) for effect in effects if effect.reason or effect.dispute),
        *(reuse_label(key_label(effect.key)) for effect in effects if effect.state == "reused"),
    }
    return sorted(labels), sorted({*thread.spent, *map(key_label, thread.keys)})
