"""The `version=` and `migrations=` of `compile`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from foldline.kernel.errors import InvalidGraph


def checked_versions(version: object, migrations: object) -> tuple[int, dict[int, Callable[[Any], Any]]]:
    """A graph that declares no version has version 0. The migrations come in order."""
    if version is None:
        version = 0
    elif type(version) is not int or not 0 < version < 2**53:
        raise InvalidGraph(f"version is a whole number from 1 that each release raises, not {version!r:.80}")
    if migrations is None:
        return version, {}
    if not isinstance(migrations, Mapping):
        raise InvalidGraph(f"migrations is a dict of versions to functions, not {migrations!r:.80}")
    for target, function in migrations.items():
        if type(target) is not int or not 0 < target <= version:
            raise InvalidGraph(
                f"a migration leads to a version from 1 to the graph's version=, not {target!r:.80}"
            )
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise InvalidGraph(f"the migration to version {target} must be a plain function of the state")
    return version, dict(sorted(migrations.items()))
