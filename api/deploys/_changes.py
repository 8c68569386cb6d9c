"""What an operator does to all the live threads of a graph after a deploy or a rollback."""

from collections.abc import Callable
from dataclasses import dataclass, field

from foldline._inputs.signatures import signed
from foldline._versions import live_threads
from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.decide import queues, runs
from foldline.kernel.driver import require_idle, use_code
from foldline.kernel.errors import LogError
from foldline.kernel.log import edit
from foldline.kernel.model import Thread, Tx
from foldline.kernel.values import describe_error
from foldline.kernel.worker import needs_newer_code
from foldline.worker import served


@dataclass(frozen=True)
class Changes:
    changed: list[str] = field(default_factory=list)  # ids of threads
    failed: dict[str, str] = field(default_factory=dict)  # why each of these was not changed

    @property
    def ok(self) -> bool:
        return not self.failed


def hand_back(graph: CompiledStateGraph, actor: str | None = None, comment: str | None = None) -> Changes:
    """After a rollback to this code: lets it advance the runs that newer code has advanced."""
    who = signed(actor, comment)
    return _change_each(
        graph,
        lambda thread: needs_newer_code(graph.event_store, graph.plan, thread),
        lambda tx: queues.hand_back(tx, *who),
    )


def migrate_state(graph: CompiledStateGraph) -> Changes:
    """Applies the graph's `migrations` to its live threads now, and not only when each next runs."""

    def migrate(tx: Tx) -> None:
        thread, plan = tx.thread, graph.plan
        require_idle(tx, graph.event_store)
        runs.require_version(plan, thread)
        runs.require_existing(thread)
        use_code(tx, plan)

    return _change_each(
        graph, lambda thread: thread.state_version < max(graph.plan.migrations, default=0), migrate
    )


def _change_each(
    graph: CompiledStateGraph, wanted: Callable[[Thread], bool], rule: Callable[[Tx], None]
) -> Changes:
    served([graph])
    store, plan, report = graph.event_store, graph.plan, Changes()
    store.save_plan(plan)
    for thread in filter(wanted, live_threads(store, plan.name)):
        try:
            edit(store, thread.id, rule)
        except LogError:
            raise
        except Exception as error:
            report.failed[thread.id] = describe_error(error)
        else:
            report.changed.append(thread.id)
    return report
