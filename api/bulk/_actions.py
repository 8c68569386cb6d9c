"""Retry, cancel, answer and signal. Each is the rule of the single command, first tried on a copy."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from foldline._answering import answer_rule
from foldline._inputs.signatures import names_of, signed
from foldline._search.filters import Filter
from foldline._signalling import signal_rule
from foldline.bulk._plans import Action, BulkReport, Moved, Target
from foldline.kernel.decide import runs, to_undo
from foldline.kernel.driver import commands, relay
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.log import EventStore, edit
from foldline.kernel.model import Interrupted, Thread, Tx, checked_id, hashed
from foldline.kernel.values import digest, freeze, plain
from foldline.projections.etag import etag
from foldline.projections.ledger import described


class RuleAction(Action):
    @abstractmethod
    def change(self, thread: Thread) -> str | None:
        """What the rule would do, in words. None if the action is not for such a thread."""

    @abstractmethod
    def decide(self, tx: Tx) -> None: ...

    def etag(self, thread: Thread) -> str:
        return etag(thread)

    def preview(self, thread: Thread) -> Target | None:
        if (change := self.change(thread)) is None:
            return None
        target, tx = self.target(thread, change), Tx(thread, self.event_store.clock.now())
        self.decide(tx)
        return target if tx.events else None

    def apply(self, target: Target, report: BulkReport) -> None:
        def decide(tx: Tx) -> bool:
            self.require_unmoved(tx.thread, target)
            before = len(tx.events)
            if self.change(tx.thread) is not None:
                self.decide(tx)
            if len(tx.events) == before:
                raise Moved("it has had this change already")
            return tx.thread.has_outbox

        if edit(self.event_store, target.id, decide):
            relay(self.event_store, target.id)
        report.changed.append(target.id)


class Retry(RuleAction):
    def __init__(self, event_store: EventStore, matching: Filter, actor: Any, comment: Any) -> None:
        super().__init__(event_store, matching)
        self._who = signed(actor, comment)

    def change(self, thread: Thread) -> str | None:
        return None if thread.failure is None else f"retry after {described(thread.failure):.200}"

    def decide(self, tx: Tx) -> None:
        runs.retry(tx, *self._who)


class Cancel(RuleAction):
    def __init__(
        self, event_store: EventStore, matching: Filter, actor: Any, comment: Any, compensate: bool
    ) -> None:
        super().__init__(event_store, matching)
        if not isinstance(compensate, bool):
            raise InvalidArgument(f"compensate= must be True or False, not {compensate!r}")
        self._who, self._compensate = signed(actor, comment), compensate

    def change(self, thread: Thread) -> str | None:
        """A finished run is undone only if the filter asks for finished ones."""
        if not thread.scopes or (thread.ended and self.matching.status != "done"):
            return None
        if thread.undo and (self._compensate or not thread.undo.compensates):
            return None
        names = ", ".join(dict.fromkeys(effect.name for effect in to_undo(thread)))
        return f"cancel, and {'undo' if self._compensate else 'keep'} {names}" if names else "cancel"

    def decide(self, tx: Tx) -> None:
        commands.evict_if_dead(tx, self.event_store)
        runs.cancel(tx, *self._who, self._compensate)

    def preview(self, thread: Thread) -> Target | None:
        target = super().preview(thread)  # which cancels this copy of the thread
        if target is None or not thread.to_cancel:
            return target
        verb = "cancel and undo" if self._compensate else "stop"
        children = f"{', '.join(thread.to_cancel):.200}"
        return replace(target, change=f"{target.change}; also {verb} its children {children}")


class Answer(RuleAction):
    def __init__(
        self,
        event_store: EventStore,
        matching: Filter,
        name: str,
        value_for: Callable[[Interrupted], Any],
        actor: Any,
        comment: Any,
        roles: object,
        known: bool = True,
    ) -> None:
        """`value_for` gives the answer to a question, whose choices may decide how typed text is read."""
        super().__init__(event_store, matching)
        self._name, self._value_for = checked_id(name, "question's name"), value_for
        self._who, self._roles, self._known = signed(actor, comment), names_of(roles, "roles", "role"), known

    def _questions(self, thread: Thread) -> list[Interrupted]:
        return [q.asked for q in thread.questions.values() if q.takes_answer and q.asked.name == self._name]

    def etag(self, thread: Thread) -> str:
        return hashed(thread.seed, *(f"{q.id} {digest(q.value)}" for q in self._questions(thread)))[:16]

    def change(self, thread: Thread) -> str | None:
        return (
            "; ".join(f"answer the question {plain(q.value)!r:.200}" for q in self._questions(thread)) or None
        )

    def decide(self, tx: Tx) -> None:
        for asked in self._questions(tx.thread):
            answer_rule(asked.id, self._value_for(asked), *self._who, self._roles, self._known)(tx)


class Signal(RuleAction):
    def __init__(
        self, event_store: EventStore, matching: Filter, name: str, value: Any, id: Any, actor: Any
    ) -> None:
        """The id is what keeps a second run from sending the signal twice, so there always is one."""
        super().__init__(event_store, matching)
        id = f"bulk-{hashed(name, digest(freeze(value)))}" if id is None else id
        self._name, self._rule = name, signal_rule(event_store, name, value, id, actor, create=False)

    def etag(self, thread: Thread) -> str:
        return hashed(thread.seed, thread.run)[:16]

    def change(self, thread: Thread) -> str | None:
        return None if thread.erased or thread.ended or thread.undo else f"send {self._name}"

    def decide(self, tx: Tx) -> None:
        self._rule(tx)
