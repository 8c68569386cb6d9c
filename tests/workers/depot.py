"""A graph that worker processes share with a test. Files in one folder are its outside world.

`value` says what the node `pack` does: "hold" waits for a file, and "poison" kills the process.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from command import environment
from faults.processes import die, until
from flows import Declined, chain, thread

import foldline


class Depot:
    def __init__(self, url, folder, lease):
        self.url, self.folder, self.processes = url, Path(folder), []
        self.log = foldline.connect(url, lease=lease)

        @foldline.effect
        def charge(name):
            self.note("charge", name)

        @foldline.effect(
            fails_on=Declined, retry=foldline.RetryPolicy(1, backoff_factor=3600, max_interval=3600)
        )
        def declined(name):
            self.note("declined", name)
            raise Declined

        def pay(state, config):
            if state.get("value") == "declined":
                declined(config["configurable"]["thread_id"])
            charge(config["configurable"]["thread_id"])

        def pack(state, config):
            self.note("pack", config["configurable"]["thread_id"])
            if state.get("value") == "poison" and not (self.folder / "fixed").exists():
                until(lambda: len(set(self.noted("pack"))) == 3)  # its two neighbours are under way
                die()
            if state.get("value") == "hold":
                until((self.folder / "go").exists)
            if state.get("value") == "fail":
                raise ValueError("no stock")
            if state.get("value") == "nap":
                foldline.sleep(0.3)
            if state.get("value") == "slow":
                time.sleep(0.2)

        def ship(state, config):
            self.note("ship", config["configurable"]["thread_id"])

        self.graph = chain(self.log, pay, pack, ship, name="depot")

    def note(self, what, name):
        with (self.folder / what).open("a") as file:
            file.write(f"{name}\n")

    def noted(self, what):
        path = self.folder / what
        return sorted(path.read_text().splitlines()) if path.exists() else []

    def start(self, name, value=None):
        self.graph.start({"value": value}, thread(name))

    def status(self, name):
        return self.log.thread(name).status

    def spawn(self, module, *arguments, **variables):
        tests = str(Path(__file__).parents[1])
        variables["DEPOT_LEASE"] = str(self.log.event_store.lease)
        variables |= {"DEPOT_LOG": self.url, "DEPOT_FOLDER": str(self.folder), "PYTHONPATH": tests}
        with (self.folder / "output").open("a") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                env=environment(**variables),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def worker(self, *arguments):
        return self.spawn("foldline", "worker", "workers.deployed:graph", *arguments)

    def kill(self, process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def close(self):
        for process in self.processes:
            if process.returncode is None:
                self.kill(process)
        self.log.close()
        print("\n".join(self.noted("output")))
