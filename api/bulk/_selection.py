"""What `log.select` gives."""

from collections.abc import Iterable
from typing import Any

from foldline._async_forms import async_form
from foldline._maintenance.reports import Progress
from foldline._search.filters import Filter
from foldline.bulk._actions import Answer, Cancel, Retry, Signal
from foldline.bulk._erasing import Erase
from foldline.bulk._plans import Action, BulkPlan, plan_of
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.log import EventStore


class Selection:
    """The threads that match a filter. Each method only reads: `apply()` on its plan makes the change."""

    def __init__(self, event_store: EventStore, matching: Filter, progress: Progress | None = None) -> None:
        if matching.is_empty:
            raise InvalidArgument(
                "a bulk action needs a filter: a status, a graph, a queue, an age, values or an error"
            )
        self.subject: tuple[EventStore, Filter] = event_store, matching
        self._progress = progress

    def plan(self, action: Action) -> BulkPlan:
        return plan_of(action, action.matching.all_heads(), action.others(), self._progress)

    def plan_retry(self, actor: str | None = None, comment: str | None = None) -> BulkPlan:
        """For those that have failed."""
        return self.plan(Retry(*self.subject, actor, comment))

    def plan_cancel(
        self, actor: str | None = None, comment: str | None = None, *, compensate: bool = True
    ) -> BulkPlan:
        """For those that are unfinished. Finished runs are undone only if the filter's status is "done"."""
        return self.plan(Cancel(*self.subject, actor, comment, compensate))

    def plan_answer(
        self,
        name: str,
        value: Any,
        actor: str | None = None,
        comment: str | None = None,
        *,
        roles: Iterable[str] = (),
    ) -> BulkPlan:
        """For their open questions and approvals of this name."""
        return self.plan(Answer(*self.subject, name, lambda _: value, actor, comment, roles))

    def plan_signal(
        self, name: str, value: Any = None, *, id: str | None = None, actor: str | None = None
    ) -> BulkPlan:
        """For those that are unfinished. Without an `id`, no thread gets an equal bulk signal twice."""
        return self.plan(Signal(*self.subject, name, value, id, actor))

    def plan_erase(
        self, actor: str | None = None, comment: str | None = None, *, force: bool = False
    ) -> BulkPlan:
        """For them and their children. `where` also chooses schedules, and signals sent before a start."""
        return self.plan(Erase(*self.subject, actor, comment, force))

    aplan_retry = async_form(plan_retry)
    aplan_cancel = async_form(plan_cancel)
    aplan_answer = async_form(plan_answer)
    aplan_signal = async_form(plan_signal)
    aplan_erase = async_form(plan_erase)
