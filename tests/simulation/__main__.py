"""A long run: python -m simulation COUNT [--first SEED]. With a count of 1, the history is printed."""

import argparse
import logging
import sys
import time
import traceback
from collections import Counter

from simulation import orders, queueing, signalling, voting, world
from simulation.changing import world as changing
from simulation.changing.stand_ins import virtual_workers
from simulation.scheduler import Scheduler

WORLDS = {
    "orders": orders.simulate,
    "queueing": queueing.simulate,
    "changing": changing.simulate,
    "fixed": world.simulate,
    "voting": voting.simulate,
    "signalling": signalling.simulate,
}


def show(transcript):
    for at, what in transcript:
        print(f"{(at - transcript[0][0]) / 1e6:9.4f}", *(what if isinstance(what, tuple) else [what]))


def listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


def main():
    parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--world", choices=WORLDS, default="changing")
    arguments = parser.parse_args()
    logging.disable()  # faults leave tasks whose failure nobody asks for
    began, failures, events = time.monotonic(), Counter(), Counter()
    with virtual_workers():
        for done, seed in enumerate(range(arguments.first, arguments.first + arguments.count), 1):
            try:
                witness = WORLDS[arguments.world](seed).witness
            except Exception as error:
                failures[getattr(error, "invariant", type(error).__name__)] += 1
                print(f"seed {seed}: {type(error).__name__}: {error}"[:300], flush=True)
                if arguments.count == 1:
                    show(Scheduler.current.transcript)
                    traceback.print_exc(file=sys.stdout)
            else:
                events += witness.counts
                if arguments.count == 1:
                    show(Scheduler.current.transcript)
            if done % 1000 == 0 or done == arguments.count:
                spent = f"{time.monotonic() - began:.0f} s ({time.process_time():.0f} s of CPU)"
                print(f"{done:,} histories, {failures.total()} failed, {spent}", flush=True)
    print(listed(events))
    if failures:
        print(f"Failed: {listed(failures)}")
    return 1 if failures else 0


sys.exit(main())
