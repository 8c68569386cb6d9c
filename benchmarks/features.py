"""Each feature through sync and async Python, the command line and HTTP, at a usual size N and at 10 N.

A feature is a generator. It prepares a call, yields it in each form that it has, and checks the output
that it is sent. Only the call is timed.
"""

import asyncio
import itertools
import json
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import urlencode

from msgspec import to_builtins
from stock import sql

import foldline
from benchmarks import feature_graphs as graphs
from benchmarks.harness import new_thread, shown
from benchmarks.serving import command, served
from foldline import Queue, Worker

GRAPHS = graphs.__name__
FEWEST_CALLS = 3


class Forms(NamedTuple):
    sync: Callable
    async_: Callable | None = None
    cli: tuple | None = None  # the command's words
    http: Callable | None = None  # it takes the function that makes a request
    served: str = "jobs"  # the graph that the server has


def both(owner, method, *args, **kwargs):
    return [partial(getattr(owner, name), *args, **kwargs) for name in (method, f"a{method}")]


def route(path, body=None, **options):
    return lambda request: request(path, body, **options)


def invoked(graph, inputs):
    """The new threads' ids."""
    configs = [new_thread() for _ in inputs]
    for input, config in zip(inputs, configs, strict=True):
        with suppress(TimeoutError):
            graph.invoke(input, config)
    return [config["configurable"]["thread_id"] for config in configs]


def worked(log, ids, *served_graphs):
    """Both forms of a worker, until these threads have ended. They give the results."""

    def sync():
        with Worker(*served_graphs):
            return [log.result(id, 60) for id in reversed(ids)]

    async def async_():
        async with Worker(*served_graphs):
            return [await log.aresult(id, 60) for id in reversed(ids)]

    return sync, async_


def sending(log, n):
    graph = graphs.listening(log)
    id = graph.start({"n": 0}, config := new_thread())
    for number in range(n):
        log.signal(id, "add", 1, id=number)
    for total in itertools.count(n):
        assert graph.invoke(None, config)["n"] == total
        http = route(f"/api/threads/{id}/signal", {"name": "add", "value": 1, "id": str(total)})
        words = "signal", id, "add", "1", f"--id={total}"
        yield Forms(*both(log, "signal", id, "add", 1, id=total), words, http)


def receiving(log, n):
    graph = graphs.listening(log)
    while True:
        id = graph.start({"n": 0}, config := new_thread())
        for _ in range(n):
            log.signal(id, "add", 1)
        assert (yield Forms(*both(graph, "invoke", None, config)))["n"] == n


def children(log, n):
    child = graphs.one_node(graphs.add_one, "jobs", log)
    parent = graphs.one_node(graphs.parent_of(child), "parent", log)
    while True:
        id = parent.start({"n": n}, new_thread())
        assert (yield Forms(*worked(log, [id], parent, child))) == [{"n": n}]


def result(log, n):
    rows = [{"sku": f"sku-{number}", "count": number} for number in range(n)]
    [id] = invoked(graphs.one_node(graphs.add_one, "jobs", log), [{"n": 0, "rows": rows}])
    while True:
        got = yield Forms(*both(log, "result", id), ("result", id), route(f"/api/threads/{id}/result"))
        assert got.get("values", got)["rows"] == rows


def results(log, n):
    ids = invoked(graphs.one_node(graphs.add_one, "jobs", log), [{"n": 0}] * n)

    async def async_():
        return [await log.aresult(id) for id in ids]

    def http(request):
        return [request(f"/api/threads/{id}/result?timeout=60")["values"] for id in ids]

    while True:
        assert (yield Forms(lambda: [*map(log.result, ids)], async_, None, http)) == [{"n": 1}] * n


def voting(log, n):
    [id] = invoked(graphs.fanned_out(graphs.vote, "voting", log), [{"n": n}])
    for number, question in enumerate(itertools.cycle(log.thread(id).interrupts)):
        token = log.tokens.create(voter := f"voter-{number}", roles=["finance"])
        yield Forms(
            *both(log, "answer", id, question.id, True, voter, roles=["finance"]),
            ("answer", id, question.id, "yes", "--actor", voter, "--role=finance"),
            route(f"/api/threads/{id}/answer", {"interrupt_id": question.id, "value": True}, token=token),
        )
        assert sum(len(each.approval.votes) for each in log.thread(id).interrupts) == number + 1


