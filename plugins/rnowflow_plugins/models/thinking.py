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
    """Return the known delimiters that a model uses, its own first. Any model may use `<think>`."""
    return [tags for tags in KNOWN_TAGS if tags is THINK or tags.closes in template or tags.closes in controls]


def open_tags(prompt: str, known: Sequence[Tags]) -> Tags | None:
    """Return the delimiters of the thought that a prompt opens at its end, if it does."""
    return next((tags for tags in known if prompt.rstrip().endswith(tags.opens)), None)


def read_thought(prompt_end: str, sampled: str, known: Sequence[Tags]) -> tuple[Thought | None, str]:
    """Return the thought, if there is one, and the reply. A thought that was cut off leaves an empty reply."""
    if "<|channel|>" in sampled and _HARMONY_START.match(sampled):
        return _read_channels(sampled)
    if (tags := open_tags(prompt_end, known)) and not sampled.lstrip().startswith(tags.opens):
        sampled = prompt_end[prompt_end.rindex(tags.opens) :] + sampled
    for tags in known:
        before, opened, rest = sampled.partition(tags.opens)
        # A reply may well mention `<think>`. The other delimiters are control tokens, wherever they stand.
        if not opened or (tags is THINK and before.strip()):
            continue
        text, closed, rest = rest.partition(tags.closes)
        reply = rest.lstrip()
        thought = Thought(text, rest.removesuffix(reply) if closed else None)
        while tags is not THINK and tags.opens in reply:
            said, _, rest = reply.partition(tags.opens)
            text, _, rest = rest.partition(tags.closes)
            thought, reply = Thought(f"{thought.text}\n{text}", thought.after), f"{said}\n{rest.lstrip()}".strip()
        return thought, f"{before}\n{reply}" if before.strip() else reply
    return None, sampled


def split_thinking(prompt_end: str, sampled: str, known: Sequence[Tags] = KNOWN_TAGS) -> tuple[str | None, str]:
    """Return the thought's text without the whitespace around it, and the reply."""
    thought, reply = read_thought(prompt_end, sampled, known)
    return thought.text.strip() if thought else None, reply


def _read_channels(sampled: str) -> tuple[Thought | None, str]:
    """Read a turn of gpt-oss, which is several messages. One with a recipient is a call, and keeps its header.

    Commentary is the reply only where it introduces a call. Anywhere else it is more thinking.
    """
    *ended, last = _HARMONY_END.split(sampled)
    messages = [text.removeprefix("<|start|>assistant").partition("<|message|>") for text in (*ended, last)]
    headers = "".join(header for header, _, _ in messages)
    asides = (
        ("analysis",) if " to=" in headers and "<|channel|>final" not in headers else ("analysis", "commentary")
    )
    thoughts, reply, is_open = [], "", False
    for header, separator, body in messages:
        is_open = " to=" not in header and any(channel in header for channel in asides)
        if " to=" in header:
            reply += f"<|channel|>{header.replace('<|channel|>', ' ')}{separator}{body}<|call|>"
        elif is_open:
            thoughts.append(body)
        else:
            reply += body
    thought = Thought("\n\n".join(thoughts), None if is_open and not reply else "\n\n") if any(thoughts) else None
    return thought, reply.removesuffix("<|call|>")
