"""The driver: it runs users' nodes, effects, subtasks and subgraphs, and submits commands to the session.

It is written once, as coroutines over an `Executor`. The blocking executor never suspends, so the same
code serves `invoke` on the caller's thread and `ainvoke` on an event loop. `subtasks` and `futures`
import asyncio, so they load only when they are asked for.
"""

from foldline.kernel.driver import caching, children, commands, registry, signals
from foldline.kernel.driver.arguments import Traits, digest_if_storable, traits_of
from foldline.kernel.driver.attempts import attempt, note_progress
from foldline.kernel.driver.commands import require_idle
from foldline.kernel.driver.context import (
    CURRENT,
    EFFECT_KEY,
    Context,
    Halt,
    LoopState,
    RunState,
    StreamClosed,
    current,
)
from foldline.kernel.driver.delivery import GRACE, next_pause
from foldline.kernel.driver.effect_runner import stored_verdict
from foldline.kernel.driver.effects import call_effect, keep_effects
from foldline.kernel.driver.identity import (
    has_concurrent_flows,
    note_traits,
    recorded,
    take,
    take_slot,
    traits_at,
    unmet_of,
)
from foldline.kernel.driver.interrupts import ask
from foldline.kernel.driver.loop import Loop
from foldline.kernel.driver.opening import new_run, use_code
from foldline.kernel.driver.other_threads import NestedRun
from foldline.kernel.driver.relaying import relay
from foldline.kernel.driver.run import Run
from foldline.kernel.driver.settings import Settings
from foldline.kernel.driver.subgraphs import Subrun

__all__ = [
    "CURRENT",
    "EFFECT_KEY",
    "GRACE",
    "Context",
    "Halt",
    "Loop",
    "LoopState",
    "NestedRun",
    "Run",
    "RunState",
    "Settings",
    "StreamClosed",
    "Subrun",
    "Traits",
    "ask",
    "attempt",
    "caching",
    "call_effect",
    "children",
    "commands",
    "current",
    "digest_if_storable",
    "futures",
    "has_concurrent_flows",
    "keep_effects",
    "new_run",
    "next_pause",
    "note_progress",
    "note_traits",
    "recorded",
    "registry",
    "relay",
    "require_idle",
    "signals",
    "stored_verdict",
    "subtasks",
    "take",
    "take_slot",
    "traits_at",
    "traits_of",
    "unmet_of",
    "use_code",
]
