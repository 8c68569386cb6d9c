"""python -m benchmarks [SUITE ...] [--only TEXT] [--list] [--seconds N] [--rounds N] [--plot FILE]"""

import argparse
import importlib
import platform
import sys
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))  # for the servers that the tests start

from benchmarks.harness import Bench

SUITES = [
    "graphs",
    "effects",
    "transactions",
    "peers",
    "signals",
    "queues",
    "logs",
    "storage",
    "growth",
    "interfaces",
    "features",
    "scale",
    "workers",
    "profiles",
]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--only", default="", help="a regular expression for 'work, log'")
    parser.add_argument("--seconds", type=float, default=2.0, help="per contender and row")
    parser.add_argument("--rounds", type=int, default=15, help="of which the median counts")
    parser.add_argument("--list", action="store_true", help="names the chosen rows, and runs none")
    parser.add_argument("--plot", type=Path, help="draws the speed-ups to this file")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    with ExitStack() as stack:
        bench = Bench(stack, args.only, args.seconds, args.rounds, args.list)
        for suite in args.suites or SUITES:
            print(f"\n## {suite}")
            importlib.import_module(f"benchmarks.{suite}").run(bench)
    if args.plot:
        importlib.import_module("benchmarks.plot").draw(bench.speedups, args.plot)


if __name__ == "__main__":
    main()
