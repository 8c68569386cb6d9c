"""Finding out whether the owner of a thread is still there."""

from typing import TYPE_CHECKING

from foldline.kernel.decide import runs
from foldline.kernel.log.event_store import EventStore

if TYPE_CHECKING:
    from foldline.kernel.driver.run import Run


async def outlives(run: "Run", event_store: EventStore, owner: str) -> bool:
    """True if the owner is dead, False if it has let go, and ThreadBusy if it shows that it lives.

    A live owner renews its lease within a second; a dead one's runs out.
    """
    executor, settings, leases = run.loop.executor, run.loop.settings, event_store.leases
    busy = runs.busy(settings.thread_id)
    if leases.is_local(owner):
        if owner in leases.active:
            raise busy
        return True
    first = lease = await run.io(executor, event_store.with_retry, leases.lease_of, owner)
    while first and lease:
        if lease.expires_at != first.expires_at or not settings.attended:
            raise busy
        await executor.sleep(event_store.clock, min(0.05, leases.interval))
        head = await run.io(executor, event_store.head, settings.thread_id)
        if head is None or head.owner != owner:
            return False
        lease = await run.io(executor, event_store.with_retry, leases.lease_of, owner)
    return True
