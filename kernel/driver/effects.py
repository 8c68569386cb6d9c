"""Making a call at most once: the intent is durable first, and the outcome after."""

import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.control import NOT_DONE
from foldline.kernel.decide import effects as rules
from foldline.kernel.decide.effects import Move, Policy
from foldline.kernel.driver import keys
from foldline.kernel.driver.context import EFFECT_KEY, Context, Halt, current, surroundings
from foldline.kernel.errors import (
    EffectConflict,
    InvalidArgument,
    LimitExceeded,
    OutsideRun,
    ThreadErased,
    UnstorableValue,
)
from foldline.kernel.log.session import KeyClaimed
from foldline.kernel.model import events as e
from foldline.kernel.model.ids import call_id, checked_id, hashed
from foldline.kernel.model.thread import Effect, Thread
from foldline.kernel.values import Stored, digest, freeze, freeze_error, thaw, thaw_error


async def call_effect(
    executor: Executor, policy: Policy, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """What an `@effect` does when a node calls it."""
    context = current(f"effect {policy.name}")
    if context.loop.run.event_store is None:
        raise OutsideRun(
            f"effect {policy.name} needs a log: compile the graph with checkpointer=connect(url)"
        )
    try:
        stored = freeze([list(args), kwargs])
    except (UnstorableValue, LimitExceeded) as error:
        raise type(error)(f"an argument of effect {policy.name} cannot be logged: {error}") from None
    slot = context.slot(policy.name, digest(stored)[:16])
    thread = context.thread
    if (known := thread.effects.get(call_id(context.id, slot))) is not None:
        key = known.key
    elif policy.key is not None:
        key = checked_id(policy.key(*args, **kwargs), f"key of effect {policy.name}")
    else:
        key = hashed(thread.id, thread.seed, context.id, slot)
    call = Call(executor, context, policy, slot, key, stored)
    visit = context.visit
    visit.failure = None
    visit.busy.append(call)
    call.run.settling.add(call.id)
    try:
        if known is None or known.state == "void":
            context.require_no_renamed_record(policy.name)
            await context.require_no_other_record(executor, slot)
        effect = await call.settle()
        if effect.state == "failed" and not executor.blocks:
            await executor.sleep(
                call.event_store.clock, 0
            )  # calls gathered with it start first, on a replay too
    except (Exception, Halt):
        raise
    except (
        BaseException
    ):  # it was cancelled, perhaps by a timeout of the node's own, which the node may catch
        if (left := context.thread.effects.get(call.id)) is not None and left.unknown:
            context.cut_off += (call.id,)
            if visit.failure is None:  # else a task group passes on that failure, which must be logged
                visit.waits.append(call.id)
        raise
    finally:
        call.run.settling.discard(call.id)
        visit.busy.remove(call)
        visit.progress = time.monotonic()
    if effect.unknown:
        context.halt([effect.id])
    if effect.state == "failed":
        failure = call.error or thaw_error(effect.error, policy.fails_on)
        visit.failure = visit.failure or (failure, effect.id)  # `gather` raises the first
        raise failure
    return thaw(effect.result)


class Call:
    """Takes one effect as far as it can go: to a result, a sure failure or a doubt."""

    error: Exception | None = None  # a sure failure, as it was raised here

    def __init__(
        self,
        executor: Executor,
        context: Context,
        policy: Policy,
        slot: str,
        key: str,
        args: Stored,
        undoes: str | None = None,
    ) -> None:
        self.executor, self.context, self.policy = executor, context, policy
        self.slot, self.key, self.args, self.undoes = slot, key, args, undoes
        self.id = call_id(context.id, slot)
        self.seed = context.thread.seed
        self.run = context.loop.run
        assert self.run.event_store is not None
        self.event_store = self.run.event_store
        self.run.policies[self.id] = policy

    async def settle(self, *, only_doubts: bool = False) -> Effect:
        """With `only_doubts`, a call that did not happen is not made again."""
        asked = waited = False
        logged: Effect | None = None  # as its own commit left it; a read would wait for those of others
        while True:
            effect = logged or await self.context.aread(
                self.executor, lambda thread: thread.effects.get(self.id)
            )
            logged = None
            if only_doubts and effect and not effect.unknown:
                return effect
            move = rules.next_move(effect, self.policy, asked)
            if move is Move.CALL:
                if effect and effect.tries and effect.state != "not_done" and not waited:
                    clock = self.event_store.clock
                    due = effect.at / 1e6 + self.policy.attempts.pause(effect.tries, clock.chance())
                    await self.executor.sleep(clock, max(due - clock.now() / 1e6, 0))
                    waited = True
                    continue
                logged = await self._attempt(effect, settling=only_doubts)
                asked = waited = False
                continue
            assert effect is not None
            if move is Move.DOUBT:
                await self._log(rules.doubted, effect.attempt, "its node was stopped during the call")
            elif move is Move.ASK:
                asked = True
                await self._reconcile(effect)
            elif move is Move.GIVE_UP:
                await self._log(_give_up, effect)
            elif move is Move.REFUSE:
                message = f"effect {effect.name} (key {effect.key}) was compensated; start a new run instead"
                self.context.halt(fatal=EffectConflict(message))
            else:
                if move is Move.STOP:
                    self.run.tried.add(self.id)
                return effect

    async def _log(self, rule: Callable[..., Iterable[e.Event]], *args: Any) -> Effect:
        """Outcomes need no ownership. One for a thread that was erased meanwhile is dropped."""
        after: list[Effect] = []

        def decide(thread: Thread, now: int) -> Iterator[e.Event]:
            effect = thread.effects.get(self.id)
            if effect is None or thread.seed != self.seed:
                raise ThreadErased(f"thread {thread.id} was erased while it ran")
            yield from rule(thread, effect, *args)
            after.append(thread.effects[self.id])

        await self.context.commit(self.executor, decide, fenced=False)
        return after[-1]

    async def _attempt(self, seen: Effect | None, settling: bool) -> Effect | None:
        context, policy = self.context, self.policy

        def intend(thread: Thread, now: int) -> Iterator[e.Event]:
            context.check()
            stopping = thread.disputes if settling or self.undoes else thread.stopping
            if stopping:
                context.halt()
            if _unchanged(thread.effects[self.id], seen) if seen else self.id not in thread.effects:
                if policy.key is not None:
                    keys.require_free(thread, self)
                yield rules.intent(
                    policy, seen, (context.id, self.slot, self.key), self.args, self.undoes, now
                )
                if self.undoes and not seen:
                    yield from rules.hold_if_shared(thread, thread.effects[self.id], self.undoes)

        try:
            events = await context.commit(self.executor, intend)
        except KeyClaimed:
            events = None
        if events is None:
            await keys.reuse(self)
            return None
        if not events or not isinstance(intent := events[-1], e.EffectIntended):
            return None
        tries = (seen.tries if seen else 0) + 1
        self.error = None
        self.run.tried.discard(self.id)
        self.event_store.calling.append(self.key)
        if policy.timeout is None:
            return await self._send(intent, tries)
        job = self.executor.spawn(self._send(intent, tries))
        await job.bell.wait(policy.timeout)
        if job.done:
            return job.result()
        # It runs on, and its result will still settle the doubt.
        await self._log(rules.doubted, intent.attempt, f"no reply within its timeout of {policy.timeout:g} s")
        return None

    async def _send(self, intent: e.EffectIntended, tries: int) -> Effect:
        policy, attempt = self.policy, intent.attempt
        try:
            try:
                value = await self._call_user(policy.function, "effect", intent.deadline)
            except _TooLate:
                return await self._log(rules.never_sent, attempt)
            except policy.fails_on as error:
                assert isinstance(error, Exception)
                self.error = error
                final = not policy.retries(error, tries)
                return await self._log(rules.surely_failed, attempt, freeze_error(error), final)
            except Exception as error:
                self.run.causes[self.id] = error
                return await self._log(rules.doubted, attempt, f"the call raised {_described(error)}")
            else:
                return await self._succeeded(attempt, value)
        finally:
            self.event_store.calling.remove(self.key)

    async def _succeeded(self, attempt: int, value: Any) -> Effect:
        result, problem = None, None
        try:
            if value is NOT_DONE:
                raise UnstorableValue("NOT_DONE is for reconcile=; an effect raises one of its fails_on")
            result = freeze(value)
        except (UnstorableValue, LimitExceeded) as error:
            problem = f"it returned, but its result cannot be logged: {error}"

        try:
            return await self._log(rules.succeeded, attempt, result, problem, True)
        except KeyClaimed:
            return await self._log(rules.succeeded, attempt, result, problem, False)

    async def _reconcile(self, effect: Effect) -> None:
        assert self.policy.reconcile is not None
        running, asked_at = self.key in self.event_store.calling, self.event_store.clock.now()
        job = self.executor.spawn(self._call_user(self.policy.reconcile, "reconcile"))
        await job.bell.wait(max(self.policy.timeout or 0, _LEAST_TIME_TO_RECONCILE))
        if not job.done:
            job.cancel()
            return
        try:
            value = job.result()
            if value is None or value is False:
                raise InvalidArgument(
                    f"reconcile= of effect {effect.name} returned {value}; it must return NOT_DONE, or the "
                    "call's result (True if it has none)"
                )
            found = value if value is NOT_DONE else freeze(value)
        except Exception as error:  # the doubt stays
            self.run.causes[self.id] = error
        else:
            await self._log(rules.reconciled, effect.attempt, found, asked_at, running)

    async def _call_user(self, function: Callable[..., Any], kind: str, deadline: int | None = None) -> Any:
        """Each call gets its own copy of the arguments, exactly as they were logged."""
        args, kwargs = thaw(self.args)

        def call() -> Any:
            if deadline is not None and self.event_store.clock.now() >= deadline:
                raise _TooLate
            return function(*args, **kwargs)

        token = EFFECT_KEY.set(None)  # it changes inside the `try`, so that Ctrl-C cannot leave it set
        try:
            EFFECT_KEY.set(self.key)
            with surroundings(self.context, kind, self.policy.name):
                if inspect.iscoroutinefunction(function):
                    return await self.executor.call(None, call)
                value = await self.executor.call(call, None)
                return await self.executor.call(None, lambda: value) if inspect.isawaitable(value) else value
        finally:
            EFFECT_KEY.reset(token)


_LEAST_TIME_TO_RECONCILE = 10.0


class _TooLate(Halt):
    """The intent's deadline passed before the call could start."""


def _unchanged(effect: Effect, seen: Effect) -> bool:
    return (effect.state, effect.attempt, effect.dispute) == (seen.state, seen.attempt, seen.dispute)


def _give_up(thread: Thread, effect: Effect, seen: Effect) -> Iterator[e.Event]:
    if _unchanged(effect, seen):
        yield rules.given_up(effect, f"its {effect.tries} attempts are used up")


def _described(error: Exception) -> str:
    stored = freeze_error(error)
    return f"{stored['type']}: {stored['message']}"[:1000]
