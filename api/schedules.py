"""Schedules: declaring, removing and listing them. Workers fire them."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from foldline.adapters.schedules import ticker
from foldline.adapters.schedules.recurrence import CatchUp, Recurrence
from foldline.graph import _configs as configs
from foldline.graph._configs import Config
from foldline.kernel.control import Command, Duration, micros_at, moment, seconds
from foldline.kernel.errors import InvalidArgument, LimitExceeded
from foldline.kernel.log import edit
from foldline.kernel.model import MAX_ID, ROOT, Thread, checked_id, take_input
from foldline.kernel.plan import EXACT, Plan, updates
from foldline.kernel.values import Stored, freeze, plain, thaw

if TYPE_CHECKING:
    from foldline.graph._compiled import CompiledStateGraph
    from foldline.log import Log


@dataclass(frozen=True)
class Schedule:
    """A schedule as the log has it, with its next tick."""

    graph: str
    name: str
    input: Any
    cron: str | None
    every: timedelta | None
    at: datetime | None
    timezone: str
    catch_up: CatchUp
    next_at: datetime | None  # None when no tick is left
    error: str | None  # why the next tick could not start


def schedule(
    graph: "CompiledStateGraph",
    name: str,
    input: Any,
    *,
    cron: str | None = None,
    every: Duration | None = None,
    at: datetime | None = None,
    timezone: str = "UTC",
    catch_up: CatchUp = "latest",
    config: Config | None = None,
) -> None:
    """Declares the schedule, or replaces the one of this name. The same declaration changes nothing."""
    name = checked_id(name, "schedule name")
    if (excess := len(ticker.request_of(graph.name, name, 1)) - MAX_ID) > 0:
        raise LimitExceeded(f"the names of the schedule and its graph are {excess} characters too long")
    if catch_up not in get_args(CatchUp):
        raise InvalidArgument(f"catch_up is 'latest', 'all' or 'none', not {catch_up!r}")
    if input is None or isinstance(input, Command):
        raise InvalidArgument(f"schedule {name} needs the input of a new run; {{}} will do")
    if graph.plan.bare is None:  # an entrypoint takes any value
        _try_input(graph.plan, input)
    times = _recurrence(cron, every, at, timezone)
    schema = ticker.schema_of(graph.plan)
    entry = ticker.Entry(graph.name, name, times, catch_up, freeze(input), _logged(config), schema)
    edit(graph.event_store, ticker.thread_of(graph.name), ticker.declare, entry)


def unschedule(graph: "CompiledStateGraph", name: str) -> None:
    """Removes the schedule, and erases its input and config from the log. Runs that it has started stay."""
    edit(
        graph.event_store,
        ticker.thread_of(graph.name),
        ticker.withdraw,
        checked_id(name, "schedule name"),
    )


def schedules(log: "Log", graph: str | None = None, *, json: bool = False) -> list[Schedule]:
    """The log's schedules, by graph and name. With `json`, inputs come in a form that JSON can hold."""
    event_store = log.event_store
    ids = (
        [ticker.thread_of(graph)]
        if graph is not None
        else [head.thread_id for head in event_store.heads("system")]
    )
    found = [
        Schedule(
            graph=entry.graph,
            name=entry.name,
            input=(plain if json else thaw)(entry.input),
            cron=entry.times.cron,
            every=None if entry.times.every is None else timedelta(microseconds=entry.times.every),
            at=None if entry.times.at is None else moment(entry.times.at),
            timezone=entry.times.timezone,
            catch_up=entry.catch_up,
            next_at=None if due is None else moment(due),
            error=error,
        )
        for id in ids
        if id.startswith(ticker.PREFIX)
        for entry, due, error in ticker.entries(event_store.load(id).thread)
    ]
    return sorted(found, key=lambda each: (each.graph, each.name))


def _try_input(plan: Plan, input: Any) -> None:
    """Bad input is refused now, and not at the first tick."""
    thread = Thread("")
    writes, defaults = updates.input_of(plan, EXACT, {}, input)
    scope = take_input(thread, ROOT, writes, defaults, 0)
    updates.applied(plan, EXACT, scope.values, list(scope.tasks.values()))


_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def _recurrence(cron: str | None, every: Duration | None, at: datetime | None, timezone: str) -> Recurrence:
    if [cron, every, at].count(None) != 2:
        raise InvalidArgument("a schedule takes exactly one of cron=, every= and at=")
    try:
        zone = ZoneInfo(timezone := str(timezone))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidArgument(f"there is no time zone {timezone!r}; name one like 'Europe/Berlin'") from None
    if every is not None:
        if (span := seconds(every, "every")) < 0.01:
            raise InvalidArgument(f"every must be at least 0.01 seconds, not {every!r}")
        return Recurrence(every=round(span * 1e6), timezone=timezone)
    if at is not None:
        if not isinstance(at, datetime):
            raise InvalidArgument(f"at must be a datetime, not {at!r}")
        return Recurrence(at=micros_at(at.replace(tzinfo=at.tzinfo or zone)), timezone=timezone)
    if not isinstance(cron, str):
        raise InvalidArgument(f"cron must be text such as '30 9 * * MON-FRI', not {cron!r}")
    cron = _NICKNAMES.get(cron, cron)
    try:
        next(CronSim(cron, datetime.now(UTC)))
    except (CronSimError, StopIteration) as error:
        why = str(error).lower() or "it names no date"
        raise InvalidArgument(
            f"cannot use the cron {cron!r}: {why}. Write one like '30 9 * * MON-FRI'"
        ) from None
    return Recurrence(cron=" ".join(cron.split()), timezone=timezone)


def _logged(config: Config | None) -> Stored:
    """The part of the config that `start` would log, with its thread id if it has one."""
    config = configs.merged({}, config) or {}
    address = config.get("configurable") or {}
    if fixed := {"request_id", "checkpoint_id"} & address.keys():
        raise InvalidArgument(f"a schedule's config cannot hold {min(fixed)}: each tick is a new request")
    settings = configs.settings_of({**config, "configurable": {"thread_id": "tick", **address}}, logged=True)
    kept = dict(settings.logged)
    if "thread_id" in address:
        kept["configurable"] = {**kept.get("configurable", {}), "thread_id": settings.thread_id}
    return kept
