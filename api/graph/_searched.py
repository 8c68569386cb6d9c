"""Checks the keys of `compile(search=...)`."""

from collections.abc import Iterable

from foldline._inputs.search_keys import checked_keys
from foldline.kernel.errors import InvalidGraph
from foldline.kernel.plan import WHOLE, Plan


def searched_keys(plan: Plan, search: Iterable[str]) -> tuple[str, ...]:
    keys = checked_keys(search)
    for key in () if WHOLE in plan.keys else keys:
        root = key if key in plan.keys else key.partition(".")[0]
        if root not in plan.keys:
            import difflib

            close = difflib.get_close_matches(root, plan.keys, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise InvalidGraph(f"search names {root!r}, which is not a key of the state.{hint}")
        if plan.keys[root].untracked:
            raise InvalidGraph(f"search names {root!r}, whose value is untracked, and so is not in the log")
    return keys
