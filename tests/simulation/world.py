"""One history: a program, several processes, their faults, and the people who use them."""

import copy
import functools
import random

from foldline import Log, LogUnavailable
from foldline.kernel.log import cache
from foldline.testing import Fault
from foldline.testing.faults import KINDS
from foldline.testing.processes import Database, Killed, Process
from simulation.people import People
from simulation.programs import Program
from simulation.provider import Provider
from simulation.scheduler import Scheduler
from simulation.witness import Witness

LEASE = 0.4
HISTORIES_PER_PROGRAM = 20
_READS = ("tail", "read", "head", "heads", "claimant", "labelled", "lease", "beat", "get_records")


class Machine(Process):
    """A process whose database is a round trip away, so that others act between its steps."""

    blocking = True
    sound = True  # it has met no fault that could lose a reply
    frozen_until = cut_until = 0

    def __init__(self, world, graph=None):
        super().__init__(world.database, lease=LEASE)
        self.world = world
        self.event_store.retry_seconds = 2
        self.log = Log(self.event_store)
        self.graph = copy.copy(graph or world.program.graph)
        self.graph.checkpointer = self.log

    def __getattr__(self, name):
        method = getattr(self.database, name)
        return functools.partial(self._remote, method) if name in _READS else method

    def _remote(self, method, *args, **kwargs):
        self._travel()
        result = method(*args, **kwargs)
        self.world.clock.lag()
        return result

    def _travel(self):
        if self.dead:
            raise Killed
        if self.cut_until > self.world.clock.now():
            raise LogUnavailable("the network is down")

    def append(self, batch):
        self.world.clock.lag()
        self._travel()
        self.world.appending = self
        refusals = super().append(batch)
        self.world.clock.lag()
        return refusals

    def meet(self, when, what, name):
        clock = self.world.clock
        try:
            super().meet(when, what, name)
        except BaseException as error:
            self.sound = False
            if isinstance(error, LogUnavailable):
                self.cut_until = clock.now() + clock.random.choice([0, 0, 1, 3]) * 10**6
            raise
        self.world.appending = self

    def stall(self, seconds):
        self.frozen_until = self.world.clock.now() + int(seconds * 1e6) // 4
        self.world.clock.sleep(0)

    def committed(self, thread, batch):
        self.world.witness.compare(thread)


class WatchedDatabase(Database):
    def __init__(self, world, faults):
        super().__init__(world.clock, faults)
        self.world = world

    def append(self, batch):
        refusals = super().append(batch)
        for append, refusal in zip(batch, refusals, strict=True):
            if refusal is None:
                self.world.witness.stored(append, self.world.appending)
                self.world.people.news.set()
        return refusals


class World:
    appending = None

    def __init__(self, program, seed, faults, *, calm=False):
        self.program, self.faults, self.calm = program, faults, calm
        self.clock = Scheduler.current = Scheduler(seed)
        choice = self.clock.random.choice
        self.failed = set()  # the places at which nodes have had their one failure
        self.database = WatchedDatabase(self, faults)
        self.provider = Provider(self, 0 if calm else choice([0, 0, 1, 2]))
        self.witness = Witness(self)
        self.machines = [Machine(self) for _ in range(1 if calm else choice([1, 2, 3]))]
        self.people = People(self)
        self._snapshot_after = choice([0, 500, 4096])

    def machine(self):
        """Any one; a dead one has been replaced."""
        index = self.clock.random.randrange(len(self.machines))
        if self.machines[index].dead:
            self.machines[index] = Machine(self)
        return self.machines[index]

    def run(self, expected=None):
        usual, cache.SNAPSHOT_AFTER = cache.SNAPSHOT_AFTER, self._snapshot_after
        try:
            self.clock.spawn(lambda: self._live(expected))
            self.clock.run(until=lambda: self.witness.violation)
            if self.clock.strands:
                self.witness.fail(
                    "progress", f"{len(self.clock.strands)} threads spin, or wait for each other"
                )
        finally:
            cache.SNAPSHOT_AFTER = usual
            for machine in self.machines:
                machine.kill()
            self.clock.close()
        if self.witness.violation:
            raise self.witness.violation
        return self

    def _live(self, expected):
        self.people.live()
        self.witness.conclude(expected)
        if not (self.calm or self.witness.violation) and self.people.fork():
            self.people.live()
            self.witness.conclude(expected)


@functools.lru_cache(maxsize=256)
def reference(number):
    """The program, and how it ends when nothing goes wrong."""
    program = Program(number)
    calm = World(program, 0, [], calm=True).run()
    return program, calm.witness.outcome(), len(calm.database.points)


def simulate(seed, faults=None):
    """Runs one history, within `virtual_threads()`. Without `faults`, the seed gives them too."""
    number = seed // HISTORIES_PER_PROGRAM
    try:
        program, expected, points = reference(number)
        if faults is None:
            chance = random.Random(f"faults {seed}")
            faults = [
                Fault(chance.randrange(points + 4), chance.choice(KINDS), chance.choice([1, 4, 15]))
                for _ in range(chance.choice([0, 1, 1, 2, 3, 4, 6]))
            ]
        return World(program, seed, faults).run(expected)
    except Exception as error:
        error.add_note(f"seed {seed}, faults {faults}\n" + "\n".join(Program(number).outline))
        raise
