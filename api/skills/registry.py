"""The registry of skills. A model sees it as a catalogue in its prompt, and as a tool that loads one."""

import html
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from foldline.kernel.driver import recorded
from foldline.kernel.errors import InvalidArgument, LimitExceeded, NotFound
from foldline.skills.discovery import BrokenSkill, Skill, discover
from foldline.skills.folder import read_text

Directories = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_USUAL = {"user": "~/.agents/skills", "project": ".agents/skills"}
_CATALOGUE_DESCRIPTION = 1024
_REFUSALS = (InvalidArgument, LimitExceeded, NotFound)

logger = logging.getLogger("foldline.skills")


class Skills:
    """The skills under the user's and the project's directories. Of two with one name, the project's wins."""

    def __init__(
        self,
        *,
        user: Directories | None = _USUAL["user"],
        project: Directories | None = _USUAL["project"],
        disabled: str | Iterable[str] = (),
        max_bytes: int = 256 * 2**10,
    ) -> None:
        if not isinstance(max_bytes, int) or max_bytes < 1:
            raise InvalidArgument(f"max_bytes must be a positive number of bytes, not {max_bytes!r}")
        self._max_bytes = max_bytes
        self._directories = [
            (source, Path(os.path.expanduser(directory)).absolute(), given is _USUAL[source])
            for source, given in (("user", user), ("project", project))
            for directory in ([given] if isinstance(given, str | os.PathLike) else given or ())
        ]
        # A name that is not there may be disabled in advance: machines differ in their users' skills.
        self._disabled = {disabled} if isinstance(disabled, str) else set(disabled)
        self.reload()

    def reload(self) -> None:
        """Read the directories again. What was disabled stays so."""
        skills: dict[str, Skill] = {}
        broken: list[BrokenSkill] = []
        for source, directory, optional in self._directories:
            if optional and not os.path.lexists(directory):
                continue
            here: dict[str, Skill] = {}
            for found in discover(directory, source, self._max_bytes):
                if isinstance(found, BrokenSkill):
                    broken.append(found)
                elif (first := here.setdefault(found.name, found)) is not found:
                    broken.append(
                        BrokenSkill(found.path, f"its name {found.name!r} is taken by {first.path}")
                    )
            skills |= here
        self._skills = dict(sorted(skills.items()))
        self.broken = tuple(dict.fromkeys(broken))
        for skill in self.broken:
            logger.warning("skipped the skill at %s", skill)

    def list(self, *, include_disabled: bool = False) -> Sequence[Skill]:
        return [
            skill for name, skill in self._skills.items() if include_disabled or name not in self._disabled
        ]

    def get(self, name: str) -> Skill:
        skill = self._find(name)
        if name in self._disabled:
            raise NotFound(f"the skill {name!r} is disabled")
        return skill

    def _find(self, name: str) -> Skill:
        if skill := self._skills.get(name):
            return skill
        for broken in self.broken:
            if broken.path.parent.name == name:
                raise NotFound(f"the skill {name!r} is broken: {broken.cause}")
        names = ", ".join(skill.name for skill in self.list()) or "none"
        raise NotFound(f"there is no skill {name!r}; the skills are: {names}")

    def search(self, query: str) -> Sequence[Skill]:
        """Enabled skills with any word of the query, best first. A word in the name counts double."""
        words = set(query.casefold().replace(",", " ").split())

        def score(skill: Skill) -> int:
            name, description = skill.name.casefold(), skill.description.casefold()
            return sum(2 if word in name else word in description for word in words)

        return sorted(filter(score, self.list()), key=score, reverse=True) if words else self.list()

    def disable(self, name: str) -> None:
        self._disabled.add(self._find(name).name)

    def enable(self, name: str) -> None:
        self._disabled.discard(name if name in self._disabled else self._find(name).name)

    def catalogue(self) -> str:
        """Names and descriptions for a prompt, or nothing if no skill is enabled. Recorded within a run."""
        return recorded("skills.catalogue", (), self._catalogue)

    def _catalogue(self) -> str:
        lines = []
        for skill in self.list():
            description = html.escape(skill.description[:_CATALOGUE_DESCRIPTION], quote=False)
            lines.append(f'<skill name="{skill.name}">{description}</skill>')
        advice = "Before you do a task that one of these skills covers, read it with the tool load_skill."
        return "\n".join([advice, "<skills>", *lines, "</skills>"]) if lines else ""

    def load(self, name: str, file: str = "") -> str:
        """The skill's SKILL.md, or another file of its folder. Within a run, a refusal is recorded too."""

        def attempt() -> tuple[str, str]:
            try:
                skill = self.get(name)
            except NotFound as error:
                return type(error).__name__, str(error)
            try:
                return "", read_text(skill.path.parent, file or skill.path.name, self._max_bytes)
            except _REFUSALS as error:
                return type(error).__name__, f"in the skill {name!r}, {error}"

        refusal, text = recorded("skills.load", (name, file), attempt)
        if refusal:
            raise next(kind for kind in _REFUSALS if kind.__name__ == refusal)(text)
        return text

    @property
    def tool(self) -> Callable[..., str]:
        """`load` for a model, which gets a refusal as text so that it can ask for something else."""

        def load_skill(name: str, file: str = "") -> str:
            """Read a skill's full instructions, or one of the files that they mention.

            Args:
                name: The skill's name, as the list of skills gives it.
                file: A path relative to the skill's folder. Leave it out for the instructions.
            """
            try:
                return self.load(name, file)
            except _REFUSALS as error:
                return f"Error: {error}"

        return load_skill
