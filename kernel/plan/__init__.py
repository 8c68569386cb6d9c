"""The compiled graph, and how its writes, reducers and joins work."""

from foldline.kernel.plan import updates
from foldline.kernel.plan.evolving import schema_losses
from foldline.kernel.plan.graph import (
    EXACT,
    WHOLE,
    Action,
    Breakpoints,
    Codec,
    Declaration,
    Join,
    Key,
    Node,
    Plan,
    Router,
    View,
    run_codec,
)
from foldline.kernel.plan.handles import is_handle
from foldline.kernel.plan.joins import triggers
from foldline.kernel.plan.migrations import migration, reduced_otherwise
from foldline.kernel.plan.reducers import append, merge, replace
from foldline.kernel.plan.step_end import preview_of
from foldline.kernel.plan.writes import read, routed, state_after, update_of

__all__ = [
    "EXACT",
    "WHOLE",
    "Action",
    "Breakpoints",
    "Codec",
    "Declaration",
    "Join",
    "Key",
    "Node",
    "Plan",
    "Router",
    "View",
    "append",
    "is_handle",
    "merge",
    "migration",
    "preview_of",
    "read",
    "reduced_otherwise",
    "replace",
    "routed",
    "run_codec",
    "schema_losses",
    "state_after",
    "triggers",
    "update_of",
    "updates",
]
