"""A busy shop for the dashboard: a day of orders, run for real under a clock that is set back."""

import contextlib
import heapq
import itertools
import random
import threading
from collections.abc import Iterator
from pathlib import Path

from foldline.demo import log_url
from foldline.demo.client import CardDeclined, Undeliverable
from foldline.demo.orders import SEARCH, Order, builder
from foldline.demo.provider import Provider
from foldline.demo.samples import run_samples
from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.concurrency import Clock
from foldline.kernel.control import Command
from foldline.kernel.errors import EffectInDoubt
from foldline.log import connect

_ORDERS = 140
_MINUTE = 60_000_000
_DAY = 24 * 60 * _MINUTE
_CUSTOMERS = (
    *("王小明", "陈静", "深圳市远航科技有限公司", "杭州西湖茶业", "Amara Okafor", "Jonas Müller"),
    *("Northwind <Labs> & Co.", "Sofía Reyes", "佐藤 花子", "Priya Nair"),
)
_SMALL = (
    ("机械键盘", 690),
    ("Desk lamp", 240),
    ("龙井茶礼盒", 1280),
    ('27" monitor', 2300),
    ("Office chair", 3400),
)
_LARGE = (
    ("服务器机柜", 18500),
    ("Laser cutter", 12000),
    ("年度软件许可", 46000),
    ("Espresso machine", 15800),
)
_VERDICTS = (
    ("approved", "li", "预算已核对"),
    ("approved", "maria", "Known customer"),
    ("approved", "张伟", "同意，加急处理"),
    ("approved", "maria", None),
    ("rejected", "li", "Over this quarter's budget"),
)


class _Past(Clock):
    """A clock set to a past time. It advances a little at each reading, so steps have durations."""

    def __init__(self, chance: random.Random) -> None:
        self.at, self._chance = 0, chance

    def now(self) -> int:
        self.at += self._chance.randrange(2_000, 60_000)
        return self.at

    def sleep(self, seconds: float) -> None:
        self.at += int(seconds * 1e6)


@contextlib.contextmanager
def sample_shop(
    folder: Path, *, busy: bool = False, provider: Provider | None = None
) -> Iterator[CompiledStateGraph]:
    """The orders graph on a filled log in `folder`. If `busy`, a worker runs and new orders keep coming."""
    with contextlib.ExitStack() as stack:
        provider = provider or stack.enter_context(Provider())
        log = stack.enter_context(connect(log_url(folder)))
        graph = builder.compile(checkpointer=log, name="orders", search=SEARCH)
        chance = random.Random(7)
        orders = _orders(provider, chance)
        _fill(graph, orders, chance)
        samples = run_samples(log)
        if busy:
            from foldline.worker import Worker

            stack.enter_context(Worker(graph, *samples))
            closed = threading.Event()
            seller = threading.Thread(target=_keep_selling, args=(graph, orders, closed), daemon=True)
            seller.start()
            stack.callback(seller.join)
            stack.callback(closed.set)
        yield graph


def _orders(provider: Provider, chance: random.Random) -> Iterator[Order]:
    """Endless orders. A fixed share of them is set up to fail at the provider."""
    for number in itertools.count(1):
        id = f"req-{2000 + number}"
        item, price = chance.choice(_LARGE if number % 4 == 0 else _SMALL)
        if number % 46 == 41:
            provider.outages.add(f"{id}:pay")
        elif number % 34 == 27:
            provider.declines.add(f"{id}:pay")
        elif number % 22 == 13:
            provider.bounces.add(f"{id}:notify")
        amount = price * chance.choice((1, 1, 2))
        yield {"request_id": id, "customer": chance.choice(_CUSTOMERS), "item": item, "amount": amount}


def _fill(graph: CompiledStateGraph, orders: Iterator[Order], chance: random.Random) -> None:
    present, past = graph.event_store.clock, _Past(chance)
    end = present.now() - _MINUTE
    times = sorted(end - int(_DAY * chance.triangular(0, 1, 0.15)) for _ in range(_ORDERS))
    agenda: list[tuple[int, str, object]] = [
        (at, order["request_id"], order) for at, order in zip(times, orders, strict=False)
    ]
    graph.event_store.clock = past
    try:
        while agenda and agenda[0][0] < end:
            past.at, id, input = heapq.heappop(agenda)
            with contextlib.suppress(CardDeclined, EffectInDoubt, Undeliverable):
                output = graph.invoke(input, {"configurable": {"thread_id": id}})
                answered = 0.95 if past.at < end - _DAY // 2 else 0.35
                if "__interrupt__" in output and chance.random() < answered:
                    verdict, actor, comment = chance.choice(_VERDICTS)
                    resume = {output["__interrupt__"][0].id: verdict}
                    later = past.at + int(chance.expovariate(1 / (45 * _MINUTE)))
                    heapq.heappush(agenda, (later, id, Command(resume=resume, actor=actor, comment=comment)))
    finally:
        graph.event_store.clock = present


def _keep_selling(graph: CompiledStateGraph, orders: Iterator[Order], closed: threading.Event) -> None:
    for order in orders:
        graph.start(order, {"configurable": {"thread_id": order["request_id"]}})
        if closed.wait(random.uniform(2, 6)):
            return
