"""Values as the log holds them: `freeze` makes the stored form, and `thaw` a fresh value from it."""

from foldline.kernel.values.classes import register
from foldline.kernel.values.comparing import digest, same
from foldline.kernel.values.copy_cache import CopyCache
from foldline.kernel.values.failures import freeze_error, thaw_error
from foldline.kernel.values.form import ATOMS, MAX_DEPTH, MAX_SIZE, Stored
from foldline.kernel.values.freezing import freeze
from foldline.kernel.values.rendering import plain
from foldline.kernel.values.thawing import thaw
from foldline.kernel.values.unloaded import Unloaded

__all__ = [
    "ATOMS",
    "MAX_DEPTH",
    "MAX_SIZE",
    "CopyCache",
    "Stored",
    "Unloaded",
    "digest",
    "freeze",
    "freeze_error",
    "plain",
    "register",
    "same",
    "thaw",
    "thaw_error",
]
