"""Where the time goes, by part of the code. The profiler inflates small functions."""

import cProfile
import pstats
import re
from collections import Counter

import foldline
from benchmarks import programs

PARTS = {
    "The database": r"sqlite3|psycopg",
    "Values": r"kernel/(values|patches)|langchain|Decoder|object at",
    "Driver": r"kernel/(driver|concurrency)/|ContextVar",
    "Decisions and fold": r"kernel/(decide|model|plan)/",
    "Commit": r"kernel/log/|adapters/logs/|Encoder|sha256|HASH|_thread.lock",
    "Other": "",
}
WORK = [
    ("Order", "memory", programs.order),
    ("Order", "sqlite", programs.order),
    ("Loop", "memory", programs.loop),
    ("Loop", "sqlite", programs.loop),
    ("Chat", "memory", programs.chat),
    ("Untouched state", "memory", programs.untouched),
]


def run(bench):
    bench.table("Work", "Log", *PARTS, "Largest Python function")
    for work, kind, program in WORK:
        if not bench.wants(work, kind):
            continue
        with foldline.connect(bench.url(kind)) as log:
            once = program(programs.library("foldline"), log)
            once()
            with cProfile.Profile() as profile:
                for _ in range(20):
                    once()
        stats, shares, largest = pstats.Stats(profile), Counter(), 0
        for (file, _, name), (_, _, own, _, _) in stats.stats.items():
            shares[next(part for part, pattern in PARTS.items() if re.search(pattern, f"{file} {name}"))] += (
                own
            )
            largest = max(largest, own * (file != "~"))
        cells = (*(shares[part] for part in PARTS), largest)
        bench.row(work, kind, *(f"{seconds / stats.total_tt:.0%}" for seconds in cells))
