"""Time zones. Those of other libraries come back as the standard library's `ZoneInfo` or `timezone`."""

from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from foldline.kernel.values.form import Refused


def split_zone(zone: tzinfo) -> list[Any]:
    if type(zone) is ZoneInfo and zone.key is not None:
        return [zone.key]
    offset = None if isinstance(zone, ZoneInfo) else zone.utcoffset(None)
    if offset is None:
        if named := _equivalent(zone):
            return [named.key]
        raise Refused(f"a time zone of type {type(zone).__name__} with no IANA name and no fixed offset")
    name = zone.tzname(None) if type(zone) is timezone else None
    return [None if name == timezone(offset).tzname(None) else name, offset // timedelta.resolution]


UTC_PARTS = split_zone(UTC)


def build_zone(parts: list[Any]) -> tzinfo:
    if len(parts) == 1:
        return ZoneInfo(parts[0])
    name, offset = parts[0], timedelta(microseconds=parts[1])
    return timezone(offset) if name is None else timezone(offset, name)


def _equivalent(zone: tzinfo) -> ZoneInfo | None:
    """pytz keeps a zone's IANA name, and dateutil the path of its file."""
    name = getattr(zone, "zone", None) or getattr(zone, "_filename", None)
    try:
        return ZoneInfo(name.rpartition("zoneinfo/")[2]) if isinstance(name, str) else None
    except (ValueError, LookupError, OSError):
        return None


def split_clock(value: datetime | time) -> list[Any]:
    zone = value.tzinfo
    if zone is None:
        return [value.isoformat(), value.fold]
    if zone is UTC:
        return [value.isoformat(), value.fold, *UTC_PARTS]
    if not isinstance(zone, ZoneInfo) and isinstance(value, datetime) and zone.utcoffset(None) is None:
        value = _in_standard_zone(value, zone)
    return [value.isoformat(), value.fold, *split_zone(value.tzinfo or zone)]


def _in_standard_zone(value: datetime, zone: tzinfo) -> datetime:
    """The same instant and local time: in the same zone if it has a name, else at a fixed offset."""
    offset = value.utcoffset()
    if named := _equivalent(zone):
        for fold in (value.fold, 1 - value.fold):
            if (moved := value.replace(tzinfo=named, fold=fold)).utcoffset() == offset:
                return moved
    return value if offset is None else value.replace(tzinfo=timezone(offset))
