"""`install_as_langgraph`: an import hook that serves Foldline under LangGraph's module names."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from foldline._task_config import EXTENSIONS, RUNTIME
from foldline.graph._side_writes import read_state, send
from foldline.kernel.driver import Context
from foldline.kernel.errors import InvalidArgument
from foldline.runtime import runtime_of

TESTED = {
    "langchain": "1.7.1",
    "deepagents": "0.7.32",
    "langgraph-supervisor": "0.0.31",
    "langgraph-swarm": "0.1.0",
    "langmem": "0.0.30",
    "ag-ui-langgraph": "0.0.47",
}

_MIRRORED = frozenset(
    {"cache", "channels", "checkpoint", "config", "constants", "errors", "func", "graph"}
    | {"managed", "prebuilt", "pregel", "runtime", "store", "types", "typing"}
)
"""`langgraph.x` and its public submodules are `foldline.x` and its own."""

_INTERNALS = "foldline._as_langgraph.internals"
_ELSEWHERE: dict[str, tuple[str, ...]] = {
    "": (),
    "_internal": (),
    "_internal._config": (_INTERNALS, "ensure_config", "patch_configurable"),
    "_internal._constants": (_INTERNALS, "CONF", "CONFIG_KEY_READ", "CONFIG_KEY_RUNTIME", "CONFIG_KEY_SEND"),
    "_internal._runnable": ("foldline.prebuilt._callable", "RunnableCallable", "RunnableLike"),
    "_internal._typing": (_INTERNALS, "DeprecatedKwargs"),
    "channels.delta": ("foldline.channels", "DeltaChannel"),
    "channels.ephemeral_value": ("foldline.channels", "EphemeralValue"),
    "channels.untracked_value": ("foldline.channels", "UntrackedValue"),
    "pregel.remote": (_INTERNALS, "RemoteGraph"),
    "stream": (_INTERNALS, "StreamTransformer"),
    "stream.run_stream": (_INTERNALS, "AsyncSubgraphRunStream", "SubgraphRunStream"),
    "stream.stream_channel": (_INTERNALS, "StreamChannel"),
    "stream.transformers": (_INTERNALS, "SubgraphStatus", "_TasksLifecycleBase"),
    "utils": (),
    "utils.config": (_INTERNALS, "ensure_config", "get_config", "get_store", "patch_configurable"),
    "utils.runnable": ("foldline.prebuilt._callable", "RunnableCallable", "RunnableLike"),
}
"""Modules that Foldline has no counterpart of: where their names come from, and those names."""

_ADDED = {"prebuilt": (_INTERNALS, "ToolCallTransformer"), "store.memory": (_INTERNALS, "InMemoryStore")}
"""The same, for names that a mirrored module lacks or has otherwise."""


def _is_mirrored(path: str) -> bool:
    parts = path.split(".")
    if parts[0] not in _MIRRORED or any(part.startswith("_") for part in parts):
        return False
    try:
        return find_spec(f"foldline.{path}") is not None
    except ModuleNotFoundError:  # its parent is not a package
        return False


class _Finder(MetaPathFinder, Loader):
    """Every module is a package, so that a name that it lacks is looked for here, and gets this error."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        package, _, below = name.partition(".")
        if package != "langgraph":
            return None
        if below in _ELSEWHERE or _is_mirrored(below):
            return ModuleSpec(name, self, is_package=True)
        tested = ", ".join(f"{library} {version}" for library, version in TESTED.items())
        raise ModuleNotFoundError(
            f"Foldline is installed as langgraph, and does not have {name}. It is tested with {tested}"
        )

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.partition(".")[2]
        if path not in _ELSEWHERE:
            mirrored = vars(import_module(f"foldline.{path}"))
            vars(module).update(
                (name, value)
                for name, value in mirrored.items()
                if name == "__all__" or not (name.startswith("__") or isinstance(value, ModuleType))
            )
        source, *names = _ELSEWHERE.get(path) or _ADDED.get(path) or ("",)
        for name in names:
            setattr(module, name, getattr(import_module(source), name))


_FINDER = _Finder()


def _config_entries(context: Context) -> dict[str, Any]:
    return {RUNTIME: runtime_of(context), "__pregel_read": read_state, "__pregel_send": send}


def install_as_langgraph() -> None:
    """Makes `import langgraph` give Foldline in this process, so that libraries build their agents on it.

    Call it before anything imports LangGraph, as `langchain.agents` does. A second call does nothing.
    """
    if _FINDER in sys.meta_path:
        return
    if "langgraph" in sys.modules:
        raise InvalidArgument(
            "LangGraph has already been imported. Call install_as_langgraph() at the top of the program, "
            "before langchain, deepagents or any other library that uses it; in a notebook, restart first"
        )
    sys.meta_path.insert(0, _FINDER)
    EXTENSIONS.append(_config_entries)
