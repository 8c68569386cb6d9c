import asyncio
import sys

import pytest
from langgraph.cache.memory import InMemoryCache as PeerCache

from foldline.cache import memory
from foldline.cache.memory import InMemoryCache

A, B, C = (("n",), "a"), (("n", "below"), "b"), (("other",), "c")


@pytest.fixture
def wait(monkeypatch):
    waited = []
    monkeypatch.setattr(memory, "monotonic", lambda: sum(waited))
    return waited.append


def test_langgraph_gives_the_same_answers():
    async def run(cache):
        await cache.aset({A: ([1], None), B: (None, 60), C: ("gone", 0)})
        seen = [await cache.aget([A, B, C]), cache.get([])]
        await cache.aclear([("n",)])
        seen.append(cache.get([A, B]))
        cache.clear()
        return [*seen, cache.get([B])]

    assert (
        asyncio.run(run(InMemoryCache()))
        == asyncio.run(run(PeerCache()))
        == [{A: [1], B: None}, {}, {B: None}, {}]
    )


def test_a_value_is_an_exact_copy():
    cache, value = InMemoryCache(), {"pair": (1, 2), "items": []}
    cache.set({A: (value, None)})
    value["items"].append(1)
    cache.get([A])[A]["items"].append(2)
    assert cache.get([A]) == {A: {"pair": (1, 2), "items": []}}


def test_an_expired_value_is_freed_though_nobody_asks_for_it(wait):
    cache, text = InMemoryCache(), "x" * 1000 + str(id(wait))
    references = sys.getrefcount(text)
    cache.set({A: (text, 10), B: (1, 10)})
    cache.set({B: (2, 30)})
    assert sys.getrefcount(text) == references + 1
    wait(11)
    assert cache.get([B]) == {B: 2}
    assert sys.getrefcount(text) == references
