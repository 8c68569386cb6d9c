"""Python, the command line and HTTP, on SQLite, with a usual input and with one ten times its size."""

import asyncio
import itertools
import time
from contextlib import ExitStack

import foldline
from benchmarks import programs
from benchmarks.harness import new_thread, shown
from benchmarks.serving import command, served

OURS = programs.library("foldline")


def calls(bench, stack, size):
    log = stack.enter_context(foldline.connect(url := bench.url("sqlite")))
    loop = stack.enter_context(asyncio.Runner()).get_loop()
    graph = programs.looping(OURS, programs.Counter, programs.count, size).compile(log)
    config, request = new_thread(), served(bench, stack, url)
    graph.invoke({"n": 0}, config)
    id, numbers = config["configurable"]["thread_id"], itertools.count()
    for n in range(size):
        log.store.put(("notes",), str(n), {"text": f"note number {n}", "even": n % 2 == 0})

    def history():
        assert len(list(graph.get_state_history(config))) == size + 2

    def search():
        assert log.store.search(("notes",), query="number 7")[0].key == "7"

    return {
        "`invoke`, N steps": lambda: graph.invoke({"n": 0}, new_thread()),
        "`ainvoke`, N steps": lambda: loop.run_until_complete(graph.ainvoke({"n": 0}, new_thread())),
        "`get_state` after N steps": lambda: graph.get_state(config),
        "The whole history of N steps": history,
        "`log.audit` of N steps": lambda: log.audit(id),
        "`store.put` among N items": lambda: log.store.put(("other",), str(next(numbers)), {"n": 1}),
        "`store.get` among N items": lambda: log.store.get(("notes",), "7").value,
        "Text search in N items": search,
        "`foldline show`": command(bench, url, "show", id),
        "`foldline audit`": command(bench, url, "audit", id),
        "HTTP: a thread": lambda: request(f"/api/threads/{id}"),
        "HTTP: 100 events of its audit": lambda: request(f"/api/audit/{id}?limit=100"),
    }


async def longest_stall(graph):
    """How late a 1 ms timer is while 16 orders at a time run on its loop."""

    async def caller():
        for _ in range(20):
            await programs.arun_order(OURS, graph)

    work, delays = asyncio.gather(*(caller() for _ in range(16))), []
    while not work.done():
        began = time.perf_counter()
        await asyncio.sleep(0.001)
        delays.append(time.perf_counter() - began - 0.001)
    await work
    return sorted(delays)[len(delays) // 2], max(delays)


def run(bench):
    if not bench.wants("interfaces"):
        return
    bench.table("Call", "N = 100", "N = 1,000")
    with ExitStack() as stack:
        small, large = calls(bench, stack, 100), calls(bench, stack, 1000)
        for name in small:
            bench.row(name, *map(shown, bench.time(small=small[name], large=large[name]).values()))
    bench.table("A 1 ms timer beside 16 async callers", "Late by, median", "At most")
    for nodes in ("sync", "async"):
        with foldline.connect(bench.url("sqlite")) as log:
            graph = programs.order_graph(OURS, async_nodes=nodes == "async").compile(log)
            bench.row(f"With {nodes} nodes", *map(shown, asyncio.run(longest_stall(graph))))
