"""What cancelling a thread would undo."""

from msgspec import Struct

from foldline.kernel.model import Effect, Thread
from foldline.kernel.values import plain
from foldline.projections.brief import brief_effect
from foldline.projections.etag import etag
from foldline.projections.ledger import EffectRecord, effect_record
from foldline.projections.signals import ChildSummary, children_of

_MOST_LISTED = 200


class Effects(Struct):
    count: int
    newest: list[EffectRecord]


class Undo(Struct):
    status: str
    cancelled: bool  # already, even if not all has been undone yet
    position: int
    etag: str
    undone: Effects  # in the order in which they would be
    kept: Effects  # they happened, and have no compensation
    unknown: Effects  # under way or in doubt: undone if they turn out to have happened
    children: list[ChildSummary]  # that would be cancelled too, with their own effects undone


def undo_of(thread: Thread) -> Undo:
    def listed(effects: list[Effect]) -> Effects:
        newest = effects[:_MOST_LISTED]
        return Effects(len(effects), [brief_effect(effect_record(thread, x, plain)) for x in newest])

    of_run = [x for x in thread.effects.values() if x.run == thread.run and not x.undoes]
    of_run.sort(key=lambda effect: effect.order, reverse=True)
    made = [effect for effect in of_run if effect.state == "completed" and not effect.unknown]
    return Undo(
        status=thread.status,
        cancelled=thread.undo is not None,
        position=thread.position,
        etag=etag(thread),
        undone=listed([effect for effect in made if effect.undoable]),
        kept=listed([effect for effect in made if not effect.undoable]),
        unknown=listed([effect for effect in of_run if effect.unknown]),
        children=[c for c in children_of(thread) if thread.children[c.thread_id].follows(thread.run)][
            :_MOST_LISTED
        ],
    )
