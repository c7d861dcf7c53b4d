"""`reward=regex`: 1 if a pattern is found in the reply."""

import re
from dataclasses import dataclass

from rnowflow import RewardArgs, get_response
from rnowflow.api import Message, Reward, SettingError
from rnowflow_plugins.rewards.metadata import accepted_texts, required


@dataclass(frozen=True, kw_only=True)
class Regex(Reward):
    """Searches the reply for a pattern, and optionally compares the match with the gold answer."""

    pattern: str | None = None
    """The pattern for every row. If it is unset, each row supplies a pattern in its metadata."""
    field: str = "pattern"
    """The metadata key that holds a row's pattern."""
    answer_field: str | None = None
    """If set, the last match, or its first group, must also equal the metadata under this key."""

    def __post_init__(self) -> None:
        if self.pattern is None:
            return
        if self.field != Regex.field:
            raise SettingError("field", "has no effect beside reward.pattern", "remove one of them")
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise SettingError("pattern", f"is not a regular expression: {error}", "correct it") from None

    def score(self, args: RewardArgs, messages: list[Message]) -> float:
        pattern = re.compile(required(args, self.field, "pattern") if self.pattern is None else self.pattern)
        reply = get_response(messages).strip()
        if self.answer_field is None:
            return float(pattern.search(reply) is not None)
        accepted = accepted_texts(args, self.answer_field, "answer_field")
        found = [(match[1] or "") if pattern.groups else match[0] for match in pattern.finditer(reply)]
        return float(bool(found) and found[-1].strip() in accepted)


def rnowflow_rewards() -> dict[str, type[Reward]]:
    return {"regex": Regex}
