"""One history: a table whose rows change, a provider, deploys, and processes that meet faults."""

import functools
import random

from greenlet import getcurrent

from foldline import NOT_DONE
from foldline.testing import Fault
from foldline.testing.processes import Killed
from simulation import world
from simulation.changing.people import People
from simulation.changing.programs import Program
from simulation.changing.stand_ins import effects_by_release
from simulation.changing.witness import Witness
from simulation.scheduler import Scheduler

CHANGES = ["rows", "rows", "amounts", "deploys", "deploys", "edits"]
FAULTS = ["crash", "crash", "outage", "stall"]  # Ctrl-C reaches no thread of a worker


class Provider:
    """It drops no repeats. A charge lands as it is sent."""

    def __init__(self, witness):
        self._witness = witness
        self.calls, self.charges, self.refunds = [], [], []
        self._results = {}
        self._declined = set()

    def charge(self, key, site, row, amount, declines):
        """None if it is declined. That happens once, so that a second try would pay."""
        self._receive(key)
        if declines and (site, row) not in self._declined:
            self._declined.add((site, row))
            return None
        receipt = {"site": site, "row": row, "amount": amount, "number": len(self.charges)}
        self.charges.append(receipt)
        self._witness.charged(receipt)
        self._results[key] = receipt
        return receipt

    def refund(self, key, receipt):
        self._receive(key)
        self.refunds.append(self.charges[receipt["number"]])
        self._results[key] = True
        return True

    def find(self, key):
        return self._results.get(key, NOT_DONE)

    def _receive(self, key):
        if getcurrent().process.dead:
            raise Killed
        self.calls.append(key)


class Machine(world.Machine):
    def __init__(self, world):
        self.release = world.release
        super().__init__(world, self.release.graph)

    def due(self, *args):
        return self._remote(self.database.due, *args)

    def listen(self, seconds):
        self._travel()
        self.world.clock.sleep(seconds)


class World:
    appending = None
    still = False  # while true, nothing changes

    def __init__(self, program, seed, faults):
        self.program = program
        self.clock = Scheduler.current = Scheduler(seed)
        self.random = self.clock.random
        self.kinds = set(self.random.sample(CHANGES, self.random.choice([0, 0, 1, 1, 2, 3])))
        self.rows = [[row, 10] for row in program.rows]
        self.failed = set()  # the places at which nodes have had their one failure
        self.deploys, self.release = 0, program.release(0)
        self.witness = Witness(self)
        self.provider = Provider(self.witness)
        self.database = world.WatchedDatabase(self, faults)
        self.machines = [Machine(self) for _ in range(self.random.choice([1, 2]))]
        self.people = People(self)
        self._queried = False

    def machine(self):
        """Any one; a dead one has been replaced by one of the newest release."""
        index = self.random.randrange(len(self.machines))
        if self.machines[index].dead:
            self.machines[index] = Machine(self)
        return self.machines[index]

    def may_change(self, kind, chance):
        allowed = kind in self.kinds and not self.still and len(self.witness.changes) < 3
        return allowed and self.random.random() < chance

    def query(self):
        """The table, which others may have changed since it was last read."""
        if self._queried and self.may_change("rows", 0.4):
            self.rows = self.other_rows(self.rows)
        if self._queried and self.may_change("amounts", 0.3):
            self.rows = self.other_amounts(self.rows)
        self._queried = True
        return self.rows

    def other_rows(self, rows):
        rows, change = list(rows), self.random.choice(["row added", "row dropped", "rows reordered"])
        if change == "row added":
            row = self.random.choice([row for row in "ABCXYZ" if row not in dict(rows)])
            rows.insert(self.random.randint(0, len(rows)), [row, 10])
        elif change == "row dropped" and len(rows) > 1:
            del rows[self.random.randrange(len(rows))]
        else:
            change, rows = "rows reordered", rows[1:] + rows[:1]
        self.witness.happened(change, rows)
        return rows

    def other_amounts(self, rows):
        changed = self.random.choice(rows)[0]
        self.witness.happened("amount changed", changed)
        return [[row, amount + (row == changed)] for row, amount in rows]

    def deploy(self):
        """Half of all deploys are rolling: a process of the old release stays."""
        if self.deploys + 1 < len(self.program.specs):
            self.deploys += 1
            self.release = self.program.release(self.deploys)
            self.witness.happened(self.release.spec.renamed[-1])
            for machine in self.machines[: self.random.choice([1, 2])]:
                machine.kill()

    def stop_all(self):
        for machine in self.machines:
            machine.kill()

    def run(self):
        try:
            self.clock.spawn(self.people.live)
            self.clock.run(until=lambda: self.witness.violation)
            if self.clock.strands:
                self.witness.fail("progress", f"{len(self.clock.strands)} threads spin, or wait for good")
        finally:
            self.stop_all()
            self.clock.close()
        if self.witness.violation:
            self.witness.violation.add_note(f"after the changes {self.witness.changes}")
            raise self.witness.violation
        return self


program_of = functools.lru_cache(maxsize=64)(Program)


def simulate(seed):
    """Runs one history, within `virtual_workers()`."""
    chance = random.Random(f"faults {seed}")
    faults = [
        Fault(chance.randrange(40), chance.choice(FAULTS), chance.choice([1, 4, 15]))
        for _ in range(chance.choice([0, 0, 1, 1, 2, 3]))
    ]
    program = program_of(seed // world.HISTORIES_PER_PROGRAM)
    try:
        with effects_by_release():
            return World(program, seed, faults).run()
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}, faults {faults}", *map(repr, program.specs)]))
        raise
