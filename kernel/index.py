"""What a commit changes in the indexes beside the thread's head: labels and claims."""

from collections.abc import Iterable

from foldline.kernel import events as e
from foldline.kernel.names import key_label, request_label
from foldline.kernel.thread import Thread

INDEXED = frozenset(
    {e.RunStarted, e.EffectIntended, e.EffectFailed, e.EffectInDoubt, e.EffectDisputed, e.DisputeClosed}
)


def index_changes(thread: Thread, events: Iterable[e.Event]) -> tuple[list[str], list[str], list[str]]:
    """Labels, claims and releases, given the thread after these events."""
    labels: set[str] = set()
    keys: set[str] = set()
    for event in events:
        if type(event) is e.RunStarted:
            if event.request is not None:
                labels.add(request_label(event.request))
        elif isinstance(event, e.EffectEvent) and type(event) in INDEXED:
            if isinstance(event, e.EffectInDoubt | e.EffectDisputed):
                labels.add(key_label(event.key))
            if type(event) is not e.EffectInDoubt and thread.effects[f"{event.task}/{event.slot}"].business:
                keys.add(event.key)
    claims = [key_label(key) for key in sorted(keys) if key in thread.keys]
    releases = [key_label(key) for key in sorted(keys) if key not in thread.keys]
    return sorted(labels), claims, releases


def whole_index(thread: Thread) -> tuple[list[str], list[str]]:
    """All the labels and claims that the thread needs."""
    doubted = (effect.key for effect in thread.effects.values() if effect.reason or effect.dispute)
    labels = {*map(request_label, thread.requests), *map(key_label, doubted)}
    return sorted(labels), sorted({*thread.spent, *map(key_label, thread.keys)})
