"""Which recorded value belongs to which of the coroutines or threads (flows) that a node runs side by side.

`now()` and `uuid4()` have no arguments, and flows come to them in another order each time. So a value
is logged with the traits of its flow: the function that the flow was started with, and its arguments.
Traits only choose among the records. Where they cannot tell, the records are given out in order.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from foldline.kernel.concurrency import flow, running_loop
from foldline.kernel.driver import (
    Context,
    Traits,
    note_traits,
    take,
    take_slot,
    traits_at,
    traits_of,
    unmet_of,
)
from foldline.kernel.model import call_id, hashed


def take_own_slot(context: Context, content: str) -> str:
    """The first free slot that this flow has made; or else the closest that fits no other flow better."""
    is_main, recorded = flow() == context.flow, context.thread.recorded

    def logged(slot: str) -> Traits | None:
        return (traits_at(context, slot) or {}) if call_id(context.id, slot) in recorded else None

    with context.loop.run.lock:
        unmet = unmet_of(context)
        is_plain = is_main and not logged(unmet.free_slot(content))
        if not (is_plain or unmet.flows):
            unmet.flows = _Flows()
    flows: _Flows = unmet.flows
    stack = [] if is_main else _stack(sys._getframe())
    if is_plain or flows.is_looping(stack):
        return take_slot(context, content)
    base = stack[-1] if stack else None
    mine = flows.traits(base) if base else {}
    others: list[Traits] = []

    def fits(slot: str) -> bool:
        if (traits := logged(slot)) is None or traits == mine:
            return True
        others.append(traits)
        return False

    with context.loop.run.lock:
        is_new = logged(unmet.free_slot(content, fits)) is None
    if others and is_new:  # this flow is new, or an argument of it has changed
        flows.look_around(base, others)
        # The closest first, since a rival that has not started yet cannot claim its own.
        others.sort(key=lambda each: _count_shared(each, mine), reverse=True)
        mine = next((each for each in others if not flows.fits_a_rival_better(each, mine)), mine)
        if base and mine:
            flows.known[base] = mine
    slot = take(context, lambda unmet: unmet.free_slot(content, fits))
    if mine and logged(slot) is None:
        note_traits(context, slot, mine)
    return slot


class _Flows:
    """Those of one attempt, each known by its outermost frame."""

    def __init__(self) -> None:
        self.known: dict[FrameType, Traits] = {}
        self._digests: dict[int, tuple[object, str]] = {}  # an argument that flows share is read once
        self._rivals: dict[tuple[str, str], list[Traits]] = {}  # flows seen running, by each of their traits
        self._seen: set[FrameType] = set()
        self._places: set[tuple[object, ...]] = set()
        self._has_looped = False

    def is_looping(self, stack: list[FrameType]) -> bool:
        """Whether any flow has asked twice at one place. Workers of a queue do, whose traits mean nothing."""
        if stack and not self._has_looped:
            place = (stack[-1], *((frame.f_code, frame.f_lasti) for frame in stack))
            self._has_looped = place in self._places
            self._places.add(place)
        return self._has_looped

    def traits(self, frame: FrameType) -> Traits:
        if frame not in self.known:
            self.known[frame] = {"": frame.f_code.co_name, **dict(self._arguments(frame))}
        return self.known[frame]

    def look_around(self, base: FrameType | None, logged: list[Traits]) -> None:
        """Notes the running flows that may have made these records, unless this one was seen among them."""
        if base in self._seen:
            return
        frames = [frame for top in sys._current_frames().values() for frame in _of_users(top)[-1:]]
        if running_loop():
            frames += filter(None, map(_frame_of, sys.modules["asyncio"].all_tasks()))
        functions = {traits.get("") for traits in logged}
        for frame in frames:
            if frame.f_code.co_name in functions and frame not in self._seen:
                for trait in (traits := self.traits(frame)).items():
                    self._rivals.setdefault(trait, []).append(traits)
                self._seen.add(frame)

    def fits_a_rival_better(self, logged: Traits, mine: Traits) -> bool:
        shared = _count_shared(logged, mine)
        rivals = (rival for trait in logged.items() - mine.items() for rival in self._rivals.get(trait, ()))
        return any(_count_shared(logged, rival) > shared for rival in rivals)

    def _arguments(self, frame: FrameType, prefix: str = "") -> Iterator[tuple[str, str]]:
        names, rest, keywords, values = inspect.getargvalues(frame)
        for name in filter(values.__contains__, filter(None, [*names, rest, keywords])):
            if inner := inspect.iscoroutine(values[name]) and values[name].cr_frame:  # a wrapper's
                yield prefix + name, inner.f_code.co_name
                yield from self._arguments(inner, f"{prefix}{name}.")
            else:
                yield prefix + name, self._digest(values[name])

    def _digest(self, value: object) -> str:
        if id(value) not in self._digests:
            found = ""
            with suppress(Exception):  # it is too large, or another thread is changing it
                found = hashed(*sorted(traits_of({"": value}).items()))[:8]
            self._digests[id(value)] = value, found
        return self._digests[id(value)][1]


def _count_shared(one: Traits, other: Traits) -> int:
    return len(one.items() & other.items())


def _stack(top: FrameType) -> list[FrameType]:
    """The calling flow's frames, innermost first."""
    frames, base = _of_users(top), _frame_of(flow())
    return frames[: frames.index(base) + 1] if base in frames else frames


def _of_users(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in sys.stdlib_module_names:
            frames.append(frame)
        frame = frame.f_back
    return frames


def _frame_of(task: Any) -> FrameType | None:
    return getattr(task.get_coro(), "cr_frame", None) if hasattr(task, "get_coro") else None
