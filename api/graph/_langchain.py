"""The link to LangChain. It is made only in a program that has imported LangChain itself."""

import functools
import sys
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

from foldline._task_config import TASK_ID, TRACED, runnable_config
from foldline.config import config_of
from foldline.graph._widening import current_plan
from foldline.kernel.concurrency import Executor
from foldline.kernel.driver import CURRENT, EFFECT_KEY, Run, Settings, Subrun
from foldline.kernel.plan import Plan

_NOTHING = nullcontext()
_ADDRESS = frozenset({"thread_id", "request_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map"})
_LANGCHAINS_LIMIT = 25


@functools.cache
def adapter() -> Any:
    return import_module("foldline.adapters.langchain.callbacks")


@functools.cache
def _runs() -> Any:
    return import_module("foldline.adapters.langchain.runs")


def inherited(own: Mapping[str, Any]) -> dict[str, Any]:
    """What a graph with this config takes over from the runnable, tool or traced node that calls it."""
    if "langchain_core" not in sys.modules:
        return {}
    if (outer := runnable_config()) is None:
        return {"callbacks": traced.callbacks} if (traced := TRACED.get()) else {}
    config = {
        key: outer[key] for key in ("callbacks", "tags", "metadata", "max_concurrency") if outer.get(key)
    }
    if outer.get("recursion_limit", _LANGCHAINS_LIMIT) != _LANGCHAINS_LIMIT:  # else it was only filled in
        config["recursion_limit"] = outer["recursion_limit"]
    entries = outer.get("configurable") or {}
    if "thread_id" not in (own.get("configurable") or ()):
        taken = _ADDRESS if TASK_ID in entries else ()  # a node's thread is in use
        config["configurable"] = {key: value for key, value in entries.items() if key not in taken}
    return config


def plan_for(graph: Any, settings: Settings, own: Mapping[str, Any]) -> Plan:
    """The graph's plan, or one that reports its runs if any callback handler would hear of them.

    `own` is the config of this call, without that of a parent graph.
    """
    plan = current_plan(graph)
    callbacks = settings.config.get("callbacks")
    if callbacks is None and "langchain_core" not in sys.modules:
        return plan
    if not _runs().is_observed(callbacks):
        if callbacks:
            settings.config = {**settings.config, "callbacks": _runs().with_parent(callbacks)}
        return plan
    from foldline.graph._tracing import TracedPlan

    config = {**settings.config, "run_id": own.get("run_id"), "run_name": own.get("run_name")}
    return TracedPlan(plan, config, {name: node.trace_policy for name, node in graph.builder.nodes.items()})


def reported(run: Run | Subrun, executor: Executor, input: Any) -> AbstractAsyncContextManager[object]:
    """Surrounds a run whose plan came from `plan_for`."""
    plan: Any = run.loop.plan
    return _NOTHING if type(plan) is Plan else plan.reported(run, executor.blocks, input)


def executed(run: Run | Subrun, executor: Executor, input: Any) -> Awaitable[None]:
    """Executes the run inside `reported` and `config_in_reach`, or directly if LangChain is not loaded."""
    return _executed(run, executor, input) if "langchain_core" in sys.modules else run.execute()


async def _executed(run: Run | Subrun, executor: Executor, input: Any) -> None:
    async with reported(run, executor, input):
        with config_in_reach():
            await run.execute()


def config_in_reach() -> AbstractContextManager[object]:
    """Within this, a model or tool that a node calls finds the node's config without being handed it."""
    return adapter().Ambient(_task_config) if "langchain_core" in sys.modules else _NOTHING


def around_run(kind: str, name: str, subject: Any) -> AbstractContextManager[object]:
    """The wrapper that does the same for a worker's run."""
    return _around_graph(subject) if kind == "graph" else _NOTHING


@contextmanager
def _around_graph(run: Run) -> Iterator[None]:
    plan: Any = run.loop.plan
    with _NOTHING if type(plan) is Plan else plan.reported_by_worker(run), config_in_reach():
        yield


def _task_config() -> dict[str, Any]:
    context = CURRENT.get()
    if context is None:
        return {}
    in_effect = EFFECT_KEY.get() is not None
    if context.config is not None and not in_effect:
        return context.config
    config = config_of(context)
    config["callbacks"] = config["callbacks"] or _runs().with_parent(None)
    if not in_effect:  # LangChain looks several times for each call, and copies what it takes
        context.config = config
    return config
