"""Tasks of one run that want a commit while another is under way share the next."""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec import Struct

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.driver.context import Visit, after_notes
from foldline.kernel.errors import LogError
from foldline.kernel.log.batching import Batcher, unwrap
from foldline.kernel.log.session import Rule, Session
from foldline.kernel.model import events as e
from foldline.kernel.model.thread import Thread
from foldline.kernel.values.form import encode

_MAX_BYTES = 2**20
"""A shared commit that has this many takes in no further task."""

Outcome = list[e.Event] | BaseException


class _Wish(Struct, frozen=True):
    rule: Rule
    visits: Sequence[Visit]
    fenced: bool
    variables: contextvars.Context  # a reducer may depend on them, as Decimal does


class SharedCommits(Batcher[_Wish, list[e.Event]]):
    """The rules are decided one after another, as they would be in commits of their own."""

    def __init__(self, session: Session) -> None:
        super().__init__(self._commit_all)
        self._session = session

    async def commit(
        self, executor: Executor, rule: Rule, visits: Sequence[Visit], fenced: bool
    ) -> list[e.Event]:
        wish = _Wish(rule, visits, fenced, contextvars.copy_context())
        if executor.blocks:
            return self.wait_for(wish)
        events: list[e.Event] = await executor.io_from(lambda end: self.submit(wish, partial(end, unwrap)))
        return events

    def _commit_all(self, wishes: list[_Wish]) -> Sequence[Outcome]:
        parts: list[list[e.Event]] = []
        forgets: list[Callable[[], None]] = []

        def together(thread: Thread, now: int) -> Iterator[e.Event]:
            del parts[:], forgets[:]
            owner, size, noted = thread.owner, 0, set[int]()
            for wish in wishes:
                if thread.owner != owner or size > _MAX_BYTES:
                    return
                visits = [visit for visit in wish.visits if id(visit.notes) not in noted]
                noted.update(id(visit.notes) for visit in visits)
                rule, forget = after_notes(visits, wish.rule)
                forgets.append(forget)
                parts.append([])
                for event in iter(partial(wish.variables.run, next, iter(rule(thread, now)), None), None):
                    parts[-1].append(event)
                    yield event
                size += len(encode(parts[-1]))

        def forget_all() -> None:
            for forget in forgets:
                forget()

        try:
            self._session.commit(together, True, forget_all)
        except BaseException as error:
            if parts and isinstance(error, LogError):  # the commit may be stored
                return [error] * len(parts)
            return [*map(self._commit_alone, wishes)]  # nothing is, and each is told only of its own fault
        return parts

    def _commit_alone(self, wish: _Wish) -> Outcome:
        rule, forget = after_notes(wish.visits, wish.rule)
        try:
            return wish.variables.run(self._session.commit, rule, wish.fenced, forget)
        except BaseException as error:
            return error
