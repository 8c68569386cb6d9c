"""Generated graphs that ask about rows and pay them, each with the releases that later replace it.

Code is written once, as coroutines. A sync release drives them to their end without an event loop.
"""

import asyncio
import operator
import random
import threading
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypedDict

from greenlet import getcurrent

import foldline
from foldline import END, START, Send, StateGraph, effect, effect_key, task
from simulation.programs import RETRY, Flaky

LAYERS = ["task", "task", "task of an object", "task method", "subgraph", "subgraph", "unlogged", "stateful"]
ASKS = [None, None, "unnamed", "unnamed", "named", "keyed"]
DEPLOYS = [
    *["rename tasks", "move", "move", "rename effects", "rename the class"],
    *["reword", "rename the question", "add a question"],
]


class State(TypedDict, total=False):
    rows: list
    fee: int
    note: int
    stage: int
    item: dict
    seen: Annotated[list, operator.add]


class Work(TypedDict, total=False):
    item: dict
    result: Any


class Refusal(Exception):
    """The base of each release's own class for a declined charge."""


class Row:
    """Like a row of an ORM, it cannot be logged."""

    def __init__(self, item):
        self.item, self.session = item, threading.Lock()


@dataclass(frozen=True)
class Stage:
    """A node that goes through rows. For each it may ask, and then it pays."""

    source: str  # "table", which is read each time the node runs, or "state"
    spread: str  # "in turn", "at once" or "sends"
    layers: tuple[str, ...]  # the tasks and subgraphs around the work on a row, outermost first
    asks: str | None
    falls_back: str | None  # to a second provider, "inside" or "outside" the layers, when the first declines
    nonce: bool  # its calls carry a `uuid4()`
    ending: str | None  # what makes the node run again: "ask", "sleep" or "fail"


@dataclass(frozen=True)
class Spec:
    stages: tuple[Stage, ...]
    asynchronous: bool
    reconciles: bool
    retries: bool
    renamed: tuple[str, ...] = ()  # the deploys that led to it

    def name(self, name, deploy):
        return name + "_new" * self.renamed.count(deploy)


def _world():
    return getcurrent().process.world


class Program:
    def __init__(self, number):
        chance = self._random = random.Random(f"changing program {number}")
        asynchronous = chance.random() < 0.4
        stages = tuple(self._stage(asynchronous) for _ in range(chance.choice([1, 1, 1, 2])))
        self.specs = [Spec(stages, asynchronous, chance.random() < 0.4, chance.random() < 0.5)]
        for _ in range(2):
            self.specs.append(self._deployed(self.specs[-1]))
        self.rows = list(chance.choice(["AB", "AB", "AB", "ABC", "AAB"]))
        self._number, self._releases, self._classes = number, {}, {}

    def release(self, number):
        if number not in self._releases:
            spec = self.specs[number]
            self._releases[number] = Release(spec, self._class(spec.name("Declined", "rename the class")))
        return self._releases[number]

    def _class(self, name):
        """Each has its own module, since the search for a stored class sees all of this interpreter's."""
        if name not in self._classes:
            self._classes[name] = type(name, (Refusal,), {"__module__": f"program_{self._number}_{name}"})
        return self._classes[name]

    def _stage(self, asynchronous):
        choice = self._random.choice
        spread = choice(["in turn", "in turn", "at once", "sends"])
        source, ending = choice(["table", "table", "state"]), choice(["ask", "ask", "sleep", "fail", None])
        layers = self._layers(spread, asynchronous)
        falls_back, nonce = choice([None] * 5 + ["inside", "outside"]), self._random.random() < 0.15
        return Stage(source, spread, layers, choice(ASKS), falls_back, nonce, ending)

    def _layers(self, spread, asynchronous):
        kinds = [kind for kind in LAYERS if kind != "stateful" or spread == "in turn"]
        layers = self._random.choices(kinds, k=self._random.choice([0, 1, 1, 1, 2]))
        if spread == "at once" and not asynchronous and not (layers and layers[0].startswith("task")):
            layers = ["task", *layers[:1]]
        return tuple(layers)

    def _deployed(self, spec):
        deploy, stages = self._random.choice(DEPLOYS), spec.stages
        if deploy == "move":
            stages = tuple(replace(s, layers=self._layers(s.spread, spec.asynchronous)) for s in stages)
        return replace(spec, stages=stages, renamed=(*spec.renamed, deploy))


