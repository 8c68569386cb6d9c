"""A clock that advances only on request, with seeded randomness."""

import random
import threading
from datetime import UTC, datetime

from foldline.kernel.concurrency import Clock
from foldline.kernel.control import Duration, micros, moment, seconds
from foldline.kernel.errors import InvalidArgument


class VirtualClock(Clock):
    """Sleeping on it advances it, and returns at once."""

    def __init__(self, start: datetime = datetime(2030, 1, 1, tzinfo=UTC), *, seed: int = 0) -> None:
        if not isinstance(start, datetime) or start.utcoffset() is None:
            raise InvalidArgument(f"a virtual clock starts at a datetime with a time zone, not {start!r}")
        self._now = round(start.timestamp() * 1e6)
        self._random = random.Random(seed)
        self._lock = threading.Lock()

    @property
    def time(self) -> datetime:
        return moment(self._now)

    def advance(self, duration: Duration) -> None:
        """Moves on by a timedelta, or a number of seconds."""
        self.reach(self._now + micros(seconds(duration, "the time to advance by", zero=True)))

    def reach(self, time: int) -> None:
        """Moves on to this many microseconds since the epoch, unless it is already past them."""
        with self._lock:
            self._now = max(self._now, time)

    def now(self) -> int:
        return self._now

    def sleep(self, seconds: float) -> None:
        self.advance(seconds)

    async def asleep(self, seconds: float) -> None:
        self.advance(seconds)
        await super().asleep(0)

    def chance(self) -> float:
        return self._random.random()

    def entropy(self, size: int) -> bytes:
        return self._random.randbytes(size)
