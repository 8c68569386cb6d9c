"""Keeping what a node or a `@task` gave for an input, so that equal input does not run it again."""

from collections.abc import Callable
from hashlib import blake2b
from typing import Any

from foldline.kernel.concurrency.executor import Executor
from foldline.kernel.control import UNSET, CachePolicy
from foldline.kernel.errors import InvalidArgument, UnstorableValue
from foldline.kernel.plan.graph import Node, Plan
from foldline.kernel.values import digest, freeze


def namespace_of(plan: Plan, node: Node) -> tuple[str, ...]:
    """Graphs may share a cache, and their nodes a name."""
    origin = (str(getattr(node.source, part, "")) for part in ("__module__", "__qualname__"))
    return ("nodes", plan.name, ".".join(origin), node.name)


class Entry:
    """The place in a cache for one call."""

    def __init__(
        self, cache: Any, namespace: tuple[str, ...], policy: CachePolicy, /, *args: Any, **kwargs: Any
    ) -> None:
        self._cache, self._ttl = cache, policy.ttl
        self._key = (namespace, _key(policy, namespace[-1], args, kwargs))

    async def get(self, executor: Executor) -> Any:
        """UNSET if nothing is kept."""
        return (await self._ask(executor, self._cache.get, [self._key])).get(self._key, UNSET)

    async def put(self, executor: Executor, value: Any) -> None:
        await self._ask(executor, self._cache.set, {self._key: (value, self._ttl)})

    async def _ask(self, executor: Executor, method: Callable[[Any], Any], argument: object) -> Any:
        return (
            await executor.io(method, argument)
            if getattr(self._cache, "blocking", True)
            else method(argument)
        )


def _key(policy: CachePolicy, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    if policy.key_func is None:
        try:
            return digest(freeze([list(args), kwargs]))
        except UnstorableValue as error:
            advice = "give its CachePolicy a key_func"
            raise UnstorableValue(f"the input of {name} makes no cache key ({error}); {advice}") from None
    key = policy.key_func(*args, **kwargs)
    if not isinstance(key, str | bytes):
        raise InvalidArgument(f"the key_func of {name} must return text or bytes, not {key!r:.80}")
    return blake2b(key.encode(errors="surrogatepass") if isinstance(key, str) else key).hexdigest()[:32]
