"""Separates a model's thinking from its reply."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_HARMONY_START = re.compile(r"(?: to=[^\s<]+\s*)?<\|channel\|>")
_HARMONY_END = re.compile(r"<\|(?:end|return|call)\|>")


@dataclass(frozen=True)
class Tags:
    """The delimiters of a thought, and the whitespace that a model writes inside and after them."""

    opens: str
    closes: str
    inside: str = ""
    after: str = ""

    def around(self, thought: str) -> str:
        return f"{self.opens}{self.inside}{thought}{self.inside}{self.closes}{self.after}"


THINK = Tags("<think>", "</think>", "\n", "\n\n")
KNOWN_TAGS = (
    Tags("<|channel>thought", "<channel|>", "\n"),  # Gemma 4
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<seed:think>", "</seed:think>"),
    Tags("◁think▷", "◁/think▷"),  # Kimi VL
    THINK,
)


@dataclass(frozen=True)
class Thought:
    """A thought as the model wrote it. `after` is the whitespace before the reply, or None if it was cut off."""

    text: str
    after: str | None

    @property
    def written(self) -> str:
        """The thought in `<think>` tags, whatever the model's own delimiters are."""
        return THINK.opens + self.text + ("" if self.after is None else THINK.closes + self.after)


def tags_of(template: str, controls: Collection[str]) -> list[Tags]:
    """Return the known delimiters that a model uses, with its native ones first. Any model may use `<think>`."""
    return [tags for tags in KNOWN_TAGS if tags is THINK or tags.closes in template or tags.closes in controls]


def open_tags(prompt: str, known_tags: Sequence[Tags]) -> Tags | None:
    """Return the delimiters of the thought that a prompt opens at its end, if it does."""
    return next((tags for tags in known_tags if prompt.rstrip().endswith(tags.opens)), None)


def read_thought(prompt_end: str, sampled: str, known_tags: Sequence[Tags]) -> tuple[Thought | None, str]:
    """Return the thought, if there is one, and the reply. A thought that was cut off leaves an empty reply."""
    if "<|channel|>" in sampled and _HARMONY_START.match(sampled):
        return _read_channels(sampled)
    if (tags := open_tags(prompt_end, known_tags)) and not sampled.lstrip().startswith(tags.opens):
        sampled = prompt_end[prompt_end.rindex(tags.opens) :] + sampled
    for tags in known_tags:
        before, opened, rest = sampled.partition(tags.opens)
        # A reply may well mention `<think>`. The other delimiters are control tokens, wherever they stand.
        if not opened or (tags is THINK and before.strip()):
            continue
        text, closed, rest = rest.partition(tags.closes)
        reply = rest.lstrip()
        thought = Thought(text, rest.removesuffix(reply) if closed else None)
        while tags is not THINK and tags.opens in reply:
            earlier, _, rest = reply.partition(tags.opens)
            text, _, rest = rest.partition(tags.closes)
            thought, reply = (
                Thought(f"{thought.text}\n{text}", thought.after),
                f"{earlier}\n{rest.lstrip()}".strip(),
            )
        return thought, f"{before}\n{reply}" if before.strip() else reply
    return None, sampled


def split_thinking(
    prompt_end: str, sampled: str, known_tags: Sequence[Tags] = KNOWN_TAGS
) -> tuple[str | None, str]:
    """Return the thought's text without the whitespace around it, and the reply."""
    thought, reply = read_thought(prompt_end, sampled, known_tags)
    return thought.text.strip() if thought else None, reply


def _read_channels(sampled: str) -> tuple[Thought | None, str]:
    """Read a gpt-oss turn, which is several Harmony messages. One with a recipient is a call.

    A call keeps its header. Commentary counts as the reply only if it introduces a call, and otherwise as
    thinking.
    """
    *ended, last = _HARMONY_END.split(sampled)
    messages = [text.removeprefix("<|start|>assistant").partition("<|message|>") for text in (*ended, last)]
    headers = "".join(header for header, _, _ in messages)
    thinking_channels = (
        ("analysis",) if " to=" in headers and "<|channel|>final" not in headers else ("analysis", "commentary")
    )
    thoughts, reply, is_open = [], "", False
    for header, separator, body in messages:
        is_open = " to=" not in header and any(channel in header for channel in thinking_channels)
        if " to=" in header:
            reply += f"<|channel|>{header.replace('<|channel|>', ' ')}{separator}{body}<|call|>"
        elif is_open:
            thoughts.append(body)
        else:
            reply += body
    thought = Thought("\n\n".join(thoughts), None if is_open and not reply else "\n\n") if any(thoughts) else None
    return thought, reply.removesuffix("<|call|>")
