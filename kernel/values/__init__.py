"""Values as the log holds them: `freeze` makes the stored form, and `thaw` a fresh value from it."""

from foldline.kernel.values import terms
from foldline.kernel.values.classes import declare, layout_of, register, register_type
from foldline.kernel.values.comparing import carried_over, digest, same
from foldline.kernel.values.copy_cache import CopyCache
from foldline.kernel.values.enums import Upgrade, upgrade_for
from foldline.kernel.values.failures import describe_error, freeze_error, thaw_error
from foldline.kernel.values.form import ATOMS, MAX_DEPTH, MAX_SIZE, Stored, holds_secret, readable
from foldline.kernel.values.freezing import freeze
from foldline.kernel.values.hints import (
    Unknown,
    alternatives,
    annotations_of,
    hints_of,
    resolved,
    signature_of,
    unwrapped,
)
from foldline.kernel.values.layouts import REQUIRED
from foldline.kernel.values.lazy_copy import LazyCopy
from foldline.kernel.values.loss_reports import losses
from foldline.kernel.values.placeholders import is_replaceable, withheld
from foldline.kernel.values.redacting import redact
from foldline.kernel.values.rendering import plain
from foldline.kernel.values.thawing import thaw, thaw_strictly
from foldline.kernel.values.unloaded import Unloaded

__all__ = [
    "ATOMS",
    "MAX_DEPTH",
    "MAX_SIZE",
    "REQUIRED",
    "CopyCache",
    "LazyCopy",
    "Stored",
    "Unknown",
    "Unloaded",
    "Upgrade",
    "alternatives",
    "annotations_of",
    "carried_over",
    "declare",
    "describe_error",
    "digest",
    "freeze",
    "freeze_error",
    "hints_of",
    "holds_secret",
    "is_replaceable",
    "layout_of",
    "losses",
    "plain",
    "readable",
    "redact",
    "register",
    "register_type",
    "resolved",
    "same",
    "signature_of",
    "terms",
    "thaw",
    "thaw_error",
    "thaw_strictly",
    "unwrapped",
    "upgrade_for",
    "withheld",
]
