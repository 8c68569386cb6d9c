"""Making a call at most once: the intent is durable first, and the outcome after."""

import contextvars
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.control import NOT_DONE, Failed
from foldline.kernel.decide import effects as rules
from foldline.kernel.decide.effects import Caller, Failure, Move, Policy
from foldline.kernel.driver import delays, keys, transactions
from foldline.kernel.driver.admission import Admission
from foldline.kernel.driver.context import EFFECT_KEY, Context, Halt, wrappers_around
from foldline.kernel.errors import EffectConflict, InvalidArgument, LimitExceeded, UnstorableValue
from foldline.kernel.log.readonly import REPLAYING
from foldline.kernel.log.session import KeyClaimed
from foldline.kernel.model.fold import Tx
from foldline.kernel.model.ids import key_label
from foldline.kernel.model.thread import Call, Effect
from foldline.kernel.values import Stored, describe_error, freeze, freeze_error, thaw_error

_LEAST_TIME_TO_RECONCILE = 10.0


def stored_verdict(verdict: Any) -> Stored:
    """What `reconcile` or a person says of a call in doubt: its result, NOT_DONE or Failed."""
    if type(verdict) is not Failed:
        return verdict if verdict is NOT_DONE else freeze(verdict)
    if isinstance(verdict.error, Exception):
        return Failure(freeze_error(verdict.error))
    name, _, message = verdict.error.partition(": ")
    name, message = (name, message) if name.isidentifier() else ("Failed", verdict.error)
    return Failure(freeze_error(Exception(message)) | {"type": name, "class": ""})


