"""The two scenarios of `foldline demo`. Every fact that it prints is read from the log or the provider."""

import contextlib
import json
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from foldline.cli.events import print_events
from foldline.cli.output import Styled, say
from foldline.demo import log_url, orders
from foldline.demo.client import Undeliverable, payments
from foldline.demo.provider import Provider
from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.errors import FoldlineError
from foldline.log import Log, connect

_TIMEOUT = 60  # seconds for one of the demo's processes


def run_demo(folder: Path, provider: Provider, *, kept: bool) -> None:
    with connect(log_url(folder)) as log:
        graph = orders.builder.compile(checkpointer=log, name="orders", search=orders.SEARCH)
        _crash(graph, log, provider)
        _refund(graph, log, provider)
    say()
    say(f"The flow, to copy: {Path(orders.__file__).resolve()}")
    if kept:
        say(f"Try: foldline list --log {shlex.quote(log_url(folder))}")


def _crash(graph: CompiledStateGraph, log: Log, provider: Provider) -> None:
    id, key = "req-1001", "req-1001:pay"
    say(Styled("1. An order is killed in mid-payment, and is charged once", "bold"))
    say()
    order = {"request_id": id, "customer": "wang@example.com", "item": "Laser cutter", "amount": 12000}
    question = graph.invoke(order, {"configurable": {"thread_id": id}})["__interrupt__"][0]
    say(f"   Order {id} for {order['amount']} is {log.thread(id).status} at {question.node}.")

    answer = {"resume": {question.id: "approved"}, "actor": "li", "comment": "budget checked"}
    with _process(log, id, answer, expected=-signal.SIGKILL) as first:
        provider.on_charge[key] = partial(_kill, first)
        say(f"   {answer['actor']} approves it ({answer['comment']}). Process {first.pid} goes on to pay.")
    taken = payments.find_charge(key)
    assert taken is not None
    say(
        f"   The provider takes {taken['amount']}. Before it replies, process {first.pid} gets ",
        Styled("SIGKILL", "red"),
        ".",
    )
    say(f"   All that the log knows of {key} is that it was {log.thread(id).effects[0].status}.")

    with _process(log, id) as second:
        say(
            f"   A new process, {second.pid}, takes over, and asks the provider before it would charge again."
        )
    say(f"   The order is {log.thread(id).status}.")
    _evidence(log, id)


def _kill(process: "subprocess.Popen[str]") -> None:
    process.send_signal(signal.SIGKILL)
    process.wait()


def _refund(graph: CompiledStateGraph, log: Log, provider: Provider) -> None:
    id = "req-1002"
    say()
    say(Styled("2. An order whose notification fails for good is refunded", "bold"))
    say()
    provider.bounces.add(f"{id}:notify")
    order = {"request_id": id, "customer": "nobody@example.com", "item": "Desk lamp", "amount": 800}
    with contextlib.suppress(Undeliverable):
        graph.invoke(order, {"configurable": {"thread_id": id}})
    thread = log.thread(id)
    say(f"   Order {id} for {order['amount']} is paid, but its receipt bounces.")
    say(f"   The charge is {thread.effects[0].status}, and the order is {thread.status}.")
    _evidence(log, id)


def _evidence(log: Log, id: str) -> None:
    say()
    say(Styled(f"   $ foldline audit {id}", "dim"))
    print_events(log.audit(id), headed=True, indent="   ")
    say()
    for what in ("charges", "refunds"):
        if (count := len(payments.list(what, f"{id}:pay"))) or what == "charges":
            say(Styled(f"   The provider's own count of {what}: {count}", "bold green"))


@contextlib.contextmanager
def _process(
    log: Log, id: str, answer: object = None, expected: int = 0
) -> Iterator["subprocess.Popen[str]"]:
    """Runs the application in a process of its own, which begins its work as the block ends."""
    command = [sys.executable, "-P", "-m", "foldline.demo.process", log.url, str(payments.port), id]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
            _, errors = process.communicate(json.dumps(answer), timeout=_TIMEOUT)
        finally:
            process.kill()
    if process.returncode != expected:
        raise FoldlineError(f"the demo's process ended with {process.returncode}, not {expected}:\n{errors}")
