"""Five recorded calls in a row, beside DBOS, Temporal and Restate.

Foldline commits twice for each call, the intent and the outcome. DBOS and Restate commit only the
outcome, and may repeat a call. Temporal stores each activity before and after its call, like Foldline. Its
local activities are quicker: all five are stored together after the last, so a crash repeats them all.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypedDict

from dbos import DBOS

import foldline
from benchmarks.dbos_peer import configure_dbos
from benchmarks.floors import commits_in, floor, raw_write
from benchmarks.harness import REMOTE, new_thread, shown
from benchmarks.restate_flow import on_restate
from benchmarks.temporal_flow import on_temporal

CALLERS = 16
PEERS = [
    ("DBOS", "sqlite"),
    ("DBOS", "postgresql"),
    ("DBOS", REMOTE),
    ("Temporal", "sqlite"),
    ("Temporal, local activities", "sqlite"),
    ("Restate", "sqlite"),  # it has a log of its own, on the same disk
]
SERVERS = {"Temporal": "temporal", "Temporal, local activities": "temporal", "Restate": "restate-server"}


class Total(TypedDict):
    n: int


@foldline.effect
def add(n):
    return n + 1


def on_foldline(log):
    def five(state):
        return {"n": add(add(add(add(add(state["n"])))))}

    graph = foldline.StateGraph(Total).add_node(five).add_edge(foldline.START, "five").compile(log)

    def run():
        config = new_thread()
        assert graph.invoke({"n": 0}, config) == {"n": 5}
        return config

    return run


def on_dbos(stack, url):
    configure_dbos(stack, url)
    step = DBOS.step(name="add")(add.__wrapped__)

    @DBOS.workflow()
    def five(n):
        return step(step(step(step(step(n)))))

    DBOS.launch()

    def run():
        assert five(0) == 5

    return run


def concurrent(stack, run, callers):
    if callers == 1:
        return run
    pool = stack.enter_context(ThreadPoolExecutor(callers))
    return lambda: list(pool.map(lambda _: run(), range(callers)))


def run(bench):
    bench.table("Five effects in a row", "Log", "Peer", "Foldline", "The peer", "Faster by", "Over the floor")
    for peer, kind in PEERS:
        if peer in SERVERS and not shutil.which(SERVERS[peer]):
            print(f"Skipping {peer}: {SERVERS[peer]} is not on PATH")
            continue
        for callers, work in [(1, "Alone"), (CALLERS, f"{CALLERS} at once")]:
            if not (bench.wants(f"{work} {peer}", kind) and (url := bench.url(kind))):
                continue
            with ExitStack() as stack:
                log = stack.enter_context(foldline.connect(url))
                ours = on_foldline(log)
                contenders = {"ours": concurrent(stack, ours, callers)}
                if callers == 1:
                    contenders["floor"] = floor(
                        raw_write(stack, kind, bench.url(kind)), commits_in(log, ours())
                    )
                if peer == "DBOS":
                    theirs = bench.url(kind) if kind == "sqlite" else bench.database_url(kind)
                    contenders["theirs"] = concurrent(stack, on_dbos(stack, theirs), callers)
                elif peer == "Restate":
                    contenders["theirs"] = concurrent(stack, on_restate(stack, bench.path()), callers)
                else:
                    contenders["theirs"] = on_temporal(stack, bench.path(), callers, "local" in peer)
                times = bench.time(**contenders)
            faster = bench.speedup(
                f"Five effects, {work.lower()}", kind, peer, times["ours"], times["theirs"]
            )
            over = f"{times['ours'] / times['floor']:.2f}x" if callers == 1 else ""
            bench.row(work, kind, peer, shown(times["ours"]), shown(times["theirs"]), faster, over)
