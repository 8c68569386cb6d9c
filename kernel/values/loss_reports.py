"""What today's classes would drop or misread of a stored value. The deploy check reports it."""

from collections.abc import Iterator

from msgspec.msgpack import Ext

from foldline.kernel.values.classes import layout_for_parts
from foldline.kernel.values.enums import Upgrade
from foldline.kernel.values.form import TYPE, Code, Stored, bare_name, unpack
from foldline.kernel.values.layouts import AS_WRITTEN, split_parts
from foldline.kernel.values.thawing import thaw
from foldline.kernel.values.unloaded import Unloaded


def losses(stored: Stored, where: str = "the value", upgrade: Upgrade | None = None) -> list[str]:
    """One sentence for each kind of loss, with the first place where it occurs."""
    found: dict[str, str] = {}
    for place, problem in (*_misfits(stored, where, upgrade), *_walk(stored, where)):
        found.setdefault(problem, place)
    return [f"{place}: {problem}" for problem, place in found.items()]


def _walk(stored: Stored, place: str) -> Iterator[tuple[str, str]]:
    if type(stored) is list:
        for index, item in enumerate(stored):
            yield from _walk(item, f"{place}[{index}]")
    elif type(stored) is dict:
        for key, item in stored.items():
            yield from _walk(item, f"{place}[{key!r}]")
    elif type(stored) is Ext:
        payload = unpack(stored)
        if stored.code != Code.INSTANCE:
            yield from _walk(payload, place)
            return
        yield from _of_instance(stored, payload, place)
        for name, item in payload.items():
            yield from _walk(item, place if name.startswith("$") else f"{place}.{name}")


def _of_instance(stored: Ext, payload: dict[str, Stored], place: str) -> Iterator[tuple[str, str]]:
    if isinstance(value := thaw(stored), Unloaded):
        yield place, value.reason
        return
    name = payload[TYPE]
    fields, rest = split_parts(payload)
    if layout := layout_for_parts(name, thaw(fields)):
        for field in layout.dropped(fields):
            yield place, f"{bare_name(name)} no longer has the field {field!r}, so its value would be dropped"
        for field, upgrade in layout.upgrades.items() if AS_WRITTEN not in rest else ():
            yield from _misfits(fields.get(field), f"{place}.{field}", upgrade)


def _misfits(stored: Stored, place: str, upgrade: Upgrade | None) -> list[tuple[str, str]]:
    found: list[tuple[str, str]] = []
    if upgrade is not None and getattr(stored, "code", None) != Code.AS_WRITTEN:
        upgrade(thaw(stored), lambda v, kind: found.append((place, f"{v!r:.60} is no {kind.__name__}")))
    return found
