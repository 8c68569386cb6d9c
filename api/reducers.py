"""Ready-made reducers, as in `Annotated[list[str], append]`."""

from foldline.kernel.reducers import append, merge, replace

__all__ = ["append", "merge", "replace"]
