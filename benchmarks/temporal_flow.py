"""Five calls in a row as a Temporal workflow, and the development server that runs it.

To keep that server offline, run the benchmark in a network namespace that has only loopback:

    unshare --net sh -c 'ip link set lo up && python -m benchmarks effects --only Temporal'
"""

import asyncio
import subprocess
import uuid
from datetime import timedelta

from servers.process import free_port
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

SETTINGS = [
    "--sqlite-pragma=journal_mode=wal",  # these two are as in Foldline's SQLite log
    "--sqlite-pragma=synchronous=full",
    "--dynamic-config-value=system.enableActivityEagerExecution=true",
]


@activity.defn
async def add(n: int) -> int:
    return n + 1


@workflow.defn
class Five:
    @workflow.run
    async def run(self, n: int, local: bool) -> int:
        execute = workflow.execute_local_activity if local else workflow.execute_activity
        for _ in range(5):
            n = await execute(add, n, start_to_close_timeout=timedelta(seconds=10))
        return n


def on_temporal(stack, file, callers, local):
    """At its quickest: no sandbox, and tasks go straight to the worker instead of through a task queue."""
    port = free_port()
    command = ["temporal", "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}", *SETTINGS]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    stack.callback(stack.enter_context(subprocess.Popen([*command, f"--db-filename={file}"], **quiet)).kill)
    loop = stack.enter_context(asyncio.Runner()).get_loop()
    client, worker = loop.run_until_complete(_start_worker(port))
    stack.callback(lambda: loop.run_until_complete(worker.shutdown()))
    options = {"args": [0, local], "task_queue": "bench", "request_eager_start": True}

    async def run():
        runs = (client.execute_workflow(Five.run, id=uuid.uuid4().hex, **options) for _ in range(callers))
        assert await asyncio.gather(*runs) == [5] * callers

    return lambda: loop.run_until_complete(run())


async def _start_worker(port):
    for _ in range(100):
        try:
            client = await Client.connect(f"127.0.0.1:{port}")
        except RuntimeError:
            await asyncio.sleep(0.2)
        else:
            parts = {"workflows": [Five], "activities": [add], "workflow_runner": UnsandboxedWorkflowRunner()}
            return client, await Worker(client, task_queue="bench", **parts).__aenter__()
    raise RuntimeError("Temporal's server did not start")
