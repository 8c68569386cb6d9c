"""`foldline worker` as a process that is signalled, killed, or killed by what it runs."""

import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import ProxyHandler, build_opener

from faults.processes import Child, until
from servers.process import free_port

from foldline.worker import Worker


def test_a_killed_workers_thread_is_taken_over(depot_at, fresh_url):
    depot = depot_at(fresh_url("postgresql"), lease=0.5)
    first = depot.worker()
    depot.start("t", "hold")
    until(lambda: depot.noted("pack"))
    depot.kill(first)
    (depot.folder / "go").touch()
    with Worker(depot.graph):
        until(lambda: depot.status("t") == "done")
    assert (depot.noted("charge"), depot.noted("pack"), depot.noted("ship")) == (["t"], ["t", "t"], ["t"])


def test_sigterm_drains(depot):
    worker = depot.worker()
    depot.start("t", "hold")
    until(lambda: depot.noted("pack"))
    worker.send_signal(signal.SIGTERM)
    until(lambda: any("stopping" in line for line in depot.noted("output")))
    (depot.folder / "go").touch()
    assert worker.wait(30) == 0
    assert (depot.status("t"), depot.log.thread("t").next) == ("ready", ("ship",))
    assert depot.worker("--once").wait(30) == 0
    assert (depot.status("t"), depot.noted("pack")) == ("done", ["t"])


def test_a_second_signal_does_not_wait(depot):
    worker = depot.worker()
    depot.start("t", "hold")
    until(lambda: depot.noted("pack"))
    worker.send_signal(signal.SIGINT)
    until(lambda: any("stopping" in line for line in depot.noted("output")))
    worker.send_signal(signal.SIGINT)
    assert worker.wait(30) == 130
    assert depot.noted("ship") == []


def test_a_thread_that_kills_its_process_is_parked_and_its_neighbours_are_not(depot_at, fresh_url):
    depot = depot_at(fresh_url("sqlite"), lease=0.3)
    depot.start("poison", "poison")
    for name in "ab":
        depot.start(name, "slow")
    for _ in range(4):
        assert Child(Worker(depot.graph).run).was_killed()
    survivor = Child(Worker(depot.graph).run)
    try:
        until(lambda: depot.status("poison") == "failed" and depot.log.counts()["done"] == 2)
        assert "ended 4 times in node pack" in depot.log.thread("poison").error
        (depot.folder / "fixed").touch()
        depot.log.retry("poison")
        until(lambda: depot.status("poison") == "done")
    finally:
        survivor.kill()
    assert depot.noted("charge") == depot.noted("ship") == ["a", "b", "poison"]


def test_a_worker_serves_metrics_and_posts_alerts(depot):
    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    posts, port = [], free_port()
    with HTTPServer(("127.0.0.1", 0), Hook) as hook:
        threading.Thread(target=hook.handle_request, daemon=True).start()
        depot.start("broken", "fail")
        address = f"http://127.0.0.1:{hook.server_port}/secret"
        depot.worker("--metrics-port", str(port), "--alert-webhook", address)
        assert "broken" in until(lambda: posts)[0]
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        assert 'status="failed"} 1' in page.read().decode()
    assert not any("/secret" in line for line in depot.noted("output"))
