"""The disk fills up. It is a small tmpfs, so these tests need the right to mount one."""

import errno
import os
import subprocess
from contextlib import contextmanager, suppress

import pytest
from flows import chain, thread
from servers.process import server_folder

import foldline
from faults.processes import until
from foldline import EffectInDoubt, LogError, effect, effect_key

INTENT, RESULT = 5_000_000, 15_000_000
"""Bytes: more than a database has in hand, in space that it has used before, when its disk is full."""


class Disk:
    def __init__(self, folder):
        self.folder, self._ballast = folder, folder / "ballast"

    def fill(self):
        with pytest.raises(OSError) as raised, self._ballast.open("wb", buffering=0) as ballast:
            while True:
                ballast.write(bytes(2**20))
        assert raised.value.errno == errno.ENOSPC

    def free(self):
        self._ballast.unlink()


@pytest.fixture
def disk():
    with server_folder() as folder:
        owner = folder.stat()
        options = f"size=160m,mode=700,uid={owner.st_uid},gid={owner.st_gid}"
        if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]).returncode:
            pytest.skip("this user may not mount a tmpfs")
        try:
            yield Disk(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def on_sqlite(disk):
    yield f"sqlite:///{disk.folder}/log.db"


@contextmanager
def on_files(disk):
    yield (disk.folder / "log").as_uri()


@contextmanager
def on_postgresql(disk):
    from servers.postgresql import OwnPostgres

    server = OwnPostgres(disk.folder)
    server.start()
    try:
        yield server.url
    finally:
        server.stop(crash=True)


@pytest.mark.parametrize("kind", ["sqlite", "files", "postgresql"])
def test_a_full_disk_stops_calls_and_repeats_none(kind, disk, provider, fresh_url):
    fresh_url(kind)  # skips if that server is left out, or missing
    paddings = {"before": os.urandom(INTENT)}

    @effect(key=lambda order, padding: order)
    def charge(order, padding):
        receipt = provider.do("charge", order, effect_key())
        if order == "after":
            disk.fill()
        return [receipt, os.urandom(RESULT if order == "after" else 0)]

    def pay(state):
        if state["request_id"] == "before" and provider.do("visit") == "visit-1":
            disk.fill()
        return {"value": charge(state["request_id"], paddings.get(state["request_id"]))[0]}

    def place(order):
        return graph.invoke({"request_id": order}, thread(order))["value"]

    def place_again(order):
        with suppress(LogError, foldline.ThreadBusy):
            return place(order)

    places = {"sqlite": on_sqlite, "files": on_files, "postgresql": on_postgresql}
    with places[kind](disk) as url, foldline.connect(url, lease=0.5) as log:
        log.event_store.retry_seconds = 0.2
        graph = chain(log, pay)
        assert place("calm") == "charge-1"

        with pytest.raises(LogError, match=r"(?i)full|space"):
            place("before")
        assert provider.done("charge") == ["calm"]
        disk.free()
        assert until(lambda: place_again("before")) == "charge-2"

        with pytest.raises(LogError, match=r"(?i)full|space"):
            place("after")
        disk.free()
        with pytest.raises(EffectInDoubt):
            until(lambda: place_again("after"))
        log.resolve("after", [provider.find("after"), b""])
        assert [place(order) for order in ("calm", "before", "after")] == ["charge-1", "charge-2", "charge-3"]
        assert provider.done("charge") == ["calm", "before", "after"]
        assert log.verify().ok
