"""Finding the skills under a directory."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from foldline.kernel.errors import FoldlineError
from foldline.skills import front_matter
from foldline.skills.folder import read_text

_DEPTH = 4


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    allowed_tools: tuple[str, ...] | None
    """None if the skill does not say."""
    path: Path
    """Its SKILL.md."""
    source: str
    """'user' or 'project'."""


@dataclass(frozen=True)
class BrokenSkill:
    path: Path
    cause: str

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


def discover(directory: Path, source: str, max_bytes: int) -> Iterator[Skill | BrokenSkill]:
    seen: set[Path] = set()

    def visit(place: Path, depth: int) -> Iterator[Skill | BrokenSkill]:
        folder = Path(os.path.realpath(place))  # a skill's folder may itself be a link
        if folder in seen:
            return
        seen.add(folder)
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            yield BrokenSkill(place, f"it cannot be read as a folder: {error.strerror}")
            return
        if file := next((name for name in names if name.lower() == "skill.md"), None):
            try:
                fields = front_matter.parse(read_text(folder, file, max_bytes), place.name)
            except FoldlineError as error:
                yield BrokenSkill(place / file, str(error))
            else:
                yield Skill(*fields, folder / file, source)
            return
        for name in names:
            if name.lower() in ("skill.md.txt", "skill.md.md"):  # an editor added the second ending
                yield BrokenSkill(place / name, "rename it to SKILL.md")
            elif depth < _DEPTH and not name.startswith(".") and not os.path.isfile(place / name):
                yield from visit(place / name, depth + 1)

    return visit(directory, 0)
