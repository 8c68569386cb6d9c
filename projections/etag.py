"""A thread's etag: a digest of what a person decides by when they change it."""

from foldline.kernel.model import Thread, hashed
from foldline.kernel.values import digest


def etag(thread: Thread) -> str:
    """It changes with the run, its status, its open questions, what a cancel would undo and entered results.

    It stays the same while a run is under way between two pauses, or a busy run could never be cancelled.
    """
    state: object
    if thread.status in ("ready", "running"):
        asked = (each for scope in thread.scopes.values() for each in scope.asked.values())
        timers = {id for each in asked for id, question in each.items() if not question.takes_answer}
        state = "under way", len(thread.answers.keys() - timers)  # the fold drops those with their step
    else:
        state = (
            thread.status,
            thread.since if thread.status == "failed" else None,
            [id for id, question in thread.questions.items() if question.takes_answer],
            len(thread.children),
            sum(effect.undoable and effect.state == "completed" for effect in thread.effects.values()),
        )
    entered = [digest(effect.result) for effect in thread.effects.values() if effect.correctable]
    return hashed(thread.seed, thread.run, state, entered)[:16]
