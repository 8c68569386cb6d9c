"""Limits on concurrency and rate, and the rule that admits work under them. Times are microseconds."""

import re

from msgspec import Struct

from foldline.kernel.errors import InvalidArgument

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_RATE = re.compile(r"([1-9][0-9]{0,8})/([1-9][0-9]{0,3})?([smhd])")
_BUCKETS = 100
"""Starts are counted in this many parts of a rate's period, so that a high rate takes no more space."""


class Quota(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """0 means no limit. A concurrency of -1 admits nothing."""

    concurrency: int = 0
    per_key: int = 0
    starts: int = 0  # within any span of `period`
    period: int = 0

    @property
    def rate(self) -> str | None:
        seconds = self.period // 10**6
        unit = max((unit for unit, size in _UNITS.items() if seconds % size == 0), key=_UNITS.__getitem__)
        return (
            f"{self.starts}/{seconds // _UNITS[unit]}{unit}".replace(f"/1{unit}", f"/{unit}")
            if seconds
            else None
        )


UNLIMITED = Quota()


def quota_of(concurrency: object = None, per_key: object = None, rate: object = None) -> Quota:
    """From the arguments as a user gives them."""
    counts = _count(concurrency, "concurrency"), _count(per_key, "per_key")
    if rate is None:
        return Quota(*counts)
    if not (match := isinstance(rate, str) and _RATE.fullmatch(rate)):
        raise InvalidArgument(
            f"rate is a count per s, m, h or d, such as '5/s', '100/m' or '3/10s', not {rate!r:.80}"
        )
    return Quota(*counts, int(match[1]), int(match[2] or 1) * _UNITS[match[3]] * 10**6)


def _count(value: object, what: str) -> int:
    if value is None:
        return 0
    if type(value) is not int or not 0 < value < 10**9:
        raise InvalidArgument(f"{what} must be a whole number from 1 to 999,999,999, not {value!r:.80}")
    return value


class Demand(Struct, frozen=True, array_like=True, gc=False):
    """One piece of work that asks to be admitted."""

    quota: Quota
    key: str = ""  # for `per_key`
    item: str = ""  # if given, work with the same item is not admitted beside it


class Holder(Struct, array_like=True, gc=False):
    demand: Demand
    begun: bool = False


class Usage(Struct, array_like=True):
    """What is in use under one name.

    Admitted work counts against the rate at once, and for a whole period from when it is known to
    have begun. So a delay between admission and beginning cannot bunch starts together.
    """

    holders: dict[str, Holder] = {}  # by owner
    starts: dict[int, int] = {}  # how many starts stop counting at each time

    def expire(self, now: int) -> None:
        self.starts = {end: count for end, count in self.starts.items() if end > now}

    def is_full(self, quota: Quota) -> bool:
        """Whether no work is admitted, whatever its key."""
        if quota.concurrency and quota.concurrency <= len(self.holders):
            return True
        return 0 < quota.starts <= sum(self.starts.values()) + sum(not h.begun for h in self.holders.values())

    def is_key_full(self, quota: Quota, key: str) -> bool:
        return quota.per_key > 0 and quota.per_key <= sum(h.demand.key == key for h in self.holders.values())

    def holds(self, item: str) -> bool:
        return any(holder.demand.item == item for holder in self.holders.values())

    def admit(self, owner: str, demand: Demand) -> bool:
        """Admitting an owner again changes nothing."""
        if owner not in self.holders:
            quota, item = demand.quota, demand.item
            if self.is_full(quota) or self.is_key_full(quota, demand.key) or (item and self.holds(item)):
                return False
            self.holders[owner] = Holder(demand)
        return True

    def begin(self, owner: str, now: int) -> None:
        if (holder := self.holders.get(owner)) is not None and not holder.begun:
            holder.begun, period = True, holder.demand.quota.period
            if period:
                end = now + period + -now % (period // _BUCKETS)
                self.starts[end] = self.starts.get(end, 0) + 1

    def release(self, owner: str) -> None:
        self.holders.pop(owner, None)

    def next_start(self, quota: Quota) -> int | None:
        """The time before which the rate admits nothing. None if only a holder stands in the way."""
        excess = sum(self.starts.values()) - quota.starts
        for end in sorted(self.starts) if quota.starts and excess >= 0 else ():
            if (excess := excess - self.starts[end]) < 0:
                return end
        return None
