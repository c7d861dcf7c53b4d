"""Finds out where a chat template puts the thought and the content of an assistant's turn."""

import re
from collections.abc import Collection

from rnowflow.api import Message, ToolSchema
from rnowflow_plugins.models.messages import REASONING_FIELDS
from rnowflow_plugins.models.template import Template
from rnowflow_plugins.models.thinking import Tags, tags_of

_THOUGHT, _CONTENT = "probe_thought", "probe_content"
_FIRST_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


class Layout:
    """Where one template puts a turn's thought and its content, found by having it print a sample turn."""

    def __init__(self, template: Template, controls: Collection[str]) -> None:
        self._template = template
        self.tags = tags_of(template.source, controls)
        """The delimiters that the model may put around a thought, its own first."""
        self.leads: list[str] = []
        """What a model with a header for each part of its turn writes before the content."""
        plain = self._sample(template.message("assistant", _CONTENT)).partition(_CONTENT)[0]
        thoughtful = template.message("assistant", _CONTENT, **dict.fromkeys(REASONING_FIELDS, _THOUGHT))
        opens, _, rest = self._sample(thoughtful).partition(_THOUGHT)
        self.between = rest.partition(_CONTENT)[0] if _CONTENT in rest else ""
        """What the template prints between a thought and the content."""
        closes = _FIRST_TAG.search(self.between)
        if closes and opens.strip() and not any(tags.closes in self.between for tags in self.tags):
            self.tags.insert(0, Tags(opens.strip(), closes[0]))
            self.leads = [self.between[closes.end() :].lstrip(), plain]
        ends = (rf"(?:{re.escape(tags.opens)}\s*)?{re.escape(tags.closes)}" for tags in self.tags)
        self._empty_thought = re.compile(rf"\s*(?:{'|'.join(ends)})\s*")

    @property
    def header(self) -> str:
        """What stands between a user's text and the assistant's."""
        prompt = self._template.attempt([self._template.message("user", _CONTENT)])
        return self.split_prompt(prompt)[0].partition(_CONTENT)[2]

    def split_prompt(self, prompt: str) -> tuple[str, str]:
        """Return a prompt up to the assistant's header, and the open or empty thought that may follow that."""
        end = prompt.rstrip()
        for tags in self.tags:
            start = end.removesuffix(tags.closes)
            if start.rstrip().endswith(tags.opens):
                start = start.rstrip().removesuffix(tags.opens)
            if start != end:
                return start, prompt[len(start) :]
        return prompt, ""

    def without_empty_thought(self, turn: str) -> str:
        empty = self._empty_thought.match(turn)
        return turn[empty.end() :] if empty else turn

    def printed(self, earlier: list[Message], turn: list[Message], tools: list[ToolSchema], prompt: str) -> str:
        """Return what the template prints for a turn, or nothing if it prints its prompt differently then."""
        header, whole = self.split_prompt(prompt)[0], self._template.print([*earlier, *turn], tools, prompt=False)
        starts = (start for start in (header, header.rstrip()) if whole.startswith(start))
        return next((whole[len(start) :] for start in starts), "")

    def _sample(self, turn: Message) -> str:
        question = [self._template.message("user", "hello")]
        try:
            return self.printed(question, [turn], [], self._template.print(question))
        except ValueError:
            return ""
