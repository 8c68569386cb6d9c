"""Every error, under LangGraph's module name."""

from foldline.kernel.control import NodeError as NodeError
from foldline.kernel.errors import *  # noqa: F403
