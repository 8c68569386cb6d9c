"""Generated graphs. Unless it has an any-of join, what a program ends with does not depend on timing."""

import asyncio
import operator
import random
from typing import Annotated, TypedDict

from greenlet import getcurrent

import foldline
from foldline import END, START, Abort, RetryPolicy, Send, StateGraph
from foldline.func import task
from foldline.kernel.concurrency.executor import finish
from simulation.provider import EFFECTS, KINDS, Declined

RETRY = RetryPolicy(initial_interval=0.01, max_interval=0.1, max_attempts=8, retry_on=Exception)


class State(TypedDict, total=False):
    request_id: str
    where: str
    note: str
    seen: Annotated[list, operator.add]


class Flaky(Exception):
    pass


def _world():
    return getcurrent().process.world


class Acts:
    """What nodes are made of. Each act is written once, as a coroutine that a blocking node finishes."""

    def __init__(self, asynchronous):
        self.asynchronous = asynchronous

    async def _made(self, kind, tag, nonce=None):
        result = EFFECTS[kind, self.asynchronous](tag, nonce)
        return await result if self.asynchronous else result

    async def call(self, here, kind, ending=""):
        """Keyed calls are shared by all runs of all threads."""
        tag = f"shared {kind}" if kind.startswith("keyed") else f"{here} {kind}"
        return await self._made(kind, tag + ending)

    async def declined_once(self, here, kind):
        return await self.call(here, kind, " once")

    async def fall_back(self, here, kind):
        try:
            return await self.call(here, kind, " never")
        except Declined:
            return await self.call(here, kind)

    async def twice(self, here, kind):
        return [await self.call(here, kind, "" if "keyed" in kind else " twice") for _ in range(2)]

    async def with_recorded_values(self, here, kind):
        return await self._made("plain", f"{here} plain", (foldline.uuid4(), foldline.now()))

    async def swallow(self, here, kind):
        try:
            return await self.call(here, kind)
        except foldline.EffectConflict:
            raise
        except BaseException as error:
            if type(error).__name__ != "Halt":
                raise
            return "swallowed"

    def _several(self, here, kind):
        return [self.declined_once(f"{here}a", kind), self.call(f"{here}b", kind), self.call(here, "timed")]

    async def gather(self, here, kind):
        return await asyncio.gather(*self._several(here, kind))

    async def task_group(self, here, kind):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in self._several(here, kind)]
        return [task.result() for task in tasks]

    async def tasks(self, here, kind):
        """Two @tasks at once. Each pauses before its call."""
        work = _async_task if self.asynchronous else _blocking_task
        futures = [work(f"{here}{act}", act, kind) for act in ("ask", "sleep")]
        return [await future if self.asynchronous else future.result() for future in futures]

    async def ask(self, here, kind, **deadline):
        answer = foldline.interrupt(here, name="question", choices=["yes", "no"], **deadline)
        _world().witness.heard(here, answer)
        return f"answered {here}"

    async def ask_in_time(self, here, kind):
        return await self.ask(here, kind, timeout=0.1, default="nobody")

    async def sleep(self, here, kind):
        foldline.sleep(0.05)

    async def fail_once(self, here, kind):
        if here not in _world().failed:
            _world().failed.add(here)
            raise Flaky(here)

    async def fail(self, here, kind):
        raise Flaky(here)

    async def abort(self, here, kind):
        raise Abort("on purpose")

    async def subgraph(self, here, graph):
        input = {"where": here}
        return (await graph.ainvoke(input) if self.asynchronous else graph.invoke(input))["seen"]


async def _task(acts, here, act, kind):
    return [await getattr(acts, act)(here, kind), await acts.call(here, kind)]


@task
def _blocking_task(*args):
    return finish(_task(Acts(False), *args))


@task
async def _async_task(*args):
    return await _task(Acts(True), *args)


_ACTS = [
    *["call"] * 5,
    *["declined_once", "fall_back", "twice", "with_recorded_values", "swallow"],
    *["ask", "ask", "ask_in_time", "ask_in_time", "sleep", "fail_once", "tasks"],
]
_CONCURRENT_ACTS = ["gather", "gather", "task_group"]
_STAGES = ["single", "single", "branches", "branches", "loop", "fan_out", "nested", "routed", "race"]


