"""Looking at a thread's checkpoints, and editing its state. The async names do the same off the loop."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from foldline._inputs.signatures import signed
from foldline.graph import _configs as configs
from foldline.graph import _snapshots as snapshots
from foldline.graph import _updating as updating
from foldline.graph._bound import BoundGraph
from foldline.graph._configs import Config
from foldline.graph._nesting import plan_at
from foldline.graph._snapshots import History, StateSnapshot
from foldline.graph._updating import StateUpdate
from foldline.kernel.concurrency import async_executor
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.model import Scope, Thread
from foldline.kernel.plan import Plan

Supersteps = Sequence[Sequence[StateUpdate | tuple[Any, str | None]]]


class TimeTravel(BoundGraph):
    def get_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        """Where the thread stands, or stood at the config's checkpoint. It is empty if there is none."""
        at = self._address(config)
        found = History(self.event_store, self.plan, at.thread_id).state(at.path, at.checkpoint, subgraphs)
        return found or StateSnapshot({}, (), dict(at.config), None, None, None, (), ())

    async def aget_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        return await async_executor().io(partial(self.get_state, config, subgraphs=subgraphs))

    def get_state_history(
        self,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Iterator[StateSnapshot]:
        """The thread's checkpoints on all of its branches, newest first. `filter` matches their metadata."""
        if limit is not None and (type(limit) is not int or limit < 0):
            raise InvalidArgument(f"limit must be a whole number from 0, not {limit!r}")
        if not isinstance(filter, Mapping | None):
            raise InvalidArgument(f"filter must be a dict of metadata, not {filter!r:.80}")
        at = self._address(config)
        bound = self._address(configs.merged(at.config, before)).checkpoint if before else None
        return History(self.event_store, self.plan, at.thread_id).history(
            at.path, at.checkpoint, filter, bound, limit
        )

    async def aget_state_history(
        self,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[StateSnapshot]:
        found = self.get_state_history(config, filter=filter, before=before, limit=limit)
        while page := await async_executor().io(lambda: list(islice(found, 32))):
            for snapshot in page:
                yield snapshot

    def update_state(
        self,
        config: Config,
        values: Any,
        as_node: str | None = None,
        task_id: str | None = None,
        *,
        actor: str | None = None,
        comment: str | None = None,
    ) -> dict[str, Any]:
        """Writes to the state as if a node had, and gives the config of the new checkpoint."""
        return self._edit(config, [[StateUpdate(values, as_node, task_id)]], actor, comment)

    async def aupdate_state(
        self,
        config: Config,
        values: Any,
        as_node: str | None = None,
        task_id: str | None = None,
        *,
        actor: str | None = None,
        comment: str | None = None,
    ) -> dict[str, Any]:
        update = partial(self.update_state, config, values, as_node, task_id, actor=actor, comment=comment)
        return await async_executor().io(update)

    def bulk_update_state(
        self, config: Config, supersteps: Supersteps, *, actor: str | None = None, comment: str | None = None
    ) -> dict[str, Any]:
        """Makes a checkpoint of each list of updates, all in one commit."""
        if not isinstance(supersteps, Sequence) or not supersteps:
            raise InvalidArgument(f"expected a list of lists of StateUpdate, not {supersteps!r:.80}")
        return self._edit(config, [updating.updates_of(updates) for updates in supersteps], actor, comment)

    async def abulk_update_state(
        self, config: Config, supersteps: Supersteps, *, actor: str | None = None, comment: str | None = None
    ) -> dict[str, Any]:
        update = partial(self.bulk_update_state, config, supersteps, actor=actor, comment=comment)
        return await async_executor().io(update)

    def _edit(
        self, config: Config, supersteps: list[list[StateUpdate]], actor: str | None, comment: str | None
    ) -> dict[str, Any]:
        settings = self._equip(self._address(config), {})
        settings.actor, settings.comment = signed(actor, comment)

        def find_plan(thread: Thread) -> Plan | None:
            tasks = thread.scopes.get(settings.path, Scope()).tasks
            return plan_at(self.plan, settings.path, {task.node for task in tasks.values()})

        checkpoint = updating.update(self.event_store, self.plan, settings, supersteps, find_plan)
        return snapshots.address(settings.thread_id, settings.path, checkpoint)
