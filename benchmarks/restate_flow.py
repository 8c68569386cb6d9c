"""Five recorded calls in a row as a Restate service, and the server that runs it.

The server asks GitHub for its latest release when it starts, even with telemetry off. To keep it
offline, run the benchmark in a network namespace that has only loopback:

    unshare --net sh -c 'ip link set lo up && python -m benchmarks effects --only Restate'
"""

import asyncio
import http.client
import json
import os
import subprocess
import threading
import time

import restate
from hypercorn.asyncio import serve
from hypercorn.config import Config
from servers.process import free_port

service = restate.Service("Five")


async def add(n):
    return n + 1


@service.handler()
async def run(context: restate.Context, n: int) -> int:
    for _ in range(5):
        n = await context.run_typed("add", add, n=n)
    return n


def on_restate(stack, folder):
    """One node on loopback, with telemetry off. By default it syncs its log before it acknowledges."""
    ingress, admin, endpoint = free_port(), free_port(), free_port()
    settings = {
        "DISABLE_TELEMETRY": "true",
        "BASE_DIR": str(folder),
        "LISTEN_MODE": "tcp",
        "BIND_IP": "127.0.0.1",
        "ADVERTISED_HOST": "127.0.0.1",
        "BIND_ADDRESS": f"127.0.0.1:{free_port()}",
        "INGRESS__BIND_ADDRESS": f"127.0.0.1:{ingress}",
        "ADMIN__BIND_ADDRESS": f"127.0.0.1:{admin}",
        "DEFAULT_NUM_PARTITIONS": "1",  # so that concurrent calls share their syncs
    }
    environment = os.environ | {f"RESTATE_{name}": value for name, value in settings.items()}
    _serve_in_background(stack, endpoint)
    server = subprocess.Popen(["restate-server"], env=environment, stdout=subprocess.DEVNULL)
    stack.enter_context(server)
    stack.callback(server.terminate)
    _once_up(lambda: _post(_connection(admin), "/deployments", {"uri": f"http://127.0.0.1:{endpoint}"}))
    _once_up(lambda: _post(_connection(ingress), "/Five/run", 0))
    caller = threading.local()

    def call():
        if not hasattr(caller, "connection"):
            caller.connection = _connection(ingress)
            stack.callback(caller.connection.close)
        assert _post(caller.connection, "/Five/run", 0) == 5

    return call


def _serve_in_background(stack, port):
    config = Config.from_mapping(bind=[f"127.0.0.1:{port}"], loglevel="ERROR", keep_alive_max_requests=10**9)
    config.keep_alive_timeout = 3600
    stopped = threading.Event()
    serving = serve(restate.app([service]), config, shutdown_trigger=lambda: asyncio.to_thread(stopped.wait))
    thread = threading.Thread(target=asyncio.run, args=(serving,))
    thread.start()
    stack.callback(thread.join)
    stack.callback(stopped.set)


def _connection(port):
    return http.client.HTTPConnection("127.0.0.1", port, timeout=30)


def _post(connection, path, body):
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    content = response.read()
    if response.status >= 300:
        raise ConnectionError(f"Restate answered {response.status}: {content}")
    return json.loads(content)


def _once_up(request):
    for _ in range(150):
        try:
            return request()
        except ConnectionError:
            time.sleep(0.2)
    return request()
