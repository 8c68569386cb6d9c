"""LangGraph's longer module name for the managed keys."""

from foldline.managed import IsLastStep, RemainingSteps

__all__ = ["IsLastStep", "RemainingSteps"]
