"""Finding an effect by its logged name, in a process that has not called it. Nothing is imported."""

import functools
import gc
import types
import weakref
from collections.abc import Iterable, Iterator

from foldline.kernel.decide.effects import Policy
from foldline.kernel.driver.arguments import attributes_of
from foldline.kernel.model.thread import Effect
from foldline.kernel.plan.graph import Plan

ATTRIBUTE = "__foldline_effect__"
_DEFINED: weakref.WeakSet[Policy] = weakref.WeakSet()
_DEPTH, _WIDEST = 8, 200


def define(policy: Policy) -> None:
    _DEFINED.add(policy)


def is_defined(effect: Effect) -> bool:
    return any(policy.name == effect.name for policy in list(_DEFINED))


def find(plan: Plan, effect: Effect) -> list[Policy]:
    """The candidates. Namesakes are told apart by where they were defined, then by the graph's use."""
    found = named(effect)
    if len(found) > 1:
        used = set(_reachable(action.call or action.acall for action in plan.actions()))
        if mine := [policy for policy in found if policy in used]:
            return mine
        del found
        gc.collect()  # a namesake may be garbage that only a cycle keeps, as after a reload
        return named(effect)
    return found


def named(effect: Effect) -> list[Policy]:
    namesakes = [policy for policy in list(_DEFINED) if policy.name == effect.name]
    return [policy for policy in namesakes if policy.origin == effect.origin] or namesakes


def _reachable(roots: Iterable[object]) -> Iterator[Policy]:
    level, seen = list(roots), set[int]()
    for _ in range(_DEPTH):
        following: list[object] = []
        for item in level:
            if id(item) not in seen:
                seen.add(id(item))
                if isinstance(item, types.FunctionType) and ATTRIBUTE in vars(item):
                    yield vars(item)[ATTRIBUTE]
                else:
                    following += _used_by(item)
        level = following


def _used_by(item: object) -> Iterable[object]:
    """What the source of a function names, or what an object holds."""
    if isinstance(item, types.FunctionType):
        names = _names(item.__code__)
        named = [item.__globals__[name] for name in names if name in item.__globals__]
        modules = [vars(module) for module in named if isinstance(module, types.ModuleType)]
        members = [module[name] for module in modules for name in names if name in module]
        return [*named, *members, *attributes_of(item).values(), *vars(item).values()]
    if isinstance(item, types.MethodType):
        return item.__func__, item.__self__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, types.ModuleType | type):
        return ()
    held = item if isinstance(item, dict | list | tuple | set) else attributes_of(item)
    return () if len(held) > _WIDEST else list(held.values() if isinstance(held, dict) else held)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(code.co_names).union(*inner)
