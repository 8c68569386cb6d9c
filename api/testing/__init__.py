"""Tools for testing that a program survives crashes. None of them needs a database or real time."""

from foldline.testing.clock import VirtualClock
from foldline.testing.faults import Fault, Point, fault_schedules
from foldline.testing.sandbox import Sandbox
from foldline.testing.trials import Trial, crash_everywhere

__all__ = ["Fault", "Point", "Sandbox", "Trial", "VirtualClock", "crash_everywhere", "fault_schedules"]