class Release:
    """One version of the code."""

    def __init__(self, spec, declined):
        self.spec = spec
        self.declined = declined
        self.effects = [self._effect("first_provider"), self._effect("second_provider")]
        builder, last = StateGraph(State), START
        for index, stage in enumerate(spec.stages):
            last = self._add(builder, last, index, stage)
        self.graph = builder.add_edge(last, END).compile(name="program")

    def _native(self, body):
        def run(*args):
            try:
                body(*args).send(None)
            except StopIteration as end:
                return end.value
            raise AssertionError("sync code suspended")

        async def arun(*args):
            return await body(*args)

        return arun if self.spec.asynchronous else run

    async def _value(self, started):
        """Of a call that a sync release has made already, and an async one has yet to await."""
        return await started if self.spec.asynchronous else started

    async def _result(self, future):
        return await future if self.spec.asynchronous else future.result()

    async def _lag(self):
        clock = _world().clock
        delay = clock.random.random() * 0.02
        await asyncio.sleep(delay) if self.spec.asynchronous else clock.sleep(delay)

    def _effect(self, name):
        async def charge(site, row, amount, nonce=None):
            declines = name == "first_provider" and self.spec.stages[site].falls_back
            receipt = _world().provider.charge(effect_key(), site, row, amount, declines)
            await self._lag()
            if receipt is None:
                raise self.declined(row)
            return receipt

        async def refund(receipt, *args):
            return _world().provider.refund(effect_key(), receipt)

        async def find(*args):
            return _world().provider.find(effect_key())

        reconciled = {"timeout": 1, "settle": 1.5, "reconcile": self._native(find)}
        retry = foldline.RetryPolicy(max_attempts=30, retry_on=(), initial_interval=0.05, max_interval=0.2)
        return effect(
            self._native(charge),
            name=self.spec.name(name, "rename effects"),
            fails_on=self.declined,
            compensate=self._native(refund),
            **(reconciled | {"retry": retry} if self.spec.reconciles else {}),
        )

    def _ask(self, style, about):
        value = about | {"text": self.spec.name(about["text"], "reword")}
        name = self.spec.name("approval", "rename the question") if style == "named" else None
        if style == "keyed":
            answer = foldline.interrupt(value | {"at": _world().clock.now()}, key=repr(value))
        else:
            answer = foldline.interrupt(value, name=name)
        _world().witness.heard(value | {"name": name}, answer)
        return answer["approved"]

    async def _settle(self, stage, item):
        """The work on one row."""
        if stage.spread == "at once":
            await self._lag()
        if "add a question" in self.spec.renamed:
            self._ask("unnamed", item | {"text": "legal?"})
        if stage.asks and not self._ask(stage.asks, item | {"text": "pay?"}):
            return {"item": item, "receipt": None}
        nonce = foldline.uuid4() if stage.nonce else None
        return await self._or_else(stage, "inside", item, self._pay(self.effects[0], item, nonce))

    async def _pay(self, provider, item, nonce=None):
        receipt = await self._value(provider(item["site"], item["row"], item["amount"], nonce))
        return _world().witness.received(item, {"item": item, "receipt": receipt})

    async def _or_else(self, stage, place, item, payment):
        try:
            return _world().witness.received(item, await payment)
        except self.declined:
            if stage.falls_back != place:
                raise
            return await self._pay(self.effects[1], item)

    def _layer(self, kind, depth, work):
        """Gives a function that starts the work on an item, and one that waits for what that returned."""
        name = self.spec.name(f"layer{depth}", "rename tasks")
        if kind.startswith("task"):
            of_item = kind == "task"
            made = task(self._native(work if of_item else lambda row: work(row.item)), name=name)
            row = type("Row", (Row,), {"settle": made})
            starts = {"task": made, "task method": lambda item: row(item).settle()}
            return starts.get(kind, lambda item: made(Row(item))), self._result

        async def node(state):
            return {"result": await work(state["item"])}

        async def call(item):
            invoke = graph.ainvoke if self.spec.asynchronous else graph.invoke
            return (await self._value(invoke({"item": item})))["result"]

        builder = StateGraph(Work).add_node("work", self._native(node)).add_edge(START, "work")
        graph = builder.compile({"stateful": True, "unlogged": False}.get(kind), name=name)
        return call, _awaited

    def _through_layers(self, stage):
        start, wait = (lambda item: self._settle(stage, item)), _awaited
        for depth, kind in reversed(list(enumerate(stage.layers))):
            start, wait = self._layer(kind, depth, _checked(start, wait))
        return start, wait

    def _add(self, builder, after, index, stage):
        start, wait = self._through_layers(stage)
        # Nothing but their order tells calls apart whose arguments cannot be logged.
        keeps_order = stage.layers[:1] in (("task of an object",), ("task method",))

        def items(state):
            rows = _world().query() if stage.source == "table" else state["rows"]
            return [
                {"site": index, "row": row, "amount": amount, "fee": state["fee"]} for row, amount in rows
            ]

        def finished(item, started):
            return self._or_else(stage, "outside", item, wait(started))

        async def late(item):
            if not keeps_order:
                await self._lag()
            return await finished(item, start(item))

        async def node(state):
            mine = [state["item"]] if stage.spread == "sends" else items(state)
            if stage.spread != "at once":
                results = [await finished(item, start(item)) for item in mine]
            elif self.spec.asynchronous:
                results = await asyncio.gather(*map(late, mine))
            else:
                futures = [(item, start(item)) for item in mine]
                results = [await finished(item, future) for item, future in futures]
            self._end(stage, {"site": index, "row": state.get("item", {}).get("row"), "text": "close?"})
            return {"seen": list(results)}

        load, name = f"load{index}", f"rows{index}"
        builder.add_node(load, self._native(_writing({"stage": index}))).add_edge(after, load)
        builder.add_node(name, self._native(node), retry_policy=RETRY if self.spec.retries else None)
        if stage.spread == "sends":
            builder.add_conditional_edges(load, lambda state: [Send(name, {"item": x}) for x in items(state)])
        else:
            builder.add_edge(load, name)
        return name

    def _end(self, stage, about):
        if stage.ending == "ask":
            self._ask("unnamed", about)
        elif stage.ending == "sleep":
            foldline.sleep(0.05)
        elif stage.ending == "fail" and repr(about) not in _world().failed:
            _world().failed.add(repr(about))
            raise Flaky(about["text"])


async def _awaited(coroutine):
    return await coroutine


def _checked(start, wait):
    async def work(item):
        return _world().witness.received(item, await wait(start(item)))

    return work


def _writing(update):
    async def node(state):
        return update

    return node
