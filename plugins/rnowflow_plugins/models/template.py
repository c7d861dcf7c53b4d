"""Renders messages with a tokenizer's Jinja chat template."""

import copy
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, Self

from jinja2 import TemplateError

from rnowflow.api import Message, ToolSchema

PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLAIN_STOP = "\nUser:"

Sources = str | dict[str, str]
"""A tokenizer's `chat_template`: one template, or several by name."""

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Template:
    """A tokenizer's chat template, with a fixed date and the variables that it is rendered with."""

    def __init__(self, tokenizer: Any, now: datetime) -> None:
        self._tokenizer, self._now = tokenizer, now
        self.variables: dict[str, Any] = {}
        self.wants_parts = "a question" not in self.try_render([{"role": "user", "content": "a question"}]) and (
            "a question" in self.try_render([{"role": "user", "content": [text_part("a question")]}])
        )
        """Whether content must be a list of parts. Some vision templates print nothing for a string."""

    @property
    def source(self) -> str:
        return str(self._tokenizer.get_chat_template())

    @source.setter
    def source(self, source: str) -> None:
        self._tokenizer.chat_template = source

    def rewrite(self, change: Callable[[str], str]) -> None:
        """Change the source, and that of any second template for conversations with tools."""
        self._tokenizer.chat_template = rewritten(self._tokenizer.chat_template, change)

    def with_variables(self, variables: dict[str, Any]) -> Self:
        template = copy.copy(self)
        template.variables = variables
        return template

    def render(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), *, prompt: bool = True) -> str:
        # A tokenizer may have a second template for conversations with tools.
        source = self._tokenizer.get_chat_template(tools=list(tools) or None)
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=_TODAY.sub(lambda call: repr(self._now.strftime(call[2])), source),
                add_generation_prompt=prompt,
                tokenize=False,
                **self.variables,
            )
        except (TemplateError, TypeError, LookupError) as error:
            raise ValueError(f"the model's chat template rejects the messages: {error}") from error
        return text

    def try_render(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), *, prompt: bool = True
    ) -> str:
        """Render the messages, or return "" if the template rejects them. This is used to probe a template."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except ValueError:
            return ""

    def message(self, role: str, text: str, **fields: Any) -> Message:
        return {"role": role, "content": [text_part(text)] if self.wants_parts else text, **fields}


def rewritten(sources: Sources, change: Callable[[str], str]) -> Sources:
    return change(sources) if isinstance(sources, str) else {name: change(text) for name, text in sources.items()}


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
