"""What tools change in the object that they share: `deps` in Pydantic AI, `context` in the Agents SDK.

A recorded tool does not run again, so its changes are recorded with its result and restored on replay.
"""

from contextlib import suppress
from typing import Any

from foldline.kernel.errors import LimitExceeded, UnstorableValue
from foldline.kernel.values import digest, freeze

Changes = tuple[int, dict[Any, Any], list[Any]]
"""A version, the fields with new values, and the fields that were removed."""


def _fields(shared: Any) -> dict[Any, Any]:
    if isinstance(shared, dict):
        return shared
    if isinstance(shared, list | set):
        return {"items": shared}
    names = [*getattr(shared, "__dict__", ()), *getattr(shared, "__slots__", ())]
    return {name: getattr(shared, name) for name in names if name[0] != "_" and hasattr(shared, name)}


def _digests(shared: Any) -> dict[Any, str]:
    digests = {}
    for name, value in _fields(shared).items():
        with suppress(UnstorableValue, LimitExceeded):  # a client or a connection
            digests[name] = digest(freeze(value))
    return digests


def fingerprint(shared: Any) -> dict[Any, str]:
    """A digest of the object, or else of each of its storable fields."""
    return _digests({"": shared}) or _digests(shared)


class Dependencies:
    def __init__(self, shared: Any) -> None:
        self._shared = shared
        self._digests = _digests(self._shared)
        self._versions: dict[Any, int] = {}

    def changes(self) -> Changes:
        """What has changed since the last call."""
        before, self._digests = self._digests, _digests(self._shared)
        fields = _fields(self._shared)
        changed = {name: fields[name] for name, now in self._digests.items() if before.get(name) != now}
        removed = [name for name in before if name not in fields]
        version = max(self._versions.values(), default=0) + 1
        self._versions |= dict.fromkeys([*changed, *removed], version)
        return version, changed, removed

    def restore(self, changes: Changes) -> None:
        """Parallel tools replay in any order, so a field keeps the value with the highest version."""
        version, changed, removed = changes
        for name in [*changed, *removed]:
            if self._versions.get(name, 0) >= version:
                continue
            self._versions[name] = version
            if name in changed:
                self._assign(name, changed[name])
                self._digests[name] = digest(freeze(changed[name]))
            else:
                self._remove(name)
                self._digests.pop(name, None)

    def _assign(self, name: Any, value: Any) -> None:
        """A container is refilled, since the node may hold another reference to it."""
        old = _fields(self._shared).get(name)
        if isinstance(old, list) and isinstance(value, list):
            old[:] = value
        elif isinstance(old, dict | set) and type(value) is type(old):
            old.clear()
            old.update(value)
        elif isinstance(self._shared, dict):
            self._shared[name] = value
        else:
            object.__setattr__(self._shared, name, value)  # a frozen object's field can change in place

    def _remove(self, name: Any) -> None:
        if isinstance(self._shared, dict):
            self._shared.pop(name, None)
        elif name in _fields(self._shared):
            delattr(self._shared, name)