class EffectRunner:
    """Takes one effect as far as it can go: to a result, a sure failure or a doubt."""

    error: Exception | None = None  # a sure failure, as it was raised here
    _admission: Admission | None = None  # for the next attempt, until that takes it

    def __init__(self, executor: Executor, context: Context, policy: Policy, call: Call) -> None:
        self.executor, self.context, self.policy, self.call = executor, context, policy, call
        self.run = run = context.loop.run
        assert run.event_store is not None
        self.event_store, self._seed = run.event_store, run.session.thread.seed
        run.policies[call.id] = policy

    def failure(self, effect: Effect) -> Exception:
        """The first run is given the exception as the log has it, so that a replay takes the same branch."""
        known = (*self.policy.fails_on, type(self.error)) if self.error else self.policy.fails_on
        failure = thaw_error(effect.error, known[::-1])
        if self.error is not None:
            failure.__traceback__ = self.error.__traceback__
        return failure

    async def settle(self, *, only_doubts: bool = False) -> Effect:
        """With `only_doubts`, a call that did not happen is not made again."""
        try:
            return await self._settle(only_doubts)
        finally:
            if self._admission:
                self._admission.end()

    async def _settle(self, only_doubts: bool) -> Effect:
        executor, context, policy, clock = self.executor, self.context, self.policy, self.event_store.clock
        asked = backed_off = False
        unlimited = policy.quota is None or REPLAYING.get()
        while True:
            skew = self.event_store.leases.skew(clock.now()) if policy.reconcile else 0
            if skew is None:
                skew = await self._read(self.event_store.leases.measure_skew, clock)
            try:
                caller = Caller(
                    asked, backed_off, only_doubts, self.run.active, skew, unlimited or bool(self._admission)
                )
                if policy.transactional:
                    advance = partial(self._advance, caller=caller)
                    move, effect, self.error = await transactions.transact(
                        executor, context, policy, self.call.args, advance, self.event_store.retry_seconds
                    )
                else:
                    move, effect = await context.submit(executor, self._advance, caller)
            except KeyClaimed:
                move, effect = "share", None
            admission, self._admission = self._admission, None
            if admission and move != "call":
                admission.end()
            if move == "call":
                effect = effect if policy.transactional else await self._attempt(effect, admission)
                if effect.state in ("completed", "failed") and effect.dispute is None:
                    return effect
                asked = backed_off = False
            elif move == "back_off":
                await delays.back_off(executor, context, self._next(effect, only_doubts), policy.due(effect))
                backed_off = True
            elif move == "admit":
                assert policy.quota is not None
                upcoming = self._next(effect, only_doubts)
                self._admission = Admission(self.event_store, context, upcoming, policy.quota)
                await self._admission.wait(executor)
            elif move == "ask":
                await self._reconcile(effect)
                asked = True
            elif move == "share":
                await keys.share(executor, context, self.call)
            elif move == "halt":
                context.halt()
            elif move == "refuse":
                message = f"effect {effect.name} (key {effect.key}) was compensated; start a new run instead"
                context.halt(fatal=EffectConflict(message))
            else:
                if move == "stop":
                    self.run.tried.add(effect.id)
                    schema = policy.returns and policy.returns.schema
                    if schema is not None or effect.result_schema is not None:
                        await self._report(rules.declare_result, schema)
                return effect  # type: ignore[no-any-return]

    def _next(self, effect: Effect | None, only_doubts: bool) -> delays.Attempt:
        number, in_node = effect.attempt + 1 if effect else 1, not (only_doubts or self.call.undoes)
        return delays.Attempt(self.call.id, self.policy.name, number, in_node)

    def _advance(self, tx: Tx, caller: Caller) -> tuple[Move, Effect | None]:
        self.context.check()  # as the commit is decided, so that no intent follows a stop
        return rules.advance(tx, self.call, self.policy, caller)

    async def _read(self, function: Callable[..., Any], *args: Any) -> Any:
        return await keys.read_log(self.executor, self.context, self.event_store.with_retry, function, *args)

    def _report(self, rule: Callable[..., None], *args: Any) -> Awaitable[Effect]:
        call, seed = self.call.id, self._seed
        return self.context.submit(self.executor, rules.report, call, seed, rule, args, fenced=False)

    async def _attempt(self, intended: Effect, admission: Admission | None) -> Effect:
        """The call runs as a job if it may outlast its caller, by a timeout or because that is cancelled."""
        self.error, timeout = None, self.policy.timeout
        self.run.tried.discard(intended.id)
        if timeout is None and self.executor.blocks:
            return await self._send(intended, admission)
        leases = self.event_store.leases
        job = self.executor.spawn(self._send(intended, admission))
        try:
            await self.executor.wait(job, timeout)
        except BaseException:
            self.context.abandoned += (job.cancel,)
            raise
        finally:
            if overdue := not job.done:  # it runs on, and its result will still settle the doubt
                leases.calls.append(label := key_label(intended.key))
                job.on_done(partial(leases.end_call, label))
        if not overdue:
            return job.result()  # type: ignore[no-any-return]
        if self.policy.reconcile:
            await self.run.io(self.executor, leases.extend_call, label)
        return await self._report(
            rules.doubted, intended.attempt, f"no reply within its timeout of {timeout:g} s"
        )

    async def _send(self, intended: Effect, admission: Admission | None) -> Effect:
        policy, attempt = self.policy, intended.attempt
        try:
            value = await self._call_user(policy.function, "effect", intended.deadline, admission)
        except _DeadlinePassed:
            return await self._report(rules.never_sent, attempt)
        except policy.fails_on as error:
            assert isinstance(error, Exception)
            self.error, final = error, not policy.retries(error, intended.tries)
            return await self._report(rules.surely_failed, attempt, freeze_error(error), final)
        except Exception as error:
            self.run.causes[intended.id] = error
            return await self._report(
                rules.doubted, attempt, f"the call raised {describe_error(error)[:1000]}"
            )
        result, problem = None, None
        try:
            if value is NOT_DONE or type(value) is Failed:
                raise UnstorableValue(f"{value!r} is for reconcile=; an effect raises one of its fails_on")
            result = freeze(value)
        except (UnstorableValue, LimitExceeded) as error:
            problem = f"it returned, but its result cannot be logged: {error}"
        try:
            return await self._report(rules.succeeded, attempt, result, problem, True)
        except KeyClaimed:
            return await self._report(rules.succeeded, attempt, result, problem, False)

    async def _reconcile(self, effect: Effect) -> None:
        assert self.policy.reconcile is not None
        leases = self.event_store.leases
        running, asked_at = await self._read(
            lambda: (leases.is_calling(key_label(effect.key)), leases.database_time(self.event_store.clock))
        )
        job = self.executor.spawn(self._call_user(self.policy.reconcile, "reconcile"))
        await self.executor.wait(job, max(self.policy.timeout or 0, _LEAST_TIME_TO_RECONCILE))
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
            found = stored_verdict(value)
            if type(found) is Failure:
                failure = thaw_error(found.error, self.policy.fails_on)
                found = Failure(found.error, not self.policy.retries(failure, effect.tries))
        except Exception as error:  # the doubt stays
            self.run.causes[effect.id] = error
            await self._report(rules.reconcile_failed, describe_error(error)[:1000])
        else:
            await self._report(rules.reconciled, effect.attempt, found, asked_at, running)

    async def _call_user(
        self,
        function: Callable[..., Any],
        kind: str,
        deadline: int | None = None,
        admission: Admission | None = None,
    ) -> Any:
        """Each call gets its own copy of the arguments, exactly as they were logged."""

        def call() -> Any:
            if deadline is not None and self.event_store.clock.now() >= deadline:
                raise _DeadlinePassed
            if admission:
                admission.begin()
            return function(*args, **kwargs)

        token = EFFECT_KEY.set(None)  # it changes inside the `try`, so that Ctrl-C cannot leave it set
        try:
            args, kwargs = self.call.args
            args, kwargs = self.context.thaw(args), kwargs and self.context.thaw(kwargs)
            EFFECT_KEY.set(self.call.key)
            with wrappers_around(self.context, kind, self.policy.name):
                if inspect.iscoroutinefunction(function):
                    return await self.executor.call(None, call)
                # What it sets in context variables would be missing on a replay, so the node never sees it.
                value = await self.executor.call(contextvars.copy_context().run, None, call)
                return await self.executor.call(None, lambda: value) if inspect.isawaitable(value) else value
        finally:
            if admission:
                admission.end()
            EFFECT_KEY.reset(token)


class _DeadlinePassed(Halt):
    """The intent's deadline passed before the call could start."""
