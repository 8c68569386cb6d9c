"""Bulk actions in two calls: one gives a plan, and the other takes back the targets to change."""

from itertools import islice
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct
from msgspec.structs import asdict

from foldline._inputs.choices import shown_as
from foldline._search.coverage import indexed_keys
from foldline.bulk import BulkPlan, BulkReport, Outcome, Target
from foldline.bulk._actions import Answer, Cancel, Retry, Signal
from foldline.bulk._erasing import Erase
from foldline.bulk._plans import Action, plan_of
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.model import Interrupted, Status, checked_id, checked_thread_id
from foldline.kernel.values import thaw
from foldline.web.changing import Signed
from foldline.web.operations import operation
from foldline.web.paging import decode_cursor, encode_cursor
from foldline.web.reading import After, Limit, OlderThan
from foldline.web.service import Call

_TAKES = {
    "answer": ("name", "value"),
    "signal": ("name", "value", "id"),
    "cancel": ("compensate",),
    "erase": ("force",),
}


class ThreadFilter(Struct, forbid_unknown_fields=True):
    """As in the list of threads. At least one part is needed."""

    status: Status | None = None
    graph: str | None = None
    older_than: OlderThan = None
    where: dict[str, Any] | None = None
    error: str | None = None
    queue: str | None = None


class Bulk(Signed, kw_only=True):
    """`name` and `value` are of the answer or signal. `compensate` is for cancel, and `force` for erase."""

    action: Literal["retry", "cancel", "answer", "signal", "erase"]
    filter: ThreadFilter
    name: str | None = None
    value: Any = UNSET
    id: str | None = None
    compensate: bool | None = None
    force: bool | None = None


class Confirmed(Bulk, kw_only=True):
    """The body that gave the plan, with some or all of its `targets`."""

    targets: Annotated[list[Target], Meta(max_length=1000)]


class Planned(Struct):
    targets: list[Target]
    refused: list[Outcome]
    unaffected: int
    next: str | None


class SearchKeys(Struct):
    keys: dict[str, list[str]]  # by graph
    ranges: bool  # false on an encrypted log, which finds only equal values


def _action(call: Call, body: Bulk) -> Action:
    for field in ("name", "value", "id", "compensate", "force"):
        if getattr(body, field) not in (None, UNSET) and field not in _TAKES.get(body.action, ()):
            raise InvalidArgument(f'{body.action} takes no "{field}"')
    if body.action == "signal" and body.comment is not None:
        raise InvalidArgument('signal takes no "comment"')
    (actor, comment), name = body.by(call), body.name or ""
    subject = call.log.select(**asdict(body.filter)).subject
    match body.action:
        case "retry":
            return Retry(*subject, actor, comment)
        case "cancel":
            return Cancel(*subject, actor, comment, body.compensate is not False)
        case "erase":
            return Erase(*subject, actor, comment, bool(body.force))
        case "signal":
            return Signal(*subject, name, None if body.value is UNSET else body.value, body.id, actor)
    if body.value is UNSET:
        raise InvalidArgument('an answer needs a "value"')

    def value_for(asked: Interrupted) -> Any:
        meant = shown_as(body.value, asked.choices or [])
        return thaw(meant[0]) if len(meant) == 1 else body.value

    return Answer(*subject, name, value_for, actor, comment, call.caller.roles, known=bool(call.caller.name))


@operation("GET", "/api/search-keys")
def list_search_keys(call: Call) -> SearchKeys:
    """The state keys that `where` can test."""
    return SearchKeys(indexed_keys(call.log.event_store), call.log.event_store.envelope.cipher is None)


@operation("POST", "/api/bulk/plan")
def plan_bulk_action(call: Call, body: Bulk, after: After = None, limit: Limit = 100) -> Planned:
    """What an action would change among the next `limit` threads that match. It changes nothing."""
    action = _action(call, body)
    heads = action.matching.heads(decode_cursor(after) if after else None)
    page = list(islice(heads, limit))
    plan = plan_of(action, iter(page), () if after else action.others(), None)
    cursor = encode_cursor(page[-1].since, page[-1].thread_id) if next(heads, None) else None
    return Planned(plan.targets, plan.refused, plan.unaffected, cursor)


@operation("POST", "/api/bulk/apply")
def apply_bulk_action(call: Call, body: Confirmed) -> BulkReport:
    """Changes those of the targets that still match and are as they were shown. It can be repeated."""
    for target in body.targets:
        if target.kind == "thread":
            checked_thread_id(target.id)
        elif body.action == "erase":
            checked_id(target.graph, "graph name")
        else:
            raise InvalidArgument(f"only erase has schedules as targets, not {body.action}")
    return BulkPlan(_action(call, body), body.targets).apply()
