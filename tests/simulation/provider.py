"""The outside system, and an effect of every kind that calls it.

A call carries a tag, which names the one place in the program that makes it. So the provider can
count repeats without trusting the kernel's keys.
"""

import asyncio
from collections import Counter, defaultdict

from greenlet import getcurrent

from foldline import NOT_DONE, RetryPolicy, effect, effect_key
from foldline.testing.processes import Killed

TIMEOUT, SETTLE = 1.0, 1.5
IDEMPOTENT_ATTEMPTS = 2


class Declined(Exception):
    pass


def receipt(tag):
    return f"receipt of {tag}"


class Provider:
    """It declines tags that end in "never" always, and those that end in "once" the first time."""

    def __init__(self, world, slow_calls):
        self.world = world
        self.slow_calls = slow_calls
        self.landed = defaultdict(list)  # tags by key
        self.in_flight = Counter()
        self._declined = set()

    def send(self, tag, drops_repeats):
        """Gives how long the caller waits, and what it then gets."""
        world, key = self.world, effect_key()
        if getcurrent().process.dead:
            raise Killed
        run = world.witness.sent(key, getcurrent().process)
        chance = world.clock.random.random
        if tag.endswith("never") or (tag.endswith("once") and tag not in self._declined):
            self._declined.add(tag)
            return chance() * 0.01, Declined(tag)
        delay, cut = chance() * 0.01, False
        if self.slow_calls and chance() < 0.3:  # it lands after the timeout, but before `settle` is over
            self.slow_calls -= 1
            delay, cut = TIMEOUT + chance() * SETTLE * 0.8, chance() < 0.4

        def land():
            world.clock.sleep(delay)
            self.in_flight[key] -= 1
            if not (drops_repeats and self.landed[key]):
                self.landed[key].append(tag)
                world.witness.landed(key, tag, run)

        self.in_flight[key] += 1
        world.clock.spawn(land)
        if cut:
            return 0.01, ConnectionError("the provider hung up")
        return delay + 0.002, receipt(tag)

    def find(self, key):
        return receipt(self.landed[key][0]) if self.landed[key] else NOT_DONE


def _delivered(reply):
    if isinstance(reply, Exception):
        raise reply
    machine = getcurrent().process
    machine.world.witness.delivered(effect_key(), machine)
    return reply


def _caller(asynchronous, drops_repeats, undoes=False):
    def send(args):
        world = getcurrent().process.world
        return world.clock, *world.provider.send(f"undo {args[1]}!" if undoes else args[0], drops_repeats)

    def call(*args):
        clock, wait, reply = send(args)
        clock.sleep(wait)
        return _delivered(reply)

    async def acall(*args):
        _, wait, reply = send(args)
        await asyncio.sleep(wait)
        return _delivered(reply)

    return acall if asynchronous else call


def _ask_provider(*args):
    world = getcurrent().process.world
    found = world.provider.find(effect_key())
    world.clock.lag()
    return found


_QUICKLY = {"initial_interval": 0.05, "max_interval": 0.2}
_RECONCILED = {
    "timeout": TIMEOUT,
    "settle": SETTLE,
    "reconcile": _ask_provider,
    "retry": RetryPolicy(max_attempts=30, retry_on=(), **_QUICKLY),
}
_IDEMPOTENT = {"idempotent": True, "retry": RetryPolicy(max_attempts=IDEMPOTENT_ATTEMPTS, **_QUICKLY)}
_KEYED = {"key": lambda tag, nonce: tag}
_OPTIONS = {
    "plain": {},
    "lasting": {},  # it cannot be undone
    "timed": {"timeout": TIMEOUT},
    "retried": {"retry": RetryPolicy(max_attempts=30, retry_on=lambda e: "once" in str(e), **_QUICKLY)},
    "idempotent": _IDEMPOTENT,
    "timed_idempotent": {"timeout": TIMEOUT, **_IDEMPOTENT},
    "reconciled": _RECONCILED,
    "keyed": _KEYED,
    "keyed_reconciled": _KEYED | _RECONCILED,
}
KINDS = list(_OPTIONS)


def _effect(kind, asynchronous):
    name = f"async_{kind}" if asynchronous else kind
    options = {"fails_on": Declined, **_OPTIONS[kind]}
    idempotent = "idempotent" in options
    undo = effect(_caller(asynchronous, idempotent, undoes=True), name=f"undo_{name}", **options)
    compensate = None if kind == "lasting" else undo
    return effect(_caller(asynchronous, idempotent), name=name, compensate=compensate, **options)


EFFECTS = {(kind, flag): _effect(kind, flag) for kind in KINDS for flag in (False, True)}
