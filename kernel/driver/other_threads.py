"""A graph that a node calls under a thread id of its own. It is called once, however often the node runs."""

from typing import Any

import msgspec

from foldline.kernel.control import UNSET, Command
from foldline.kernel.decide import records
from foldline.kernel.driver import identity
from foldline.kernel.driver.arguments import digest_if_storable
from foldline.kernel.driver.context import Context
from foldline.kernel.driver.run import Run
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import call_id, hashed
from foldline.kernel.model.thread import Question

_NAME = "thread"


class NestedRun(Run):
    """The caller records its outcome. Until it has, the called thread knows a repeat by `call`."""

    def __init__(self, caller: Context, *args: Any) -> None:
        super().__init__(*args)
        given = self.input
        if isinstance(given, Command):
            given = [None if given.resume is UNSET else given.resume, given.update]
        content = hashed(
            self.loop.settings.thread_id, self.loop.settings.checkpoint, digest_if_storable(given)
        )
        self._caller, self._slot = caller, identity.take_slot(caller, f"{_NAME}#{content[:16]}")
        self.call = hashed(caller.thread.id, caller.thread.seed, caller.id, self._slot)

    async def execute(self) -> None:
        caller, executor, slot = self._caller, self.loop.executor, self._slot
        if type(known := caller.thread.results.get(call_id(caller.id, slot))) is e.CallCompleted:
            self.values, questions, _ = known.result
            self.questions = msgspec.msgpack.decode(questions, type=list[Question])
            self.session.close()
            return
        if slot not in caller.thread.calls.get(caller.id, ()):
            await identity.require_no_other_call(caller, executor, _NAME, self._may_have_made_calls)
            identity.keep_caught_failures(caller)
            await caller.submit(executor, records.note, caller.id, e.CallStarted(caller.id, slot))
        await super().execute()
        outcome = [self.values, msgspec.msgpack.encode(self.questions), bool(self.session.thread.effects)]
        caller.note(e.CallCompleted(caller.id, slot, outcome))

    def _may_have_made_calls(self, slot: str) -> bool:
        """One that made no effect is not in the way, so such a graph may get a fresh id each time."""
        known = self._caller.thread.results.get(call_id(self._caller.id, slot))
        return not isinstance(known, e.CallCompleted) or bool(known.result[2])
