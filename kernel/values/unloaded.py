"""What a reader gets in place of an instance whose class it lacks."""

from typing import Any

from foldline.kernel.values.form import TYPE


class Unloaded:
    """The name and fields of a stored instance. Writing it back stores the instance unchanged."""

    __slots__ = ("_rest", "fields", "name", "reason")

    def __init__(
        self, name: str, fields: dict[str, Any], rest: dict[str, Any] | None = None, why: str = ""
    ) -> None:
        self.name, self.fields, self._rest = name, fields, rest or {}
        self.reason = f"a stored {name} cannot be opened: " + (
            why
            or "this program has not loaded that class. Import it, or if it has moved, pass it in "
            "connect(types=...)"
        )

    def parts(self) -> dict[str, Any]:
        return {TYPE: self.name, **self.fields, **self._rest}

    def __eq__(self, other: object) -> bool:
        return type(other) is Unloaded and (self.name, self.fields) == (other.name, other.fields)

    def __hash__(self) -> int:
        # It may stand in for a member of a set, or for a key, whatever its fields hold.
        simple = (item for item in self.fields.items() if type(item[1]) in (str, int, float, bool, bytes))
        return hash((self.name, frozenset(simple)))

    def __repr__(self) -> str:
        return f"Unloaded({self.name!r}, {self.fields!r})"

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_") or attribute in self.__slots__:
            raise AttributeError(attribute)
        raise AttributeError(f"cannot read .{attribute}, only .fields: {self.reason}")
