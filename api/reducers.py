"""Ready-made reducers, as in `Annotated[list[str], append]`."""

from foldline.kernel.plan import append, merge, replace

__all__ = ["append", "merge", "replace"]
