"""The speed-ups as a chart."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

COLOURS = {"memory": "#8a8f98", "sqlite": "#2563eb", "postgresql": "#0d9488", "postgresql+1ms": "#d97706"}


def draw(speedups, path):
    rows = list(dict.fromkeys(f"{work} ({peer})" for work, _, peer, _ in speedups))
    figure = Figure(figsize=(11, 0.26 * len(rows) + 1.1), layout="constrained")
    axes = figure.subplots()
    for log, colour in COLOURS.items():
        points = [
            (ratio, rows.index(f"{work} ({peer})")) for work, kind, peer, ratio in speedups if kind == log
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), color=colour, label=log, s=46, zorder=3)
    axes.set_xscale("log")
    axes.set_xticks([0.1, 0.3, 1, 2, 5, 10, 30, 100])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    figure.suptitle("How many times faster Foldline is than the peer")
    axes.grid(color="#e5e7eb")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
