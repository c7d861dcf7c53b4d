"""Writes an assistant's turn as the model should generate it, after the prompt that it is served.

A template is made to print history, and many drop or rewrite a turn's reasoning. So the reasoning is put in here
where the template leaves it out, and a turn that still lacks any of its reasoning, content or calls is refused.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rnowflow.api import Message, ToolSchema
from rnowflow_plugins.models.calls import Syntax, json_object
from rnowflow_plugins.models.layout import Layout
from rnowflow_plugins.models.messages import Dialect
from rnowflow_plugins.models.template import Template
from rnowflow_plugins.models.thinking import THINK, open_tags
from rnowflow_plugins.models.vocabulary import BREAK, CURSOR, IN_CONTENT, IN_THOUGHT

_BARE_CLOSE = re.compile(r"\n</think>|</think>\n")


@dataclass(frozen=True)
class _Parts:
    """The texts of a turn. `inline` is what stood before and after its thought, if that was in its content."""

    thought: str
    content: str
    inline: tuple[str, str] | None = None
    is_thinking: bool = False
    """Whether the turn ends inside its thought."""


@dataclass(frozen=True)
class TurnWriter:
    """Prints the last turn of messages that are already in a template's dialect."""

    template: Template
    layout: Layout
    dialect: Dialect
    syntax: Syntax | None
    any_stop: re.Pattern[str]
    may_think: bool

    def write(
        self, earlier: list[Message], turn: list[Message], tools: list[ToolSchema], *, finished: bool
    ) -> tuple[str, str]:
        """Return the prompt, and the reply up to its last stop token.

        `turn` is several messages if the template prints one call in each.
        """
        prompt = self.template.print(earlier, tools)
        tail = self.layout.split_prompt(prompt)[1]
        parts = _parts(turn[0], is_open=bool(open_tags(tail, self.layout.tags)))
        if finished:
            self._check(parts)
        elif parts.is_thinking or (parts.thought and not parts.content and not parts.inline):
            parts = replace(parts, thought=parts.thought + CURSOR)
        elif parts.content or parts.inline:
            parts = replace(parts, content=parts.content + CURSOR)
        else:
            return prompt, ""
        parts = replace(
            parts, thought=_marked(parts.thought, IN_THOUGHT), content=_marked(parts.content, IN_CONTENT)
        )

        # Some templates print a turn only in part after a longer history, or print that history differently.
        for context in (earlier, [self.template.message("user", "hello")]):
            served = prompt if context is earlier else self.template.print(context, tools)
            reply = self._reply(context, turn, tools, served, tail, parts)
            if finished and (stops := list(self.any_stop.finditer(reply))):
                reply = reply[: stops[-1].end()]
            if not (lost := _lost(reply, parts, turn) if reply else "turn"):
                return prompt, reply.partition(CURSOR)[0].replace(IN_THOUGHT, "").replace(IN_CONTENT, "")
        raise ValueError(f"the model's chat template leaves out an assistant's {lost}, so it can't be taught")

    def _check(self, parts: _Parts) -> None:
        if parts.is_thinking:
            raise ValueError("an assistant's turn opens <think> and never closes it")
        if parts.thought and not self.may_think:
            raise ValueError(
                "an assistant's turn holds reasoning, but rollout.reasoning_mode switches thinking off"
            )

    def _reply(
        self,
        context: list[Message],
        turn: list[Message],
        tools: list[ToolSchema],
        prompt: str,
        tail: str,
        parts: _Parts,
    ) -> str:
        """Return a turn as it follows `tail`, the open or empty thought with which the served prompt may end."""

        def printed(thought: str) -> str:
            first = self.dialect.with_texts(turn[0], thought, parts.content)
            return self.layout.printed(context, [first, *turn[1:]], tools, prompt)

        opened = open_tags(tail, self.layout.tags)
        if parts.thought and (opened or not tail):
            text = printed(parts.thought)
            if parts.thought in text and text.startswith(tail):
                return text.removeprefix(tail)
        if not (text := printed("")):
            return ""
        if parts.content.strip() not in text and self.syntax and self.syntax.after_text:
            text = parts.content + self.syntax.after_text + text
        if not (parts.thought or parts.inline) and text.startswith(tail) and (not opened or opened.closes in text):
            return text.removeprefix(tail)
        body = self.layout.without_empty_thought(text).removeprefix(tail)
        # A space after the header, as in `Assistant: Hi`, belongs to the template.
        space = " " if body.startswith(" ") and not parts.content.startswith(" ") else ""
        return space + self._thought(tail, parts) + body.removeprefix(space)

    def _thought(self, tail: str, parts: _Parts) -> str:
        """Return a turn's thought in the model's own delimiters, without what `tail` has written of them."""
        opened = open_tags(tail, self.layout.tags)
        tags = opened or self.layout.tags[0]
        if not (parts.thought or opened or (parts.inline and not tail)):
            return ""
        if parts.inline and tags is THINK:
            block = parts.thought.join(parts.inline)
        else:
            block = tags.opens + parts.thought + tags.closes if tail == tags.opens else tags.around(parts.thought)
        return block.removeprefix(tail if block.startswith(tail) else tags.opens) if opened else block


def _parts(message: Message, *, is_open: bool) -> _Parts:
    """Take a leading `<think>` block out of the content. Data made with a prompt that opens it lacks its start."""
    thought, content = message.get("reasoning_content", "").strip(), message["content"]
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content)
    before, closed, after = content.lstrip().partition(THINK.closes)
    is_bare = closed and not thought and THINK.opens not in before and (is_open or _BARE_CLOSE.search(content))
    if not (is_bare or before.startswith(THINK.opens)):
        return _Parts(thought, content)
    spaced, content = before.removeprefix(THINK.opens), after.lstrip()
    inner = spaced.strip() if closed else spaced.lstrip()
    if thought and thought != inner:
        return _Parts(f"{thought}\n\n{inner}".strip(), content, is_thinking=not closed)
    start, _, end = spaced.partition(inner) if inner else (spaced, "", "")
    return _Parts(inner, content, (THINK.opens + start, end + closed + after.removesuffix(content)), not closed)


def _marked(text: str, mark: str) -> str:
    """Mark a text, so that nothing else can pass for it, and break up the tags at which templates cut it."""
    text = re.sub(r"\S", rf"\g<0>{mark}", text, count=1)
    return re.sub(r"<(?=/?think>|channel\|>|\|channel>)", f"<{mark}", text)


def _lost(reply: str, parts: _Parts, turn: list[Message]) -> str:
    """Name the first part of a turn that `reply` lacks, or return nothing."""
    for name, text in {"reasoning": parts.thought, "content": parts.content.strip()}.items():
        if text not in reply:
            return name
        reply = reply.replace(text, "", 1)
    reply = reply.replace(BREAK, "")
    functions = [call["function"] for message in turn for call in message.get("tool_calls", ())]
    names = [function["name"].replace(BREAK, "") for function in functions]
    for name, function in zip(names, functions, strict=True):
        arguments = function["arguments"]
        if isinstance(arguments, str) and arguments.replace(BREAK, "") not in reply:
            arguments = json_object(arguments) or arguments
        texts = (text.replace(BREAK, "").strip() for text in _texts(arguments))
        if reply.count(name) < names.count(name) or not all(_is_spelt(text, reply) for text in texts):
            return f"call of {name}"
    return ""


def _texts(value: Any) -> Iterator[str]:
    """Yield the keys, strings and numbers of a call's arguments. Templates spell the other values in many ways."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _is_spelt(text: str, reply: str) -> bool:
    spellings = (text, json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1])
    return any(spelling in reply for spelling in spellings)