def calling(call, log, n):
    sql(log.url, "CREATE TABLE stock (n int)", "INSERT INTO stock VALUES (0)")
    graph = graphs.one_node(graphs.in_a_row(call), "calling", log)
    while True:
        assert (yield Forms(*both(graph, "invoke", {"n": n}, new_thread()))) == {"n": n}


def queued(log, n):
    """A graph with `n` runs in a queue, ten to a key, and their ids."""
    graph, queue = graphs.one_node(graphs.add_one, "jobs", log), Queue("jobs", concurrency=8, per_key=2)
    return graph, [graph.start({"n": 0}, new_thread(), queue=queue, key=k // 10) for k in range(n)]


def starting(log, n):
    (graph, _), limits = queued(log, n), {"name": "jobs", "concurrency": 8}
    for count in itertools.count(n + 1):
        id = (config := new_thread())["configurable"]["thread_id"]
        yield Forms(
            *both(graph, "start", {"n": 0}, config, queue=Queue(**limits)),
            ("start", f"{GRAPHS}:jobs", '{"n": 0}', "--thread", id, "--queue=jobs", "--concurrency=8"),
            route("/api/threads", {"input": {"n": 0}, "thread_id": id, "queue": limits}),
        )
        assert log.counts()["ready"] == count and log.thread(id).queue.name == "jobs"


def listing_queues(log, n):
    queued(log, n)
    while True:
        [queue] = yield Forms(*both(log, "queues"), ("queues",), route("/api/queues"))
        assert queue["queued"] == n


def draining(log, n):
    for total in itertools.count(n, n):
        graph, ids = queued(log, n)
        yield Forms(*worked(log, ids, graph), ("worker", f"{GRAPHS}:jobs", "--once", "--quiet"))
        assert log.counts()["done"] == total


def searching(node, filter, log, n):
    """Half of the threads match."""
    invoked(graphs.one_node(node, "jobs", log), [{"customer": f"c{k % 2}", "n": k % 2} for k in range(2 * n)])
    query = {name: part if isinstance(part, str) else json.dumps(part) for name, part in filter.items()}
    words = "list", "--limit=0", *(f"--{name}={part}" for name, part in query.items())
    page = route(f"/api/threads?limit=1000&{urlencode(query)}")

    async def async_():
        return [thread async for thread in log.athreads(**filter)]

    while True:
        found = yield Forms(lambda: [*log.threads(**filter)], async_, words, lambda ask: page(ask)["threads"])
        assert len(found) == n


def counting(log, n):
    invoked(graphs.one_node(graphs.add_one, "jobs", log), [{"customer": "c1", "n": 0}] * n)
    words, where = ("list", "--count", "--where=customer=c1"), {"customer": "c1"}
    http = route(f"/api/counts?{urlencode({'where': json.dumps(where)})}")
    while True:
        assert (yield Forms(*both(log, "counts", where=where), words, http))["done"] == n


def in_bulk(node, action, given, log, n):
    """The plan and its application. `given` has the name and value of an answer or a signal."""
    graph = graphs.one_node(node, "jobs", log)

    def sync(where):
        return getattr(log.select(where=where), f"plan_{action}")(*given.values()).apply()

    async def async_(where):
        plan = await getattr(await log.aselect(where=where), f"aplan_{action}")(*given.values())
        return await plan.aapply()

    def http(where, request):
        body = {"action": action, "filter": {"where": where}, **given}
        return request(
            "/api/bulk/apply", body | {"targets": request("/api/bulk/plan?limit=1000", body)["targets"]}
        )

    for where in ({"customer": f"c{number}"} for number in itertools.count()):
        ids = invoked(graph, [where] * n)
        words = action, *map(str, given.values()), "--where", json.dumps(where), "--yes"
        report = yield Forms(partial(sync, where), partial(async_, where), words, partial(http, where))
        assert sorted(report["changed"]) == sorted(ids)


def versions(log, n):
    invoked(graphs.second_version(log), [{"n": 0}] * n)
    while True:
        [version] = yield Forms(*both(log, "versions"), ("versions",), route("/api/versions"))
        assert (version["version"], version["threads"]) == (2, n)


def deploying(change, log, n):
    """`hand_back` goes from the second version to the first, and `migrate_state` the other way."""
    codes = {"asking": graphs.one_node(graphs.ask, "asking", log), "migrating": graphs.second_version(log)}
    before, after = reversed(codes) if change == "hand_back" else codes
    name = change.replace("_", "-")
    http = route(f"/api/{name}", {"graph": "asking"})
    while True:
        ids = invoked(codes[before], [{"n": 0}] * n)
        report = yield Forms(*both(foldline, change, codes[after]), (name, f"{GRAPHS}:{after}"), http, after)
        assert sorted(report["changed"]) == sorted(ids)
        log.select(status="waiting").plan_cancel().apply()


ONE = {"name": "count", "value": 1}
FEATURES = [
    ("A signal to a thread that has received N", 90, sending),
    ("Receiving N buffered signals", 100, receiving),
    ("N children with their results", 30, children),
    ("A result of N records", 100, result),
    ("The results of N ended threads, in turn", 20, results),
    ("A vote on one of a thread's N open approvals", 20, voting),
    ("N transactions in a row", 20, partial(calling, graphs.reserve)),
    ("N rate-limited effects in a row", 20, partial(calling, graphs.limited)),
    ("A start behind N queued runs", 300, starting),
    ("Listing the queues, with N runs", 300, listing_queues),
    ("Draining N queued runs", 30, draining),
    ("A search by value, N matches", 100, partial(searching, graphs.add_one, {"where": {"customer": "c1"}})),
    ("A search by range", 100, partial(searching, graphs.add_one, {"where": {"n": {"$gt": 1}}})),
    ("A search by error", 100, partial(searching, graphs.fail, {"error": "slow", "where": {"n": 1}})),
    ("Counting N matches", 100, counting),
    ("A bulk retry of N threads", 20, partial(in_bulk, graphs.fail, "retry", {})),
    ("A bulk cancel", 20, partial(in_bulk, graphs.ask, "cancel", {})),
    ("A bulk answer", 20, partial(in_bulk, graphs.ask, "answer", ONE)),
    ("A bulk signal", 20, partial(in_bulk, graphs.ask, "signal", ONE)),
    ("A bulk erase", 20, partial(in_bulk, graphs.ask, "erase", {})),
    ("The versions of N live threads", 100, versions),
    ("Handing back N threads", 20, partial(deploying, "hand_back")),
    ("Migrating the state of N threads", 20, partial(deploying, "migrate_state")),
]


def measured(bench, url, feature, n):
    """Median seconds for each form, or None. Forms take turns, in which a quick one has several calls."""
    with ExitStack() as stack:
        calls = feature(stack.enter_context(foldline.connect(url)), n)
        loop = stack.enter_context(asyncio.Runner()).get_loop()
        forms = next(calls)
        request = served(bench, stack, url, f"{GRAPHS}:{forms.served}") if forms.http else None

        def cli(words):
            as_json = () if words[0] == "worker" else ("--json",)
            return json.loads(command(bench, url, *words, *as_json)() or "null")

        ways = lambda f: f(), lambda f: loop.run_until_complete(f()), cli, lambda f: f(request)
        times = [[] for _ in ways]
        for _, (index, way) in itertools.product(range(FEWEST_CALLS), enumerate(ways)):
            enough = time.perf_counter() + bench.seconds / 100
            while forms[index] and time.perf_counter() < enough:
                began = time.perf_counter()
                output = way(forms[index])
                times[index].append(time.perf_counter() - began)
                forms = calls.send(to_builtins(output, enc_hook=repr))
        return [statistics.median(each) if each else None for each in times]


def run(bench, kind="sqlite"):
    bench.table("Work, at N / at 10 N", "N", "Sync", "Async", "Command", "HTTP")
    for work, n, feature in FEATURES:
        if bench.wants(work, kind):
            small, large = (measured(bench, bench.url(kind), feature, size) for size in (n, 10 * n))
            cells = (f"{shown(a)} / {shown(b)}" if a else "" for a, b in zip(small, large, strict=True))
            bench.row(work, n, *cells)
