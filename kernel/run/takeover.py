"""Finding out whether the owner of a thread is still there."""

from typing import TYPE_CHECKING

from foldline.kernel.rules import runs
from foldline.kernel.run.logbook import Logbook

if TYPE_CHECKING:
    from foldline.kernel.run.driver import Run


async def outlives(run: "Run", book: Logbook, owner: str) -> bool:
    """True if the owner is dead, False if it has let go, and ThreadBusy if it shows that it lives.

    A live owner renews its lease within a second; a dead one's runs out.
    """
    host, settings, presence = run.loop.host, run.loop.settings, book.presence
    busy = runs.busy(settings.thread_id)
    if presence.is_local(owner):
        if owner in presence.active:
            raise busy
        return True
    first = lease = await run.io(host, book.patiently, presence.lease_of, owner)
    while first and lease:
        if lease.expires_at != first.expires_at or not settings.attended:
            raise busy
        await host.sleep(book.clock, min(0.05, presence.interval))
        head = await run.io(host, book.head, settings.thread_id)
        if head is None or head.owner != owner:
            return False
        lease = await run.io(host, book.patiently, presence.lease_of, owner)
    return True
