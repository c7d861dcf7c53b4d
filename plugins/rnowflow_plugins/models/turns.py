"""Renders an assistant turn as the model should generate it, after the prompt that it gets at inference.

Chat templates are written to render history, and many drop or rewrite a turn's reasoning. So the reasoning is
inserted here if the template omits it. A turn that still lacks any of its reasoning, content or calls is refused.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rnowflow.api import Message, ToolSchema
from rnowflow_plugins.models.calls import Syntax, json_object
from rnowflow_plugins.models.layout import TurnLayout
from rnowflow_plugins.models.messages import MessageAdapter
from rnowflow_plugins.models.template import Template
from rnowflow_plugins.models.thinking import THINK, open_tags
from rnowflow_plugins.models.vocabulary import BREAK, CURSOR, IN_CONTENT, IN_THOUGHT

_BARE_CLOSE = re.compile(r"\n</think>|</think>\n")


@dataclass(frozen=True)
class _TurnTexts:
    """A turn's reasoning and content. `inline` is the text around the reasoning, if that was in the content."""

    thought: str
    content: str
    inline: tuple[str, str] | None = None
    is_thinking: bool = False
    """Whether the turn ends inside its thought."""


@dataclass(frozen=True)
class TurnWriter:
    """Renders the last turn of a conversation that is already adapted to the template."""

    template: Template
    layout: TurnLayout
    message_adapter: MessageAdapter
    syntax: Syntax | None
    any_stop: re.Pattern[str]
    may_think: bool

    def write(
        self, earlier: list[Message], turn: list[Message], tools: list[ToolSchema], *, finished: bool
    ) -> tuple[str, str]:
        """Return the prompt, and the reply up to its last stop token.

        `turn` is several messages if the template prints one call in each.
        """
        prompt = self.template.render(earlier, tools)
        tail = self.layout.split_prompt(prompt)[1]
        texts = _turn_texts(turn[0], is_open=bool(open_tags(tail, self.layout.tags)))
        if finished:
            self._check(texts)
        elif texts.is_thinking or (texts.thought and not texts.content and not texts.inline):
            texts = replace(texts, thought=texts.thought + CURSOR)
        elif texts.content or texts.inline:
            texts = replace(texts, content=texts.content + CURSOR)
        else:
            return prompt, ""
        texts = replace(
            texts, thought=_marked(texts.thought, IN_THOUGHT), content=_marked(texts.content, IN_CONTENT)
        )

        # Some templates print a turn only in part after a longer history, or print that history differently.
        for context in (earlier, [self.template.message("user", "hello")]):
            context_prompt = prompt if context is earlier else self.template.render(context, tools)
            reply = self._reply(context, turn, tools, context_prompt, tail, texts)
            if finished and (stops := list(self.any_stop.finditer(reply))):
                reply = reply[: stops[-1].end()]
            if not (missing := _first_missing_part(reply, texts, turn) if reply else "turn"):
                return prompt, reply.partition(CURSOR)[0].replace(IN_THOUGHT, "").replace(IN_CONTENT, "")
        raise ValueError(
            f"the model's chat template leaves out an assistant's {missing}, so the turn can't be trained on"
        )

    def _check(self, texts: _TurnTexts) -> None:
        if texts.is_thinking:
            raise ValueError("an assistant's turn opens <think> and never closes it")
        if texts.thought and not self.may_think:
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
        texts: _TurnTexts,
    ) -> str:
        """Return a turn's text after `tail`, the open or empty thinking block that may end the prompt."""

        def printed(thought: str) -> str:
            first = self.message_adapter.with_texts(turn[0], thought, texts.content)
            return self.layout.render_turn(context, [first, *turn[1:]], tools, prompt)

        opened = open_tags(tail, self.layout.tags)
        if texts.thought and (opened or not tail):
            text = printed(texts.thought)
            if texts.thought in text and text.startswith(tail):
                return text.removeprefix(tail)
        if not (text := printed("")):
            return ""
        if texts.content.strip() not in text and self.syntax and self.syntax.after_text:
            text = texts.content + self.syntax.after_text + text
        if not (texts.thought or texts.inline) and text.startswith(tail) and (not opened or opened.closes in text):
            return text.removeprefix(tail)
        body = self.layout.without_empty_thought(text).removeprefix(tail)
        # A space after the header, as in `Assistant: Hi`, belongs to the template.
        space = " " if body.startswith(" ") and not texts.content.startswith(" ") else ""
        return space + self._thought(tail, texts) + body.removeprefix(space)

    def _thought(self, tail: str, texts: _TurnTexts) -> str:
        """Return a turn's thinking in the model's delimiters, without the part that `tail` already holds."""
        opened = open_tags(tail, self.layout.tags)
        tags = opened or self.layout.tags[0]
        if not (texts.thought or opened or (texts.inline and not tail)):
            return ""
        if texts.inline and tags is THINK:
            block = texts.thought.join(texts.inline)
        else:
            block = tags.opens + texts.thought + tags.closes if tail == tags.opens else tags.around(texts.thought)
        return block.removeprefix(tail if block.startswith(tail) else tags.opens) if opened else block


def _turn_texts(message: Message, *, is_open: bool) -> _TurnTexts:
    """Split a leading `<think>` block from the content. If the prompt opened it, the opening tag is absent."""
    thought, content = message.get("reasoning_content", "").strip(), message["content"]
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content)
    before, closed, after = content.lstrip().partition(THINK.closes)
    is_bare = closed and not thought and THINK.opens not in before and (is_open or _BARE_CLOSE.search(content))
    if not (is_bare or before.startswith(THINK.opens)):
        return _TurnTexts(thought, content)
    spaced, content = before.removeprefix(THINK.opens), after.lstrip()
    inner = spaced.strip() if closed else spaced.lstrip()
    if thought and thought != inner:
        return _TurnTexts(f"{thought}\n\n{inner}".strip(), content, is_thinking=not closed)
    start, _, end = spaced.partition(inner) if inner else (spaced, "", "")
    inline = THINK.opens + start, end + closed + after.removesuffix(content)
    return _TurnTexts(inner, content, inline, is_thinking=not closed)


def _marked(text: str, mark: str) -> str:
    """Mark a text so that it can be found unambiguously, and break the tags at which templates would cut it."""
    text = re.sub(r"\S", rf"\g<0>{mark}", text, count=1)
    return re.sub(r"<(?=/?think>|channel\|>|\|channel>)", f"<{mark}", text)


def _first_missing_part(reply: str, texts: _TurnTexts, turn: list[Message]) -> str:
    """Return the name of the first part of a turn that `reply` lacks, or an empty string."""
    for name, text in {"reasoning": texts.thought, "content": texts.content.strip()}.items():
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
        strings = (text.replace(BREAK, "").strip() for text in _argument_strings(arguments))
        if reply.count(name) < names.count(name) or not all(_occurs_in(text, reply) for text in strings):
            return f"call of {name}"
    return ""


def _argument_strings(value: Any) -> Iterator[str]:
    """Yield the keys, strings and numbers of a call's arguments. Templates spell the other values in many ways."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _argument_strings(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _occurs_in(text: str, reply: str) -> bool:
    spellings = (text, json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1])
    return any(spelling in reply for spelling in spellings)
