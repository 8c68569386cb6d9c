"""The one driver: it runs nodes and effects, and commits what the rules decide.

It is written once, as coroutines over a `Host`. The blocking host never suspends, so the same code
serves `invoke` on the caller's thread and `ainvoke` on an event loop.
"""

from foldline.kernel.driver import caching, context, editing, futures, keys, opening, registry
from foldline.kernel.driver.calls import Arguments, Routine, submit
from foldline.kernel.driver.context import (
    CURRENT,
    EFFECT_KEY,
    Context,
    Halt,
    Visit,
    current,
    perform,
    recorded,
)
from foldline.kernel.driver.editing import require_idle
from foldline.kernel.driver.effects import call_effect
from foldline.kernel.driver.interrupts import ask
from foldline.kernel.driver.loop import Loop
from foldline.kernel.driver.opening import Opening
from foldline.kernel.driver.run import Run
from foldline.kernel.driver.settings import Settings
from foldline.kernel.driver.subgraphs import Subrun, digest_if_storable

__all__ = [
    "CURRENT",
    "EFFECT_KEY",
    "Arguments",
    "Context",
    "Halt",
    "Loop",
    "Opening",
    "Routine",
    "Run",
    "Settings",
    "Subrun",
    "Visit",
    "ask",
    "caching",
    "call_effect",
    "context",
    "current",
    "digest_if_storable",
    "editing",
    "futures",
    "keys",
    "opening",
    "perform",
    "recorded",
    "registry",
    "require_idle",
    "submit",
]