class Program:
    def __init__(self, seed):
        self._random = random.Random(f"program {seed}")
        self.asynchronous = self._random.random() < 0.3
        self.outline = []
        self.stops_within = False  # at a breakpoint of a subgraph
        self.races = False  # then how it ends does depend on timing
        self._may_abort = self._random.random() < 0.2
        self.threads = ["a", "b"][: self._random.choice([1, 1, 1, 2])]
        self.requests = self._random.choice([1, 1, 1, 1, 1, 2])
        self.graph = self._graph(nested=False)

    def _graph(self, nested):
        builder, last = StateGraph(State), [START]
        for _ in range(self._random.choice([1, 1, 1, 2] if nested else [1, 1, 1, 1, 2, 2, 3])):
            stage = self._random.choice([stage for stage in _STAGES if not (nested and stage == "nested")])
            self.outline.append(stage)
            last = getattr(self, f"_{stage}")(builder, last)
        builder.add_edge(last, END) if len(last) > 1 else builder.add_edge(last[0], END)
        stops = last[:1] if self._random.random() < 0.1 else None
        self.stops_within |= bool(nested and stops)
        return builder.compile(name="inner" if nested else "program", interrupt_before=stops)

    # Each stage follows the nodes `after`, and gives its own last nodes.

    def _single(self, builder, after):
        return [self._following(builder, after)]

    def _branches(self, builder, after):
        long = self._following(builder, after)
        if self._random.random() < 0.3:
            long = self._following(builder, [long])
        other = self._nested(builder, after) if self._may_nest() else self._single(builder, after)
        return [long, *other]

    def _race(self, builder, after):
        self.races = True
        rivals = [self._following(builder, after) for _ in range(2)]
        target = self._node(builder)
        builder.add_edge(rivals, target, any=True)
        return [target]

    def _loop(self, builder, after):
        name = self._following(builder, after)
        exit = self._node(builder, [])

        def again(state):
            return name if sum(entry[0] == name for entry in state["seen"]) % 2 else exit

        builder.add_conditional_edges(name, again)
        return [exit]

    def _fan_out(self, builder, after):
        source, target = self._following(builder, after, []), self._node(builder)

        def sends(state):
            where = f"{state['where']}/{len(state['seen'])}"
            return [Send(target, {"where": f"{where}.{index}", "seen": []}) for index in range(2)]

        builder.add_conditional_edges(source, sends)
        return [target]

    def _nested(self, builder, after):
        self._nesting = True
        acts = [("subgraph", self._graph(nested=True))]
        self._nesting = False
        return [self._following(builder, after, self._acts(0, 1) + acts + self._acts(0, 1))]

    _nesting = False

    def _may_nest(self):
        return not self._nesting and self._random.random() < 0.2

    def _routed(self, builder, after):
        source, target = self._following(builder, after), self._node(builder, [])
        acts = self._acts(1, 1)
        self.outline.append(f"  router: {acts}")
        builder.add_conditional_edges(source, self._function(f"{source}-router", acts, lambda seen: target))
        return [target]

    def _following(self, builder, after, acts=None):
        name = self._node(builder, acts)
        builder.add_edge(after if len(after) > 1 else after[0], name)
        return name

    def _acts(self, least, most):
        choice = self._random.choice
        acts = _ACTS + _CONCURRENT_ACTS * self.asynchronous
        return [(choice(acts), choice(KINDS)) for _ in range(self._random.randint(least, most))]

    def _node(self, builder, acts=None):
        name, chance = f"n{len(self.outline)}", self._random.random
        options = {"retry_policy": RETRY} if chance() < 0.7 else {}
        if acts is None:
            acts = self._acts(1, 2)
            if self._may_abort and chance() < 0.4:
                ending = self._random.choice(["abort", "fail"])
                options = {"on_failure": "compensate"} if ending == "fail" else options
                acts.append((ending, None))
            elif chance() < 0.1:
                acts = [("call", self._random.choice(KINDS[:7])), ("fail", None)]
                options = {"error_handler": self._handler(builder, name)}
        if acts and "retry_policy" in options and chance() < 0.2:
            options["timeout"] = 0.8
        self.outline.append(f"  {name}: {[(act, getattr(on, 'name', on)) for act, on in acts]} {[*options]}")
        builder.add_node(name, self._function(name, acts, lambda seen: {"seen": seen}), **options)
        return name

    def _handler(self, builder, name):
        acts = self._acts(1, 1)
        self.outline.append(f"  handler: {acts}")
        return self._function(f"{name}-handler", acts, lambda seen: {"seen": seen})

    def _function(self, name, acts, returns):
        performer = Acts(self.asynchronous)

        async def perform(state):
            here = f"{state['where']}/{name}.{len(state['seen'])}"
            results = [await getattr(performer, act)(f"{here}#{i}", on) for i, (act, on) in enumerate(acts)]
            return returns([(name, results)])

        return perform if self.asynchronous else lambda state: finish(perform(state))
