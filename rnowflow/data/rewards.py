"""Looks up the installed rewards by how they compare a reply with the gold answer."""

from rnowflow.interfaces.reward import AnswerMatch
from rnowflow.registry import registry


def answer_match(name: object) -> AnswerMatch | None:
    """Return what the reward of this name declares, or None if no plugin provides it."""
    offer = registry().offers["reward"].get(str(name))
    return offer.part.answer_match if offer else None


def default_reward(match: AnswerMatch) -> str | None:
    """Return the name of the first reward that compares answers this way. The built-in rewards come first."""
    return next((name for name in registry().offers["reward"] if answer_match(name) == match), None)
