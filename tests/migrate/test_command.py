import json
from pathlib import Path

from command import foldline as run_command

from migrate.conftest import thread
from migrate.test_importing import sqlite_only
from migrate.test_positions import order


@sqlite_only
def test_the_command_imports_and_reports(move, tmp_path):
    move.build(order).invoke({}, thread())
    (tmp_path / "shop.py").write_text(
        "from migrate.conftest import library\nfrom migrate.test_positions import order\n"
        "graph = order(library('foldline'), []).compile()\n"
    )
    options = {
        "cwd": tmp_path,
        "PYTHONPATH": str(Path(__file__).parent.parent),
        "FOLDLINE_LOG": "sqlite:///new.db",
    }
    printed = run_command("migrate", move.url, "shop:graph", **options).stdout
    assert "t: node ask runs from its top" in printed
    assert "imported 1 thread with 1 open question; 0 there already, 0 skipped" in printed
    again = ("migrate", move.url, "shop:graph", "--thread", "t", "--thread", "x", "--json")
    report = json.loads(run_command(*again, code=1, **options).stdout)
    assert (report["ok"], report["present"], list(report["skipped"])) == (False, ["t"], ["x"])
