"""A graph, its nodes, routers and tasks as LangChain runs.

A call that has a callback handler runs a copy of the plan whose actions report themselves.
Any other call runs the plan as it was compiled, and never loads this module.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from foldline._task_config import TRACED, Traced
from foldline.adapters.langchain.runs import ChainRun
from foldline.config import config_of
from foldline.constants import TAG_HIDDEN
from foldline.graph._output_views import OutputView
from foldline.graph._parts import TracePolicy
from foldline.graph._widening import widened
from foldline.kernel.concurrency import finish
from foldline.kernel.driver import Context, Run, Subrun
from foldline.kernel.plan import WHOLE, Action, Node, Plan
from foldline.kernel.values import signature_of
from foldline.runtime import running

Work = Callable[[], Awaitable[Any]]
Report = Callable[[bool, Context, Any, Work], Awaitable[Any]]
"""Takes whether it must block, the task's context and its input; runs the work, and gives its result."""


def _reporting(action: Action, report: Report) -> Action:
    """The action inside `report`."""

    async def run(blocks: bool, function: Callable[..., Any], input: Any) -> Any:
        context = running("a traced function")

        async def work() -> Any:
            result = function(input, **(action.inject(context) if action.inject else {}))
            return result if blocks else await result

        return await report(blocks, context, input, work)

    call, acall = action.call, action.acall
    return Action(
        action.name,
        call and (lambda input: finish(run(True, call, input))),
        acall and partial(run, False, acall),
        action.view,
    )


async def _within(run: ChainRun, blocks: bool, context: Context, work: Work) -> Any:
    """What the work calls becomes a child of the run, and what it raises ends the run."""
    token = TRACED.set(Traced(context.task, run.callbacks))
    try:
        return await work()
    except BaseException as error:
        await run.fail(blocks, error)
        raise
    finally:
        TRACED.reset(token)


def traced_task(action: Action, function: Callable[..., Any]) -> Action:
    """The action of a `@task`, as a child of the run that calls it."""

    async def report(blocks: bool, context: Context, arguments: Any, work: Work) -> Any:
        named = signature_of(function).bind(*arguments[0], **arguments[1]).arguments
        run = await ChainRun.start(blocks, config_of(context), action.name, dict(named))
        result = await _within(run, blocks, context, work)
        run.stream(result)
        await run.end(blocks, result)
        return result

    return _reporting(action, report)


class TracedPlan(Plan):
    """The plan of one call. A node's run stays open until its routers, which are its children, have run."""

    _graph_run: ChainRun

    def __init__(
        self, plan: Plan, config: Mapping[str, Any], policies: Mapping[str, TracePolicy | None]
    ) -> None:
        plan = widened(plan)  # a trace shows each function's whole input
        for name in Plan.__dataclass_fields__:
            setattr(self, name, getattr(plan, name))
        self._config, self._policies = config, policies
        self._routing: dict[str, tuple[ChainRun, Any]] = {}  # by task: the node's run, and its output
        traced = {node.name: self._traced(node) for node in plan.nodes.values()}
        self.nodes = {name: traced[node.name] for name, node in plan.nodes.items()}

    @asynccontextmanager
    async def reported(self, run: Run | Subrun, blocks: bool, input: Any) -> AsyncIterator[None]:
        await self._start(blocks, input)
        try:
            yield
        except BaseException as error:
            await self._end(run, blocks, error)
            raise
        await self._end(run, blocks, None)

    @contextmanager
    def reported_by_worker(self, run: Run) -> Iterator[None]:
        reported = self.reported(run, True, None)
        finish(reported.__aenter__())
        try:
            yield
        except BaseException as error:
            finish(reported.__aexit__(type(error), error, error.__traceback__))
            raise
        run.read_output()
        finish(reported.__aexit__(None, None, None))

    async def _start(self, blocks: bool, input: Any) -> None:
        config = self._config
        thread_id = (config.get("configurable") or {}).get("thread_id")
        metadata = {**({} if thread_id is None else {"thread_id": thread_id}), **config.get("metadata", {})}
        name = config.get("run_name") or self.name
        self._graph_run = await ChainRun.start(
            blocks, {**config, "metadata": metadata}, name, input, run_id=config.get("run_id")
        )

    async def _end(self, run: Run | Subrun, blocks: bool, error: BaseException | None) -> None:
        for task in list(self._routing):
            await self._end_node(blocks, task)
        if error is None:
            await self._graph_run.end(blocks, OutputView(self, run.codec, self.output).values(run.values))
        else:
            await self._graph_run.fail(blocks, error)

    def _traced(self, node: Node) -> Node:
        def reporting(acting: Node) -> Action | None:
            return acting.action and _reporting(acting.action, partial(self._report_node, acting))

        routers = tuple(
            replace(
                router,
                action=_reporting(
                    router.action,
                    partial(self._report_router, router.action.name, router is node.routers[-1]),
                ),
            )
            for router in node.routers
        )
        handler = node.handler and replace(node.handler, action=reporting(node.handler))
        return replace(node, action=reporting(node), routers=routers, handler=handler)

    async def _start_node(self, blocks: bool, context: Context, name: str, input: Any) -> ChainRun:
        await self._end_node(blocks, context.task.id)  # an earlier attempt, whose result was refused
        config = config_of(context) | {"callbacks": self._graph_run.callbacks}
        if self.nodes[context.task.node].action is None:  # START, which only routes
            config["tags"].append(TAG_HIDDEN)
        step = f"graph:step:{config['metadata']['langgraph_step']}"
        return await ChainRun.start(blocks, config, name, input, [step])

    async def _end_node(self, blocks: bool, task: str) -> None:
        if (routing := self._routing.pop(task, None)) is not None:
            run, output = routing
            run.stream(output)
            await run.end(blocks, output)

    async def _report_node(self, node: Node, blocks: bool, context: Context, input: Any, work: Work) -> Any:
        policy = self._policies.get(node.name) or TracePolicy()
        shown = policy.process_inputs(input) if policy.process_inputs else input
        run = await self._start_node(blocks, context, node.name, shown)
        output = result = await _within(run, blocks, context, work)
        if self.bare not in (None, WHOLE) and isinstance(result, dict):  # an entrypoint
            output = result[self.bare]
        shown = policy.process_outputs(output) if policy.process_outputs else output
        self._routing[context.task.id] = run, shown
        if not node.routers:
            await self._end_node(blocks, context.task.id)
        return result

    async def _report_router(
        self, name: str, last: bool, blocks: bool, context: Context, input: Any, work: Work
    ) -> Any:
        task = context.task
        if task.id not in self._routing:  # START, or a node that ran in an earlier call
            self._routing[task.id] = await self._start_node(blocks, context, task.node, input), input
        node_run = self._routing[task.id][0]
        run = await ChainRun.start(
            blocks, config_of(context) | {"callbacks": node_run.callbacks}, name, input
        )
        try:
            chosen = await _within(run, blocks, context, work)
        except BaseException as error:
            self._routing.pop(task.id, None)
            await node_run.fail(blocks, error)
            raise
        await run.end(blocks, chosen)
        if last:
            await self._end_node(blocks, task.id)
        return chosen
