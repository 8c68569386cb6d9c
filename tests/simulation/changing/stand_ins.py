"""What the Worker needs to run under the scheduler, and several releases to share one interpreter."""

import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from greenlet import getcurrent

import foldline.worker  # noqa: F401 - it loads lazily, and must be here to be patched
from foldline.kernel.concurrency import asyncio_executor
from foldline.kernel.driver import registry
from simulation.scheduler import Event, EventLoop, Lock, Scheduler, in_thread, virtual_threads

_WORKER_MODULES = ("foldline.kernel.worker.", "foldline.adapters.schedules.")


def _seconds():
    return Scheduler.current.now() / 1e6


def _thread(target, args=(), **options):
    return SimpleNamespace(start=lambda: in_thread(lambda: target(*args)))


_TIME = SimpleNamespace(
    monotonic=_seconds, perf_counter=_seconds, sleep=lambda seconds: Scheduler.current.sleep(seconds)
)
_THREADING = SimpleNamespace(
    Lock=Lock, Event=Event, Thread=_thread, current_thread=getcurrent, main_thread=lambda: None
)


class _EffectsOfTheProcess:
    """In place of the set of all effects: a process has only those of the release that it runs."""

    def add(self, policy):
        pass

    def __iter__(self):
        return (getattr(effect, registry.ATTRIBUTE) for effect in getcurrent().process.release.effects)


@contextmanager
def virtual_workers():
    """`virtual_threads()`, and the Worker too."""
    with virtual_threads(), ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(_WORKER_MODULES) and "time" in vars(module):
                stack.enter_context(patch.object(module, "time", _TIME))
        stack.enter_context(patch.multiple("foldline.worker", threading=_THREADING, in_thread=in_thread))
        stack.enter_context(patch.object(asyncio_executor, "_shared_loop", lambda process: EventLoop()))
        yield


def effects_by_release():
    return patch.object(registry, "_DEFINED", _EffectsOfTheProcess())
