"""Identity: which logged record, if any, belongs to a call or question of a node that runs again.

Records are matched by content: their name, a digest of their arguments, and their count among equals.
Each attempt of a context keeps an `Unmet` of the records that it has not come to yet. What is left in it
when the attempt makes a new call is how a changed program, or changed data, shows.
"""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from foldline.kernel.model import events as e
from foldline.kernel.model.ids import call_id, name_of, sends_of
from foldline.kernel.model.thread import Effect, Question, Scope, Thread
from foldline.kernel.values import Stored, digest, plain, same

NOT_MADE = frozenset({"void", "not_done", "retrying"})
DIVERGED = "diverged"
"""The slot of a recorded value that marks a context which has once made a new call ahead of its records."""


class Unmet:
    def __init__(self, thread: Thread, scope: Scope | None, context: str) -> None:
        self.context, self._thread, self._logged = context, thread, len(thread.under.get(context, ()))
        self._foreign: set[str] = set()  # left here by another call of this subgraph, before a fork
        if not self._logged:
            self.effects = {}
        elif scope and scope.call and scope.redone:
            self._foreign = {*thread.under[context]}.difference(thread.under.get(scope.call, ()))
        self.children = dict.fromkeys(thread.spawned[context]) if context in thread.spawned else {}
        self.calls: dict[str, dict[str, Stored]] = {}
        """@tasks, subgraphs and other threads: by name, then by slot."""
        if context in thread.calls:
            for slot, input in list(thread.calls[context].items()):
                self.calls.setdefault(name_of(slot), {})[slot] = input
        self._asked: dict[str, Question] = scope.asked.get(context, {}) if scope else {}
        self.questions = self._asked.copy()
        self.asks = len(self.questions)
        self.diverged = call_id(context, DIVERGED) in thread.recorded
        self.patches: dict[str, bool] = {}  # what `patched` has first answered in this attempt
        self._taken: set[str] = set()
        self._reclaimed: dict[str, str] = {}  # for a copy of a record, the original that was met instead
        self.copied: set[str] = set()  # originals that were met in place of their copies
        self.wanted: set[str] = set()  # effects that an equal call from other code is waiting to take over
        self.flows: Any = None  # what the API knows of the attempt's coroutines and threads
        self._first_free: dict[str, int] = {}
        self.graphs: dict[str, object] = {}  # for each kept state that the attempt has used, whose it is

    @cached_property
    def effects(self) -> dict[str, Effect]:
        """At any depth. Those under a call are handed to that call when it is met."""
        logged = self._thread.under[self.context][: self._logged]
        return _made(self._thread, [id for id in logged if id not in self._foreign])

    def free_slot(self, content: str, fits: Callable[[str], bool] | None = None) -> str:
        """The first slot for an equal call that this attempt has not taken, and that `fits`."""
        number = self._first_free.get(content, 0)
        while (slot := f"{content}#{number}") in self._taken:
            number = self._first_free[content] = number + 1
        while (
            slot in self._taken
            or (self._foreign and call_id(self.context, slot) in self._foreign)
            or (fits and not fits(slot))
        ):
            number += 1
            slot = f"{content}#{number}"
        return slot

    def has_taken(self, slot: str) -> bool:
        return slot in self._taken

    def take(self, thread: Thread, slot: str) -> dict[str, Effect]:
        """Marks a record as met. Gives the effects that this accounts for, if any may have a copy."""
        self._taken.add(slot)
        call = call_id(self.context, slot)
        if self.calls:
            self.calls.get(name_of(slot), {}).pop(slot, None)
        if self.children:
            for child in thread.spawned.get(call, ()):
                self.children.pop(child, None)
        return self._meet(thread, call) if call in thread.effects or call in thread.under else {}

    def _meet(self, thread: Thread, call: str) -> dict[str, Effect]:
        if not thread.has_copies and thread.under.get(call, ()) == thread.under.get(self.context):
            self.effects = {}  # as when a node is a subgraph: its many effects need not be listed
            return {}
        ids = (id for id in (call, *thread.under.get(call, ())) if id not in self._foreign)
        met = {id: thread.effects[id] for id in ids if id in thread.effects}
        for id in met:
            self.effects.pop(id, None)
        return met

    def owns(self, effect: Effect) -> bool:
        """Whether this context made the call, in this call of its subgraph."""
        return effect.task == self.context and effect.id not in self._foreign

    def take_copy(self, copy: str, original: str) -> bool:
        """Counts a copy as met through its original, which each level around the original comes to."""
        if self.effects.pop(copy, None):
            self._reclaimed[copy] = original
        return self._reclaimed.get(copy) == original

    def add_copies(self, thread: Thread, copied: set[str]) -> None:
        """Takes on the copies that the caller gave up for originals in here, whose code may have moved."""
        for id in copied.intersection(thread.under.get(self.context, ())) - self._foreign:
            if (copy := last_copy(thread, thread.effects[id])).state not in NOT_MADE:
                self.effects[copy.id] = copy

    def diverges_at(self, thread: Thread, slot: str) -> bool:
        """Whether this is the first time that the context makes a new call ahead of its records."""
        if (
            self.diverged
            or not (self.effects or self.children or any(self.calls.values()))
            or slot.startswith("=")
        ):
            return False
        call = call_id(self.context, slot)
        self.diverged = not (
            call in thread.effects
            or call in thread.under
            or call in thread.spawned
            or slot in thread.calls.get(self.context, ())
        )
        return self.diverged

    def take_question(self, asked: e.Interrupted) -> Question | None:
        """The first logged question with the same content."""
        for id, question in self.questions.items():
            if same_question(question.asked, asked):
                return self.questions.pop(id)
        return None

    def earlier_forms(self, asked: e.Interrupted) -> list[Question]:
        """Unmet questions that this one may be a changed form of, in the order in which the node asks."""
        places: dict[str, int] = {}
        for place, (id, old) in enumerate(list(self._asked.items())):
            places[id] = places.pop(old.asked.replaces or "", place)  # a later form takes the earlier's place
        unmet = (self.questions[id] for id in sorted(places, key=places.__getitem__) if id in self.questions)
        return [old for old in unmet if (old.asked.kind, old.asked.name) == (asked.kind, asked.name)]

    def like(self, name: str, is_defined: Callable[[Effect], bool]) -> list[Effect]:
        """Unmet effects that a new call could be a repeat of: namesakes, and those that the program lacks."""
        others = {effect.name: effect for effect in self.effects.values() if effect.name != name}
        defined = {other for other, effect in others.items() if is_defined(effect)}
        return [effect for effect in self.effects.values() if effect.name not in defined]


