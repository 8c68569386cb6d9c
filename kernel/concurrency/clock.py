"""Time and chance, which are passed in so that a test can replace them."""

import os
import time


class Clock:
    def now(self) -> int:
        """Microseconds since the epoch."""
        return time.time_ns() // 1000

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def asleep(self, seconds: float) -> None:
        import asyncio

        await asyncio.sleep(seconds)

    def chance(self) -> float:
        import random

        return random.random()

    def entropy(self, size: int) -> bytes:
        return os.urandom(size)
