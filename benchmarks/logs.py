"""A step on each log, beside that store's raw durable write."""

from contextlib import ExitStack

import foldline
from benchmarks import programs
from benchmarks.floors import commits_in, floor, raw_write
from benchmarks.harness import shown

KINDS = ("sqlite", "postgresql", "mysql", "mongodb", "redis", "files")


def run(bench):
    lib = programs.library("foldline")
    bench.table("Log", "Raw write", "A step of the loop", "Ratio", "A commit of the order", "Ratio")
    for kind in KINDS:
        if not (bench.wants("step", kind) and (url := bench.url(kind))):
            continue
        with ExitStack() as stack:
            log = stack.enter_context(foldline.connect(url))
            loop, order = programs.loop(lib, log), programs.order(lib, log)
            steps, commits = commits_in(log, loop()), commits_in(log, order())
            times = bench.time(loop=loop, order=order, raw=floor(raw_write(stack, kind, bench.url(kind)), 50))
        raw, step, commit = times["raw"] / 50, times["loop"] / steps, times["order"] / commits
        bench.row(kind, shown(raw), shown(step), f"{step / raw:.2f}x", shown(commit), f"{commit / raw:.2f}x")
