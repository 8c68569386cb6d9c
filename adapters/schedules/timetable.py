"""When a schedule ticks, and which of the ticks that are due it fires. Times are in microseconds."""

from collections.abc import Iterator
from itertools import count, takewhile
from typing import Literal
from zoneinfo import ZoneInfo

from cronsim import CronSim
from msgspec import Struct

from foldline.kernel.control import moment

CatchUp = Literal["latest", "all", "none"]

_ON_TIME = 60_000_000
"""How late a tick may be and still not count as missed."""


class Timetable(Struct, frozen=True, omit_defaults=True):
    """One of `cron`, `every` and `at`."""

    cron: str | None = None
    every: int | None = None
    at: int | None = None
    timezone: str = "UTC"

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
        """Looks back over spans that double, so that a year's downtime takes no year's worth of ticks."""
        span = self.every or 1_000_000
        while True:
            after = max(due, now - span)
            passed = list(takewhile(lambda tick: tick <= now, self._ticks(after, due)))
            if passed or after == due:
                return passed[-1] if passed else due
            span *= 2

    def _ticks(self, after: int, anchor: int) -> Iterator[int]:
        if self.every is not None:
            yield from count(after + self.every - (after - anchor) % self.every, self.every)
        elif self.cron is not None:
            for time in CronSim(self.cron, moment(after).astimezone(ZoneInfo(self.timezone))):
                # In the second pass of a repeated hour, a time of day that lies ahead may be past.
                if (tick := int(time.timestamp()) * 1_000_000) > after:
                    yield tick
