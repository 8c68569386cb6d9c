"""Run threads on an existing Celery cluster."""

from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.control import Duration, seconds
from foldline.kernel.errors import InvalidArgument, MissingExtra
from foldline.worker import served

try:
    from celery import Celery
except ModuleNotFoundError:
    raise MissingExtra("celery", "foldline.celery") from None

from foldline.adapters.celery import Cluster


def register(
    app: Celery,
    *graphs: CompiledStateGraph,
    queue: str | None = None,
    sweep: Duration = 1,
    name: str = "foldline",
) -> Cluster:
    """Has the app's workers run these graphs. Call it where both workers and application import it.

    `sweep` is how often timers, schedules, orphans and lost messages are looked for.
    `name` begins the names of the two tasks.
    """
    if not isinstance(app, Celery):
        raise InvalidArgument(f"register takes a Celery app and then graphs, not a {type(app).__name__}")
    chosen = served(graphs)
    taken = any(step.name == f"{name}.sweeping" for step in app.steps["consumer"])
    if taken or len({graph.name for graph in chosen}) < len(chosen):
        raise InvalidArgument("register each log's graphs in one call, and give each call a name= of its own")
    return Cluster(app, chosen, name, queue, seconds(sweep, "sweep"))
