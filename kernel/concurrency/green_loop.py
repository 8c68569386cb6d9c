"""An event loop for a process in which gevent has turned threads into greenlets.

asyncio allows one running loop in an OS thread, which all greenlets share. So this loop counts as
running only while it is not waiting, and `asyncio.run` works beside it.
"""

import asyncio
import selectors
from typing import Any


class GreenLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        selector = selectors.DefaultSelector()
        self._select, self._displaced = selector.select, None
        selector.select = self._wait  # type: ignore[method-assign]
        super().__init__(selector)

    def run_forever(self) -> None:
        self._take_over(None)
        super().run_forever()

    def _take_over(self, loop: "GreenLoop | None") -> None:
        self._displaced = asyncio._get_running_loop()  # type: ignore[assignment]
        asyncio._set_running_loop(loop)

    def _wait(self, timeout: float | None = None) -> Any:
        asyncio._set_running_loop(self._displaced)
        try:
            return self._select(timeout)
        finally:
            self._take_over(self)
