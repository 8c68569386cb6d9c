"""A config dict, parsed once into settings; and the part of it that is logged."""

import re
from collections.abc import Mapping
from typing import Any

from foldline.graph import _langchain as langchain
from foldline.graph._logged_config import loggable, overlaid
from foldline.kernel.driver import Settings
from foldline.kernel.errors import InvalidArgument, NotFound
from foldline.kernel.model import checked_id, checked_thread_id
from foldline.kernel.values import Stored, thaw

Config = Mapping[str, Any]

_MAPPINGS = (dict, Mapping)  # the first is the quicker to check
_KINDS: dict[str, Any] = {
    "configurable": _MAPPINGS,
    "metadata": _MAPPINGS,
    "tags": (list, tuple),
    **dict.fromkeys(("callbacks", "recursion_limit", "max_concurrency", "run_name", "run_id"), object),
}


def _checked(config: Any) -> Config:
    """A key that is not one of LangChain's belongs under "configurable", as it does there."""
    if config is None:
        return {}
    if not isinstance(config, _MAPPINGS):
        example = "{'configurable': {'thread_id': ...}}"
        raise InvalidArgument(f"a config is a dict such as {example}, not {config!r:.80}")
    known, loose = {}, {}
    for key, value in config.items():
        if key not in _KINDS:
            loose[key] = value
        elif value is not None:
            if not isinstance(value, _KINDS[key]):
                name = "list" if key == "tags" else "dict"
                raise InvalidArgument(f"{key!r} in a config must be a {name}, not {value!r:.80}")
            known[key] = value
    if loose:
        known["configurable"] = {**known.get("configurable", {}), **loose}
    return known


def merged(base: Config, config: Config | None) -> Config:
    config = _checked(config)
    if not base or not config:
        return config or base
    both = {**base, **config}
    for key in base.keys() & config.keys():
        old, new = base[key], config[key]
        if key in ("configurable", "metadata"):
            both[key] = overlaid(old, new)
        elif key in ("tags", "callbacks"):
            if isinstance(old, list | tuple) and isinstance(new, list | tuple):
                both[key] = [*old, *(item for item in new if item not in old)]
            else:
                both[key] = langchain.adapter().joined(old, new)
    return both


def count(config: Config, name: str) -> int | None:
    value = config.get(name)
    if value is not None and (type(value) is not int or value < 1):
        raise InvalidArgument(f"{name} must be a whole number from 1, not {value!r}")
    return value


def limited(settings: Settings, config: Config) -> Settings:
    settings.config = config
    if len(config) > 1 or "configurable" not in config:
        settings.recursion_limit = count(config, "recursion_limit") or settings.recursion_limit
        settings.max_concurrency = count(config, "max_concurrency")
    return settings


def settings_of(config: Config, *, logged: bool) -> Settings:
    settings = limited(Settings(), config)
    if not logged:
        return settings
    address = config.get("configurable") or {}
    thread_id = address.get("thread_id")
    if thread_id is None:
        raise InvalidArgument("a graph with a log needs a thread: pass {'configurable': {'thread_id': ...}}")
    settings.thread_id = checked_thread_id(thread_id)
    if len(address) == 1 and len(config) == 1:
        return settings
    if (request_id := address.get("request_id")) is not None:
        settings.request_id = checked_id(request_id, "request id")
    if "__pregel_task_id" not in address:  # in a node's config, checkpoint_ns is the task and no subgraph
        settings.path = address.get("checkpoint_ns") or ""
    if checkpoint := address.get("checkpoint_id"):
        if not re.fullmatch("[0-9]{1,18}", str(checkpoint)):
            raise NotFound(f"thread {settings.thread_id} has no checkpoint {checkpoint!r}")
        settings.checkpoint = int(checkpoint)
    settings.logged = loggable(config)
    return settings


def restored(thread_id: str, logged: dict[str, Stored]) -> dict[str, Any]:
    """The config with which a run was started, with a `Withheld` for each entry that was not logged."""
    config: dict[str, Any] = thaw({name: value for name, value in logged.items() if name != "context"})
    return config | {"configurable": {**config.get("configurable", {}), "thread_id": thread_id}}
