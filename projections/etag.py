"""A thread's etag: a digest of what a person decides by when they cancel or retry it."""

from foldline.kernel.model import Thread, hashed


def etag(thread: Thread) -> str:
    """It changes with the run, its status, its open questions and the effects that a cancel would undo.

    It stays the same while a run is under way between two pauses, or a busy run could never be cancelled.
    """
    state: object
    if thread.status in ("ready", "running"):
        state = "under way", len(thread.answers)
    else:
        state = (
            thread.status,
            thread.since if thread.status == "failed" else None,
            [id for id, question in thread.questions.items() if question.takes_answer],
            sum(effect.undoable and effect.state == "completed" for effect in thread.effects.values()),
        )
    return hashed(thread.seed, thread.run, state)[:16]
