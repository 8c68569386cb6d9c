"""Skills: folders of instructions that an agent loads when it needs them."""

from foldline.kernel.errors import MissingExtra

try:
    from foldline.skills.discovery import BrokenSkill, Skill
    from foldline.skills.registry import Skills
except ModuleNotFoundError as error:
    if error.name not in ("yaml", "webencodings"):
        raise
    raise MissingExtra("skills", "the skills registry") from error

__all__ = ["BrokenSkill", "Skill", "Skills"]
