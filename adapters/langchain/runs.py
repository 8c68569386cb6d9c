"""Reporting a piece of work to LangChain's callback handlers as a chain run."""

from collections.abc import Mapping, Sequence
from inspect import isawaitable
from typing import Any
from uuid import UUID, uuid4

from langchain_core.callbacks import (
    AsyncCallbackManagerForChainRun,
    CallbackManager,
    CallbackManagerForChainRun,
)
from langchain_core.globals import get_debug
from langchain_core.runnables.config import (
    get_async_callback_manager_for_config,
    get_callback_manager_for_config,
)
from langchain_core.tracers.context import _configure_hooks, _tracing_v2_is_enabled

from foldline.adapters.langchain.callbacks import Listener

_NO_RUN = uuid4()


def _may_add_handlers() -> bool:
    """A quicker test than `configure`, for the usual call. Instrumentation patches the constructor."""
    for variable, _, _, environment_name in _configure_hooks:
        if environment_name or variable.get() is not None:
            return True
    return bool(CallbackManager([]).handlers or get_debug() or _tracing_v2_is_enabled())


def is_observed(callbacks: Any) -> bool:
    """Whether a handler would hear of a run: one of these, or one that the environment or a library adds."""
    if not callbacks and not _may_add_handlers():
        return False
    return any(type(handler) is not Listener for handler in CallbackManager.configure(callbacks).handlers)


def with_parent(callbacks: Any) -> Any:
    """Callbacks for a node that is not reported. `dispatch_custom_event` fails without a parent run."""
    handlers = list(getattr(callbacks, "inheritable_handlers", callbacks or ()))
    return CallbackManager(handlers, handlers.copy(), _NO_RUN)


async def _done(result: Any) -> Any:
    return await result if isawaitable(result) else result


class ChainRun:
    """With `blocks`, a method calls the handlers in this thread, and never suspends."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.callbacks = manager.get_child()

    @classmethod
    async def start(
        cls,
        blocks: bool,
        config: Mapping[str, Any],
        name: str,
        input: Any,
        tags: Sequence[str] = (),
        run_id: UUID | None = None,
    ) -> "ChainRun":
        """`tags` are its own; those of the config also go to its children."""
        configure: Any = get_callback_manager_for_config if blocks else get_async_callback_manager_for_config
        manager = configure(config)
        manager.add_tags(list(tags), inherit=False)
        return cls(await _done(manager.on_chain_start(None, input, name=name, run_id=run_id)))

    def _in(self, blocks: bool) -> Any:
        """A run may end in another thread than it began in: an async node can have a sync router."""
        return (CallbackManagerForChainRun if blocks else AsyncCallbackManagerForChainRun)(
            **vars(self._manager)
        )

    def stream(self, chunk: Any) -> None:
        """Makes an `on_chain_stream` event for `astream_events`."""
        for handler in self._manager.handlers:
            if tap := getattr(handler, "tap_output_iter", None):
                list(tap(self._manager.run_id, iter([chunk])))

    async def end(self, blocks: bool, output: Any) -> None:
        await _done(self._in(blocks).on_chain_end(output))

    async def fail(self, blocks: bool, error: BaseException) -> None:
        await _done(self._in(blocks).on_chain_error(error))
