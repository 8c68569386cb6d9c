"""Five recorded calls in a row, beside DBOS, Temporal and Restate.

Foldline commits twice for each call, the intent and the outcome. DBOS and Restate commit once, and
Temporal's local activities are logged together when the workflow task ends, so all three may repeat a call.
"""

import asyncio
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypedDict

from dbos import DBOS
from servers.process import free_port
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import foldline
from benchmarks import temporal_flow
from benchmarks.floors import commits_in, floor, raw_write
from benchmarks.harness import REMOTE, new_thread, shown
from benchmarks.restate_flow import on_restate

CALLERS = 16
PEERS = [
    ("DBOS", "sqlite"),
    ("DBOS", "postgresql"),
    ("DBOS", REMOTE),
    ("Temporal", "sqlite"),
    ("Restate", "sqlite"),  # it has a log of its own, on the same disk
]
SERVERS = {"Temporal": "temporal", "Restate": "restate-server"}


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
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR", "sys_db_pool_size": 20})
    stack.callback(DBOS.destroy, destroy_registry=True)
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


def on_temporal(stack, bench, callers):
    """Its development server on a SQLite file, with local activities, eager start and no sandbox."""
    port = free_port()
    command = ["temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
    pragmas = ["--sqlite-pragma", "journal_mode=wal", "--sqlite-pragma", "synchronous=full"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = stack.enter_context(subprocess.Popen([*command, *pragmas, "-f", str(bench.path())], **quiet))
    stack.callback(server.kill)
    loop = stack.enter_context(asyncio.Runner()).get_loop()

    async def connect():
        for _ in range(100):
            try:
                client = await Client.connect(f"127.0.0.1:{port}")
            except RuntimeError:
                await asyncio.sleep(0.2)
            else:
                parts = {"workflows": [temporal_flow.Five], "activities": [temporal_flow.add]}
                worker = Worker(
                    client, task_queue="bench", workflow_runner=UnsandboxedWorkflowRunner(), **parts
                )
                return client, await worker.__aenter__()
        raise RuntimeError("Temporal's server did not start")

    client, worker = loop.run_until_complete(connect())
    stack.callback(lambda: loop.run_until_complete(worker.shutdown()))

    async def run():
        options = {"task_queue": "bench", "request_eager_start": True}
        runs = (
            client.execute_workflow(temporal_flow.Five.run, 0, id=uuid.uuid4().hex, **options)
            for _ in range(callers)
        )
        assert await asyncio.gather(*runs) == [5] * callers

    return lambda: loop.run_until_complete(run())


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
                    contenders["theirs"] = on_temporal(stack, bench, callers)
                times = bench.time(**contenders)
            faster = bench.speedup(
                f"Five effects, {work.lower()}", kind, peer, times["ours"], times["theirs"]
            )
            over = f"{times['ours'] / times['floor']:.2f}x" if callers == 1 else ""
            bench.row(work, kind, peer, shown(times["ours"]), shown(times["theirs"]), faster, over)
