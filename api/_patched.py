"""`patched`: changing a node's code while runs are in the middle of it."""

from foldline.kernel.driver import current, unmet_of
from foldline.kernel.model import call_id, checked_id
from foldline.kernel.model import events as e


def patched(name: str) -> bool:
    """True, unless this run has passed this place under code that did not have it.

    That shows when the node runs again and has logged effects, tasks or questions still ahead of it.
    The answer is logged, and a False holds for the rest of the run.
    """
    context, name = current("patched()"), checked_id(name, "name of a patch")
    run, thread = context.loop.run, context.thread
    slot = f"patch#{thread.run}#{name.encode().hex()}"
    with run.lock:
        unmet, logged = unmet_of(context), thread.recorded.get(call_id(context.id, slot))
        if slot not in unmet.patches and logged is None:
            ahead = unmet.effects or unmet.questions or any(unmet.calls.values())
            refused = any(id.endswith(slot) and not value for id, value in list(thread.recorded.items()))
            unmet.patches[slot] = not (ahead or refused or run.replays_the_past)
            context.note(e.ValueRecorded(context.id, slot, unmet.patches[slot]))
        return bool(unmet.patches.get(slot, logged))