def of_dropped_tasks(thread: Thread, scope: Scope, task_id: str) -> Unmet:
    """Effects of this visit of a node, made by Sends that a fork or an edit has since replaced."""
    sends = sends_of(task_id)
    unmet = Unmet(thread, None, sends)
    unmet.effects |= _made(thread, [*thread.under.get(sends[:-1], ())])
    for task in scope.tasks if unmet.effects else ():
        for id in thread.under.get(task, ()):
            unmet.effects.pop(id, None)
    unmet.children |= dict.fromkeys(thread.spawned.get(sends[:-1], ()))
    for task in scope.tasks if unmet.children else ():
        for id in thread.spawned.get(task, ()):
            unmet.children.pop(id, None)
    return unmet


def _made(thread: Thread, ids: list[str]) -> dict[str, Effect]:
    """Of an effect and the one that took over its result, only the latter is listed."""
    effects = map(thread.effects.__getitem__, ids)
    return {effect.id: effect for effect in effects if effect.state not in NOT_MADE and not effect.copy}


def last_copy(thread: Thread, effect: Effect) -> Effect:
    """The record that holds this effect's outcome now."""
    while effect.copy:
        effect = thread.effects[effect.copy]
    return effect


def alike(a: Stored, b: Stored) -> bool:
    """Equal, but for the order of keys and the ids that messages invent."""
    return same(a, b) or digest(a) == digest(b)


def is_due_to_edit(shown: e.Interrupted, asked: e.Interrupted, edit: tuple[Stored, Stored]) -> bool:
    """Whether each word and number that is new in the question is one that the edit wrote.

    Otherwise the question has changed for another reason too, such as rows that come in another order.
    """
    new = _new_words([plain(shown.value), plain(shown.choices)], [plain(asked.value), plain(asked.choices)])
    return asked.policy is None and new <= _new_words(plain(edit[0]), plain(edit[1]))


def _new_words(old: Any, new: Any) -> set[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        return {word for key, part in new.items() for word in _new_words(old.get(key), part)}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return {word for pair in zip(old, new, strict=True) for word in _new_words(*pair)}
    return _words(new) - _words(old)


def _words(value: Any) -> set[str]:
    """A number counts as one word however it is formatted: 1200, 1,200 and 1200.00 are the same."""
    if isinstance(value, dict | list):
        return {
            word for part in (value.values() if isinstance(value, dict) else value) for word in _words(part)
        }
    text = re.sub(r"(?<=\d),(?=\d{3})|(?<=\d)\.0+\b|(?<=\.\d)0+\b", "", "" if value is None else str(value))
    return set(re.findall(r"\w+", text))


def same_question(logged: e.Interrupted, asked: e.Interrupted) -> bool:
    if (logged.kind, logged.name, logged.policy) != (asked.kind, asked.name, asked.policy):
        return False
    if _as_set(logged.choices) != _as_set(asked.choices):
        return False
    return logged.key == asked.key if logged.key and asked.key else alike(logged.value, asked.value)


def _as_set(choices: list[Stored] | None) -> set[str] | None:
    return None if choices is None else {*map(digest, choices)}
