"""Detects where a chat template puts the thinking and the content of an assistant turn."""

import re
from collections.abc import Collection

from rnowflow.api import Message, ToolSchema
from rnowflow_plugins.models.messages import REASONING_FIELDS
from rnowflow_plugins.models.template import Template
from rnowflow_plugins.models.thinking import Tags, tags_of

_THOUGHT, _CONTENT = "probe_thought", "probe_content"
_FIRST_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


class TurnLayout:
    """Where a template puts a turn's thinking and its content. It is detected by rendering a probe turn."""

    def __init__(self, template: Template, controls: Collection[str]) -> None:
        self._template = template
        self.tags = tags_of(template.source, controls)
        """The delimiters that the model may put around its thinking, with its native ones first."""
        self.content_headers: list[str] = []
        """The headers that the model may write before the content, if each part of its turn has one."""
        plain = self._render_probe(template.message("assistant", _CONTENT)).partition(_CONTENT)[0]
        with_thought = template.message("assistant", _CONTENT, **dict.fromkeys(REASONING_FIELDS, _THOUGHT))
        opens, _, rest = self._render_probe(with_thought).partition(_THOUGHT)
        self.between = rest.partition(_CONTENT)[0] if _CONTENT in rest else ""
        """The text that the template prints between the thinking and the content."""
        closes = _FIRST_TAG.search(self.between)
        if closes and opens.strip() and not any(tags.closes in self.between for tags in self.tags):
            self.tags.insert(0, Tags(opens.strip(), closes[0]))
            self.content_headers = [self.between[closes.end() :].lstrip(), plain]
        ends = (rf"(?:{re.escape(tags.opens)}\s*)?{re.escape(tags.closes)}" for tags in self.tags)
        self._empty_thought = re.compile(rf"\s*(?:{'|'.join(ends)})\s*")

    @property
    def header(self) -> str:
        """The text that the template prints between a user's message and the assistant's reply."""
        prompt = self._template.try_render([self._template.message("user", _CONTENT)])
        return self.split_prompt(prompt)[0].partition(_CONTENT)[2]

    def split_prompt(self, prompt: str) -> tuple[str, str]:
        """Split a prompt after the assistant's header. What follows is an open or empty thinking block, or ""."""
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

    def render_turn(
        self, earlier: list[Message], turn: list[Message], tools: list[ToolSchema], prompt: str
    ) -> str:
        """Return the template's text for a turn, or "" if adding the turn changes how its prompt is printed."""
        header, whole = self.split_prompt(prompt)[0], self._template.render([*earlier, *turn], tools, prompt=False)
        starts = (start for start in (header, header.rstrip()) if whole.startswith(start))
        return next((whole[len(start) :] for start in starts), "")

    def _render_probe(self, turn: Message) -> str:
        question = [self._template.message("user", "hello")]
        try:
            return self.render_turn(question, [turn], [], self._template.render(question))
        except ValueError:
            return ""
