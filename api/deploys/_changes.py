"""What an operator does to all the live threads of a graph after a deploy or a rollback."""

from collections.abc import Callable
from dataclasses import dataclass, field

from foldline._async_forms import async_form
from foldline._inputs.signatures import signed
from foldline._maintenance.reports import Progress, counted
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


def hand_back(
    graph: CompiledStateGraph,
    actor: str | None = None,
    comment: str | None = None,
    *,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Changes:
    """After a rollback to this code: lets it advance the runs that newer code has advanced.

    With `dry_run` it writes nothing, and gives what it would change.
    """
    who = signed(actor, comment)
    return _change_each(
        graph,
        lambda thread: needs_newer_code(graph.event_store, graph.plan, thread),
        lambda tx: queues.hand_back(tx, *who),
        dry_run,
        progress,
    )


def migrate_state(
    graph: CompiledStateGraph,
    actor: str | None = None,
    comment: str | None = None,
    *,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Changes:
    """Applies the graph's `migrations` to its live threads now, and not only when each next runs.

    With `dry_run` it tries them on a copy of each state, and writes nothing.
    """
    who = signed(actor, comment)

    def migrate(tx: Tx) -> None:
        require_idle(tx, graph.event_store)
        runs.require_version(graph.plan, tx.thread)
        runs.require_existing(tx.thread)
        use_code(tx, graph.plan, who)

    def is_behind(thread: Thread) -> bool:
        return thread.state_version < max(graph.plan.migrations, default=0)

    return _change_each(graph, is_behind, migrate, dry_run, progress)


ahand_back = async_form(hand_back)
amigrate_state = async_form(migrate_state)


def _change_each(
    graph: CompiledStateGraph,
    wanted: Callable[[Thread], bool],
    rule: Callable[[Tx], None],
    dry_run: bool,
    progress: Progress | None,
) -> Changes:
    served([graph])
    store, plan, report = graph.event_store, graph.plan, Changes()

    def decide(tx: Tx) -> bool:
        """A worker may have ended or migrated the run since it was read."""
        if needed := bool(tx.thread.scopes) and not tx.thread.ended and wanted(tx.thread):
            rule(tx)
        return needed

    if not dry_run:
        store.save_plan(plan)
    for thread in filter(wanted, counted(live_threads(store, plan.name), progress, "Reading live threads")):
        try:
            if decide(Tx(thread, store.clock.now())) if dry_run else edit(store, thread.id, decide):
                report.changed.append(thread.id)
        except LogError:
            raise
        except Exception as error:
            report.failed[thread.id] = describe_error(error)
    return report
