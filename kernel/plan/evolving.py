"""State that was stored under an earlier schema: keys that were renamed, and text that became an enum."""

from collections.abc import Iterable, Mapping

from foldline.kernel.model.events import Output
from foldline.kernel.patches import MISSING
from foldline.kernel.plan.graph import Codec, Plan
from foldline.kernel.values import Stored, freeze, losses, thaw
from foldline.kernel.values.form import Code


def stored_value(plan: Plan, values: Mapping[str, Stored], name: str) -> Stored:
    """A key's value, also if it is still stored under an alias; else MISSING."""
    if name in values:
        return values[name]
    return next((values[old] for old, new in plan.aliases.items() if new == name and old in values), MISSING)


def as_declared(
    plan: Plan, codec: Codec, values: Mapping[str, Stored], keys: Iterable[str]
) -> dict[str, Stored]:
    """The state, with these keys under today's names and with today's enums."""
    state = dict(values)
    for name in plan.evolving.intersection(keys):
        if (stored := stored_value(plan, values, name)) is MISSING:
            continue
        state[name], upgrade = stored, plan.keys[name].upgrade
        if upgrade and codec.exact and getattr(stored, "code", None) not in (Code.INSTANCE, Code.AS_WRITTEN):
            old = thaw(stored)
            if (new := upgrade(old, None)) is not old:
                state[name] = freeze(new)
    return state


def output_of(plan: Plan) -> Output:
    """What a reader that has no graph must know to give the graph's output."""
    keys = plan.output.keys
    unlogged = (key for key in keys if key in plan.unwritten and key not in plan.initials)
    return Output([*keys], plan.bare, plan.aliases, {key: freeze(plan.unwritten[key]()) for key in unlogged})


def schema_losses(plan: Plan, values: Mapping[str, Stored]) -> list[str]:
    """What this graph would drop or misread of a stored state, as sentences."""
    found = []
    for stored_name, stored in values.items():
        name = plan.aliases.get(stored_name, stored_name)
        if name not in plan.keys:
            found.append(f"the state no longer has the key {name!r}, so its value would be dropped")
        elif name == stored_name or name not in values:
            found += losses(stored, f"state[{name!r}]", plan.keys[name].upgrade)
    return found
