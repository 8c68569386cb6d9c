"""A program or a command loads only what it needs. Each case runs in a new process."""

import subprocess
import sys

import pytest

import foldline

HEAVY = {"asyncio", "cronsim", "eventsourcing", "jsonschema", "langchain_core", "logging", "numpy", "psycopg"}
HEAVY |= {"prometheus_client", "rich.console", "starlette", "foldline.demo", "foldline.kernel.worker"}

FIRST_RUN = """
import sys, typing
from foldline import START, SqliteSaver, StateGraph
State = typing.TypedDict("State", {"n": int})
graph = StateGraph(State).add_node("a", lambda state: {"n": 1}).add_edge(START, "a")
graph.compile(SqliteSaver(sys.argv[1])).invoke({"n": 0}, {"configurable": {"thread_id": "t"}})
"""


def python(program, *arguments):
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def loaded_by(program, *arguments):
    listing = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    return set(python(listing + program, *arguments).splitlines()[-1].split())


def test_the_package_alone_loads_only_its_errors():
    loaded = loaded_by("import foldline")
    assert {name for name in loaded if name.startswith("foldline.")} == {
        "foldline.kernel",
        "foldline.kernel.errors",
    }
    assert not loaded & {*HEAVY, "msgspec"}


def test_a_first_run_loads_no_feature_that_it_does_not_use(tmp_path):
    loaded = loaded_by(FIRST_RUN, tmp_path / "log.db")
    assert "foldline.kernel.driver" in loaded
    unused = {f"foldline.{name}" for name in ("queues", "signals", "store", "_search", "projections.threads")}
    assert not loaded & {*HEAVY, *unused, "difflib", "pydantic", "rich", "typer"}


@pytest.mark.parametrize("command", ["show t", "audit t", "list", "verify"])
def test_a_reading_command_loads_no_driver_and_no_other_command(tmp_path, command):
    python(FIRST_RUN, tmp_path / "log.db")
    loaded = loaded_by(
        "from foldline.cli import main; main()", *command.split(), f"--log=sqlite:///{tmp_path}/log.db"
    )
    assert "foldline.adapters.logs.sqlite" in loaded
    unused = {f"foldline.{name}" for name in ("graph", "kernel.driver", "cli.working", "cli.changing")}
    assert not loaded & {*HEAVY, *unused}


def test_every_name_and_module_is_an_attribute():
    assert {*foldline.__all__, "Skills"} <= {name for name in dir(foldline) if hasattr(foldline, name)}
    assert not {"log", "graph", "import_module"} & {*foldline.__all__}
    assert not hasattr(foldline, "StateGrap")
    python("import foldline; foldline.graph.StateGraph, foldline.errors.GraphInterrupt")


def test_threads_may_be_the_first_to_use_a_name_at_once():
    python(
        "import foldline, sys; from concurrent.futures import ThreadPoolExecutor\n"
        "sys.setswitchinterval(1e-5)\n"
        "list(ThreadPoolExecutor(64).map(lambda name: getattr(foldline, name), foldline.__all__))"
    )


def test_a_stored_instance_of_our_own_class_opens_before_its_name_is_used(tmp_path):
    url, kept = f"sqlite:///{tmp_path}/log.db", [foldline.Child("c"), foldline.Decision(True, False, ())]
    with foldline.connect(url) as log:
        graph = (
            foldline.StateGraph(dict).add_node("a", lambda _: {"kept": kept}).add_edge(foldline.START, "a")
        )
        graph.compile(log).invoke({}, {"configurable": {"thread_id": "t"}})
    assert python(f"import foldline; print(foldline.connect({url!r}).result('t')['kept'])") == f"{kept}\n"
