"""Finding the graphs that a command names as `module:graph`."""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from foldline.cli.opening import open_log
from foldline.cli.output import note
from foldline.kernel.errors import FoldlineError, InvalidArgument
from foldline.log import Log

if TYPE_CHECKING:  # the help imports every command, and needs no graph
    from foldline.graph._compiled import CompiledStateGraph


def load_graphs(target: str) -> list["CompiledStateGraph"]:
    """The graph at `module:graph` or `path/file.py:graph`; without `:graph`, all of the module's."""
    from foldline import CompiledStateGraph, StateGraph

    place, _, name = target.rpartition(":") if ":" in target else (target, "", "")
    module = _imported(place, target)
    found = {key: value for key, value in vars(module).items() if isinstance(value, CompiledStateGraph)}
    hint = f"Its compiled graphs: {', '.join(found)}" if found else "It has no compiled graph"
    if not name:
        if not found:
            raise InvalidArgument(f"{place} has no compiled graph: name one as {place}:graph")
        graphs = list({id(graph): graph for graph in found.values()}.values())
        return [graph for graph in graphs if isinstance(graph.checkpointer, Log)] or graphs
    try:
        graph: object = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InvalidArgument(f"{place} has nothing named {name}. {hint}") from None
    if not isinstance(graph, CompiledStateGraph):
        kind = (
            "a graph that is not compiled" if isinstance(graph, StateGraph) else f"a {type(graph).__name__}"
        )
        raise InvalidArgument(f"{target} is {kind}: name the result of compile(). {hint}")
    return [graph]


def load_graph(target: str) -> "CompiledStateGraph":
    return the_only(load_graphs(target), target)


def the_only(graphs: Sequence["CompiledStateGraph"], target: str) -> "CompiledStateGraph":
    if len(graphs) > 1:
        raise InvalidArgument(f"{target} has {len(graphs)} graphs: name one as {target}:graph")
    return graphs[0]


@contextmanager
def graphs_on_log(
    targets: Sequence[str], url: str | None, *, create: bool = False, long_running: bool = False
) -> Iterator[list["CompiledStateGraph"]]:
    """The graphs, each with a log: the one at `url` if that is given, else the one it was compiled with.

    A graph that is on that log already keeps its own connection, with its key, lease and probes.
    """
    graphs = [graph for target in targets for graph in load_graphs(target)]
    with ExitStack() as stack:
        named: Log | None = None
        for index, graph in enumerate(graphs):
            own = graph.checkpointer if isinstance(graph.checkpointer, Log) else None
            if own is not None:
                stack.enter_context(own)
            if own is not None and url and own.url != url.strip():
                note(f"graph {graph.name} was compiled with another log; using the one that you named")
            elif own is not None and own.url != "memory:":
                continue
            elif not url:
                raise InvalidArgument(
                    f"graph {graph.name} has no log that outlasts this command: name one with --log URL, "
                    "or compile it with checkpointer=connect(url)"
                )
            named = named or stack.enter_context(open_log(url, create=create, long_running=long_running))
            graphs[index] = graph.copy({"checkpointer": named})
        yield graphs


def _imported(place: str, target: str) -> ModuleType:
    path, name, folders = Path(place), place, [Path.cwd()]
    if path.suffix == ".py" or os.sep in place:
        if not path.is_file() or path.suffix != ".py":
            raise InvalidArgument(f"there is no Python file {place}")
        # Stored values name their classes by module, so a file gets the name that `import` would give it.
        path = path.resolve()
        root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        folders.insert(0, root)
    elif not all(part.isidentifier() for part in place.replace("-", "_").split(".")):
        raise InvalidArgument(f"{target!r} names no graph: write module:graph or path/file.py:graph")
    sys.path[:0] = map(str, folders)
    try:
        with redirect_stdout(sys.stderr):  # a stray print must not spoil the command's JSON
            module = import_module(name)
    except FoldlineError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise InvalidArgument(f"there is no module {name} in this folder or on Python's path") from None
        frames = [f for f in traceback.extract_tb(error.__traceback__)[2:] if f.name == "<module>"]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise InvalidArgument(f"importing {name} failed{where}: {type(error).__name__}: {error}") from None
    if len(folders) > 1 and Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise InvalidArgument(f"{place} has the name of another module, {name}: rename the file")
    return module
