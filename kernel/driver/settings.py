"""What a caller asks of one call, parsed once at the edge."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from msgspec import Struct

from foldline.kernel.control import RunControl
from foldline.kernel.plan.graph import Breakpoints
from foldline.kernel.structs import often_changed
from foldline.kernel.values import Stored

Wrapper = Callable[[str, str, Any], AbstractContextManager[object]]
"""Surrounds user code; see `Probe.around`."""


@often_changed
class Settings(Struct):
    thread_id: str = ""
    request_id: str | None = None
    checkpoint: int | None = None
    path: str = ""  # of the subgraph that a config addresses
    recursion_limit: int = 10_007
    max_concurrency: int | None = None
    before: Breakpoints = {}
    after: Breakpoints = {}
    control: RunControl | None = None
    wrappers: tuple[Wrapper, ...] = ()
    logged: dict[str, Stored] = {}  # the part of the config that is stored
    actor: str | None = None
    comment: str | None = None
    roles: tuple[str, ...] = ()
    defers_steps: bool = False  # plain steps wait for the next effect, pause or end
    interactive: bool = True  # False for a worker, which passes no breakpoint and leaves failures alone
    run: tuple[int, str, int | None] | None = None  # for a worker: the run, shape and version that it found
    # The kernel only hands these to nodes.
    config: Mapping[str, Any] = {}
    context: Any = None
    store: Any = None
    cache: Any = None
