"""Which alerts have been sent, or are being sent. It is kept in the log, so all senders agree.

A receipt is a note, by the hash of a rule and a thread: the thread's position when all its incidents
had been sent, and for each incident either SENT or the time until which some sender holds it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from foldline.kernel.log import EventStore, edit
from foldline.kernel.model import SYSTEM, Tx, hashed
from foldline.kernel.model import events as e

SENT = -1
Receipt = tuple[int, dict[str, int]]


class Receipts:
    """Receipts are sharded over 256 system threads, so that neither one nor all take long to load."""

    def __init__(self, event_store: EventStore, channel: str) -> None:
        self._event_store, self._channel = event_store, channel

    def topic(self, *about: object) -> str:
        return hashed(self._channel, *about)[:24]

    def reader(self) -> Callable[[str], int]:
        """Gives the position that a topic's receipt covers, and loads each system thread at most once."""
        loaded: dict[str, Mapping[str, Any]] = {}

        def covered(topic: str) -> int:
            if (notes := loaded.get(topic[:2])) is None:
                notes = loaded[topic[:2]] = self._event_store.load(_thread_of(topic)).thread.notes
            return int(notes[topic][0]) if topic in notes else 0

        return covered

    def hold(self, topic: str, position: int, incident: str, span: int) -> bool:
        """Whether the caller may send the incident, which it then has to itself for `span` microseconds."""

        def take(receipt: Receipt, now: int) -> Receipt:
            covered, incidents = receipt
            until = incidents.get(incident, 0)
            if covered >= position or until == SENT or until > now:
                return receipt
            return covered, incidents | {incident: now + span}

        return self._change(topic, take)[0]

    def release(self, topic: str, incident: str, *, sent: bool) -> None:
        def give_back(receipt: Receipt, now: int) -> Receipt:
            position, incidents = receipt
            over = sent or incidents.get(incident) == SENT
            return position, incidents | {incident: SENT if over else 0}

        self._change(topic, give_back)

    def close(self, topic: str, position: int, open_incidents: Sequence[str]) -> bool:
        """Whether all have been sent. If so the receipt covers this position, and forgets past incidents."""

        def cover(receipt: Receipt, now: int) -> Receipt:
            if receipt[0] < position and all(receipt[1].get(each) == SENT for each in open_incidents):
                return position, dict.fromkeys(open_incidents, SENT)
            return receipt

        return self._change(topic, cover)[1][0] >= position

    def _change(self, topic: str, change: Callable[[Receipt, int], Receipt]) -> tuple[bool, Receipt]:
        new: Receipt = (0, {})

        def decide(tx: Tx) -> bool:
            thread = tx.thread
            nonlocal new
            position, incidents = thread.notes.get(topic, (0, {}))
            if (new := change((position, incidents), tx.now)) != (position, incidents):
                tx.emit(e.Noted(topic, list(new)))
            return bool(tx.events)

        return edit(self._event_store, _thread_of(topic), decide), new


def _thread_of(topic: str) -> str:
    return f"{SYSTEM}alerts/{topic[:2]}"
