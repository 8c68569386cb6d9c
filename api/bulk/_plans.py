"""The one mechanism of all bulk actions: planning, and applying a plan target by target."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from foldline._async_forms import async_form
from foldline._maintenance.reports import Progress, counted
from foldline._search.filters import Filter
from foldline.kernel.errors import FoldlineError, LogUnavailable
from foldline.kernel.log import EventStore, Head, public
from foldline.kernel.model import Thread


@dataclass(frozen=True, slots=True)
class Target:
    """Something that a plan would change."""

    id: str  # of a thread, or the name of a schedule
    graph: str
    status: str
    change: str  # in words
    etag: str  # of what `change` depends on; with another, the target is skipped
    kind: Literal["thread", "schedule"] = "thread"
    children: tuple[str, ...] = ()  # threads that are erased with it


@dataclass(frozen=True, slots=True)
class Outcome:
    id: str
    reason: str


@dataclass(slots=True)
class BulkReport:
    changed: list[str] = field(default_factory=list)
    skipped: list[Outcome] = field(default_factory=list)  # no longer as the plan showed them
    failed: list[Outcome] = field(default_factory=list)  # also those that the plan listed as refused
    copies: list[str] = field(default_factory=list)  # as in Erasure

    def __bool__(self) -> bool:
        """So that `if plan.apply():` cannot pass over a failure."""
        return not self.failed


class Moved(FoldlineError):
    """The target is no longer what the plan showed."""


class Action(ABC):
    def __init__(self, event_store: EventStore, matching: Filter) -> None:
        self.event_store, self.matching = event_store, matching

    @abstractmethod
    def preview(self, thread: Thread) -> Target | None:
        """None if there is nothing to do. It raises what the change would, and may alter `thread`."""

    @abstractmethod
    def etag(self, thread: Thread) -> str: ...

    @abstractmethod
    def apply(self, target: Target, report: BulkReport) -> None:
        """Makes the change, with `require_unmoved` inside its commit, and adds it to the report."""

    def others(self) -> Iterable[Target]:
        """Targets that no search finds. They are changed first."""
        return ()

    def matches(self, thread: Thread) -> bool:
        return self.matching.matches(thread)

    def target(self, thread: Thread, change: str, children: tuple[str, ...] = ()) -> Target:
        return Target(
            thread.id, thread.graph, public(thread.status), change, self.etag(thread), children=children
        )

    def require_unmoved(self, thread: Thread, target: Target) -> None:
        if not self.matches(thread):
            raise Moved(f"it no longer matches, and is {thread.status or 'gone'}")
        if self.etag(thread) != target.etag:
            raise Moved(f"it has changed since it was shown, and is {thread.status}")


@dataclass(slots=True)
class BulkPlan:
    """What an action would change. Nothing changes before `apply`."""

    action: Action = field(repr=False)
    targets: list[Target] = field(default_factory=list)
    refused: list[Outcome] = field(default_factory=list)  # they match, and cannot take the change
    unaffected: int = 0  # they match, and there is nothing to do for them

    def apply(self, *, progress: Progress | None = None) -> BulkReport:
        """Changes each target that is still as it was shown, in a commit of its own. It can be repeated.

        One target's failure stops no other. Only a log that stays out of reach ends it, by LogUnavailable.
        """
        report = BulkReport(failed=[*self.refused])
        for target in counted(self.targets, progress, "Changing", len(self.targets)):
            try:
                self.action.apply(target, report)
            except LogUnavailable:
                raise
            except FoldlineError as error:
                (report.skipped if isinstance(error, Moved) else report.failed).append(
                    Outcome(target.id, str(error))
                )
        return report

    aapply = async_form(apply)


def plan_of(
    action: Action, heads: Iterator[Head], others: Iterable[Target], progress: Progress | None
) -> BulkPlan:
    plan, seen = BulkPlan(action, [*others]), set[str]()
    for head in counted(heads, progress, "Planning"):
        if head.thread_id in seen:  # its status changed during the listing
            continue
        seen.add(head.thread_id)
        try:
            thread = action.event_store.load(head.thread_id).thread
            if target := action.matches(thread) and action.preview(thread):
                plan.targets.append(target)
            else:
                plan.unaffected += 1
        except LogUnavailable:
            raise
        except FoldlineError as error:
            plan.refused.append(Outcome(head.thread_id, str(error)))
    children = {child for target in plan.targets for child in target.children}
    plan.targets = [each for each in plan.targets if each.kind != "thread" or each.id not in children]
    return plan
