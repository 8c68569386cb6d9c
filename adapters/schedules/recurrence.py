"""When a schedule ticks, and which of the ticks that are due it fires. Times are in microseconds."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import count, takewhile
from typing import Literal
from zoneinfo import ZoneInfo

from cronsim import CronSim
from msgspec import Struct

from foldline.kernel.control import micros_at, moment

CatchUp = Literal["latest", "all", "none"]

_ON_TIME = 60_000_000
"""How late a tick may be and still not count as missed."""

_HOUR = 3_600_000_000


class Recurrence(Struct, frozen=True, omit_defaults=True):
    """One of `cron`, `every` and `at`."""

    cron: str | None = None
    every: int | None = None
    at: int | None = None
    timezone: str = "UTC"
    anchor: int | None = None
    """The time from which a local interval is counted. The last tick cannot serve, since one that
    falls in the hour skipped by daylight saving time is moved."""

    @property
    def is_local_interval(self) -> bool:
        """Whether `every` is counted on the zone's clock, so that ticks keep their local time of day."""
        return self.every is not None and self.every > _HOUR and self.timezone != "UTC"

    def first(self, now: int) -> int | None:
        return self.at if self.at is not None else self.following(now)

    def following(self, tick: int) -> int | None:
        return next(self._ticks(tick, tick), None)

    def decide(self, due: int, now: int, catch_up: CatchUp) -> tuple[int | None, int | None]:
        """Given the earliest tick that is due: the tick to fire, if any, and the next one to wait for."""
        tick = due if catch_up == "all" else self._latest(due, now)
        missed = catch_up == "none" and (tick != due or now - tick > _ON_TIME)
        return None if missed else tick, self.following(tick)

    def _latest(self, due: int, now: int) -> int:
        """The last tick up to `now`. The search window doubles, so long downtime is not walked through."""
        span = self.every or 1_000_000
        while True:
            after = max(due, now - span)
            passed = list(takewhile(lambda tick: tick <= now, self._ticks(after, due)))
            if passed or after == due:
                return passed[-1] if passed else due
            span *= 2

    def _ticks(self, after: int, anchor: int) -> Iterator[int]:
        if self.is_local_interval:
            yield from (tick for tick in self._local_ticks(after, self.anchor or anchor) if tick > after)
        elif self.every is not None:
            yield from count(after + self.every - (after - anchor) % self.every, self.every)
        elif self.cron is not None:
            for time in CronSim(self.cron, moment(after).astimezone(ZoneInfo(self.timezone))):
                # When an hour repeats, cronsim may give a time from its first occurrence, which is past.
                if (tick := int(time.timestamp()) * 1_000_000) > after:
                    yield tick

    def _local_ticks(self, near: int, anchor: int) -> Iterator[int]:
        """Ticks from shortly before `near` on. Arithmetic within one zone follows its wall clock."""
        zone, interval = ZoneInfo(self.timezone), timedelta(microseconds=self.every or 0)
        start = moment(anchor).astimezone(zone)
        passed = (moment(near).astimezone(zone) - start) // interval
        return (micros_at(start + n * interval) for n in count(max(passed - 2, 1)))
