"""What is particular to the log on Redis: its settings, its limits, restarts and lost replies."""

import os
import socket
import threading
from contextlib import closing, contextmanager

import pytest
from logs.appends import step
from servers.redis import serve_own

import foldline
from foldline.adapters.logs.urls import open_backend
from foldline.kernel.errors import InvalidArgument, LimitExceeded, LogError, LogUnavailable


def bodies(log, thread_id):
    return [commit.body for commit in log.read(thread_id, 0, 1000)]


@pytest.fixture
def server():
    with serve_own() as own:
        yield own


@pytest.mark.parametrize(
    ("setting", "unsafe", "safe"),
    [
        ("appendonly", "no", "yes"),
        ("appendfsync", "everysec", "always"),
        ("no-appendfsync-on-rewrite", "yes", "no"),
        ("maxmemory-policy", "allkeys-lru", "noeviction"),
    ],
)
def test_a_server_that_could_lose_a_write_is_refused(server, setting, unsafe, safe):
    server.call("CONFIG", "SET", setting, unsafe)
    with pytest.raises(LogError, match=f"set '{setting} {safe}'") as refusal:
        open_backend(server.url)
    assert not isinstance(refusal.value, LogUnavailable)
    assert server.call("DBSIZE") == 0


def test_users_and_passwords(server):
    url = server.url.replace("//", "//app:hunter2@")
    with pytest.raises(LogError, match="user or the password") as refusal:
        open_backend(url)
    assert not isinstance(refusal.value, LogUnavailable)
    assert "hunter2" not in str(refusal.value)
    server.call("ACL", "SETUSER", "app", "on", ">hunter2", "~foldline:*", "+@all", "-@dangerous")
    with pytest.raises(LogError, match=r"\+config\|get"):
        open_backend(url)
    server.call("ACL", "SETUSER", "app", "+config|get")
    with closing(open_backend(url)) as log:
        assert log.append([step("t", 1)]) == [None]


def test_commits_outlive_the_server_and_its_settings_are_checked_again(server):
    with closing(open_backend(server.url)) as log:
        log.append([step("t", 1, b"first")])
        server.kill()
        with pytest.raises(LogUnavailable):
            log.append([step("t", 2)])
        server.start(appendfsync="everysec")
        with pytest.raises(LogError, match="appendfsync always"):
            log.append([step("t", 2)])
        server.call("CONFIG", "SET", "appendfsync", "always")
        assert log.append([step("t", 2, b"second")]) == [None]
        assert bodies(log, "t") == [b"first", b"second"]


@contextmanager
def reply_loser(server):
    """A relay to the server that hangs up in place of the reply to a request with b"lose" in it."""

    def relay():
        client, _ = listener.accept()
        with client, socket.create_connection(("127.0.0.1", server.port)) as upstream:
            lost = threading.Event()

            def requests():
                while request := client.recv(2**16):
                    if b"lose" in request:
                        lost.set()
                    upstream.sendall(request)

            forwarder = threading.Thread(target=requests, daemon=True)
            forwarder.start()
            while (reply := upstream.recv(2**16)) and not lost.is_set():
                client.sendall(reply)
            client.shutdown(socket.SHUT_RDWR)
            forwarder.join()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield f"redis://127.0.0.1:{listener.getsockname()[1]}?socket_timeout=2"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):  # the driver has not come back to send it again
            listener.accept()


def test_a_lost_reply_is_an_outage_and_the_append_is_not_sent_again(server):
    with reply_loser(server) as url, closing(open_backend(url)) as log:
        log.append([step("t", 1, b"first")])
        with pytest.raises(LogUnavailable):
            log.append([step("t", 2, b"lose")])
    with closing(open_backend(server.url)) as log:
        assert bodies(log, "t") == [b"first", b"lose"]


def test_a_write_past_the_servers_limit_names_the_setting(server):
    server.call("CONFIG", "SET", "proto-max-bulk-len", "1mb")
    with closing(open_backend(server.url)) as log:
        with pytest.raises(LimitExceeded, match="proto-max-bulk-len"):
            log.append([step("t", 1, bytes(2**21))])
        assert log.head("t") is None


def test_a_full_server_takes_no_part_of_an_append(server):
    with closing(open_backend(server.url)) as log:
        log.append([step("t", 1, b"first")])
        server.call("CONFIG", "SET", "maxmemory", "1")
        with pytest.raises(LogError, match="maxmemory"):
            log.append([step("t", 2, claims=["key"], snapshot=b"s", records={b"k": None})])
        assert (log.head("t").position, bodies(log, "t"), log.claimant("key")) == (1, [b"first"], None)


def test_erasing_frees_a_full_server(server, tmp_path):
    graph = foldline.StateGraph(dict).add_node("node", lambda state: state).add_edge(foldline.START, "node")
    with foldline.connect(server.url) as log:
        for thread_id in "abc":
            graph.compile(log).invoke({"data": os.urandom(2**20)}, {"configurable": {"thread_id": thread_id}})
        log.store.put(("users",), "li", {"name": "Li"})
    with foldline.connect(server.url) as log:
        server.call("CONFIG", "SET", "maxmemory", "1")
        before = log.event_store.backend.sizes()["commits"]
        log.erase("a")
        log.delete_thread("b")
        log.store.delete(("users",), "li")
        assert log.event_store.backend.sizes()["commits"] < before / 2
        assert log.thread("a").status == "erased" and log.store.get(("users",), "li") is None
        log.prune(older_than=0, archive=tmp_path / "archive.jsonl")
        assert log.event_store.backend.sizes()["commits"] < 1000 and log.verify().ok


def test_logs_share_a_server_by_prefix(server):
    with (
        closing(open_backend(f"{server.url}?prefix=a")) as a,
        closing(open_backend(f"{server.url}?prefix=ab")) as b,
    ):
        assert a.append([step("t", 1, b"in a")]) == b.append([step("t", 1, b"in ab")]) == [None]
        assert (bodies(a, "t"), bodies(b, "t")) == ([b"in a"], [b"in ab"])
    open_backend(f"{server.url}?prefix=a".replace("redis:", "valkey:"), create=False).close()
    with pytest.raises(LogError, match="no log"):
        open_backend(server.url, create=False)
    assert {key.partition(b":")[0] for key in server.call("KEYS", "*")} == {b"a", b"ab"}


def test_a_newer_format_is_refused(server):
    server.call("SET", "foldline:format", 99)
    with pytest.raises(LogError, match="newer format 99"):
        open_backend(server.url)


@pytest.mark.parametrize(
    "ending",
    [
        "/orders",
        "/0?prefix=a:b",
        "/0?prefix=",
        "/0?retry_on_timeout=yes",
        "/0?decode_responses=1",
        "/0?socket_timeout=",
    ],
)
def test_a_url_that_would_be_misread_is_refused(server, ending):
    with pytest.raises(InvalidArgument):
        open_backend(server.url.removesuffix("/0") + ending)


def test_an_erased_thread_is_not_in_what_the_server_saves_next(server):
    server.call("CONFIG", "SET", "rdbcompression", "no")
    with closing(open_backend(server.url)) as log:
        log.append([step("t", 1, b"secret", snapshot=b"secret", labels=["secret"]), step("u", 1, b"kept")])
        log.append([step("t", 2, b"tombstone", erase=True)])
    server.call("SAVE")
    saved = (server.folder / "dump.rdb").read_bytes()
    assert b"kept" in saved
    assert b"secret" not in saved
