"""Changing all threads that match a filter: a plan shows what would change, and `apply` changes it."""

from foldline.bulk._plans import BulkPlan, BulkReport, Outcome, Target
from foldline.bulk._selection import Selection

__all__ = ["BulkPlan", "BulkReport", "Outcome", "Selection", "Target"]
