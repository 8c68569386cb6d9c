"""What callers are shown of stored states, writes and questions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from foldline.kernel.control import Interrupt
from foldline.kernel.errors import InvalidArgument, UnavailableValue
from foldline.kernel.model import Question, Task, Thread, Write, node_of, path_of, task_of
from foldline.kernel.plan import WHOLE, Codec, Plan, View, read, update_of
from foldline.kernel.values import CopyCache, Stored
from foldline.projections.interrupts import interrupt_of

INTERRUPT = "__interrupt__"
Keys = str | Sequence[str] | None


class OutputView:
    """Selects the keys that a caller is shown: several as a dict, or the value of a single key."""

    def __init__(self, plan: Plan, codec: Codec, default: View, chosen: Keys = None) -> None:
        self._plan, self._codec, self._is_chosen = plan, codec, chosen is not None
        self._bare = plan.bare if chosen is None else chosen if isinstance(chosen, str) else None
        self._view = default
        if self._bare or chosen is not None or default.build or default.managed:
            self._view = View(
                (self._bare,) if self._bare else default.keys if chosen is None else tuple(chosen)
            )
        if chosen is not None and (unknown := [key for key in self._view.keys if key not in plan.keys]):
            raise InvalidArgument(f"output_keys names {unknown[0]!r}; the keys are {', '.join(plan.keys)}")

    def values(self, values: Mapping[str, Stored], copies: CopyCache | None = None) -> Any:
        try:
            state = read(self._plan, self._codec, self._view, values, 0, copies and copies.settled())
        except UnavailableValue:  # a cache never gives `Unloaded`, as this codec may
            state = read(self._plan, self._codec, self._view, values)
        return state.get(self._bare) if self._bare else state

    def typed(self, values: Any, view: View) -> Any:
        """As an instance of the schema, for version 2."""
        return values if self._bare or self._is_chosen else typed(values, view)

    def with_interrupts(self, values: Any, interrupts: Sequence[Interrupt[Any]]) -> dict[str, Any]:
        keeps = isinstance(values, dict) and self._plan.bare in (None, WHOLE)
        return {**(values if keeps else {}), INTERRUPT: interrupts}

    def sees(self, tasks: Iterable[Task]) -> bool:
        """Whether any of them wrote a key that is shown."""
        for task in tasks:
            for key, _, _ in task.writes or ():
                if key in self._view.keys:
                    return True
        return False

    def _pairs(self, writes: Iterable[Write] | None) -> list[tuple[str, Any]]:
        shown = [write for write in writes or () if write[0] in self._view.keys]
        return update_of(self._codec, shown, self._plan.untracked)

    def update(self, writes: Iterable[Write] | None) -> Any:
        """A task's writes in the mode "updates": a list of them if it wrote a key twice."""
        pairs = self._pairs(writes)
        if not self._bare and len(whole := dict(pairs)) == len(pairs):
            return whole or None
        parts = [value if self._bare else {key: value} for key, value in pairs]
        return parts if len(parts) > 1 else next(iter(parts), None)

    def by_key(self, writes: Iterable[Write] | None) -> dict[str, Any]:
        pairs = self._pairs(writes)
        result = dict(pairs)
        if len(result) < len(pairs):
            for key, count in Counter(key for key, _ in pairs).items():
                if count > 1:
                    result[key] = {"$writes": [value for name, value in pairs if name == key]}
        return result

    def result(self, writes: Iterable[Write] | None) -> Any:
        return self.by_key(writes).get(self._bare) if self._bare else self.by_key(writes)


def typed(values: dict[str, Any], view: View) -> Any:
    """The values as an instance of the schema; or the dict, while a required field has no value yet."""
    try:
        return values if view.build is None else view.build(values)
    except (TypeError, ValueError):
        return values


def interrupts_of(questions: Iterable[Question], codec: Codec) -> tuple[Interrupt[Any], ...]:
    """Open questions as `Interrupt`s. A breakpoint is included only if its predicate returned a value."""
    shown = [q for q in questions if q.asked.kind != "breakpoint" or q.asked.value is not None]
    return tuple([interrupt_of(question, codec.thaw) for question in shown])


def in_task_order(questions: Sequence[Question], thread: Thread) -> Sequence[Question]:
    """Sorts questions by their task: at each depth, Sends by index and then nodes by name."""
    if len(questions) == 1:
        return questions

    def place(context: str) -> list[tuple[str, int]]:
        scope = thread.scopes.get(path_of(context))
        task = scope.tasks.get(task_of(context)) if scope else None
        own = ("", task.index) if task and task.sent else (node_of(context), 0)
        return [*place(scope.call), own] if scope and scope.call else [own]

    return sorted(questions, key=lambda question: place(question.asked.task))
