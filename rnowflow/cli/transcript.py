"""Messages on the terminal. Their text is indented, so that no line of it can pass for a label."""

import textwrap

from rnowflow.cli import terminal
from rnowflow.types import Message
from rnowflow.utils.redaction import redact


def say_message(message: Message, most: int | None = None) -> None:
    if thinking := message.get("reasoning_content"):
        say_part("thinking", thinking, most)
    content = message.get("content") or ""
    text = content if isinstance(content, str) else " ".join(part.get("text", "[image]") for part in content)
    if text or not message.get("tool_calls"):
        say_part(message["role"], text, most)
    for call in message.get("tool_calls") or ():
        say_part("call", f"{call['function']['name']} {call['function'].get('arguments', '')}", most)


def say_part(label: str, text: str, most: int | None = None) -> None:
    text = redact(text).strip()
    if most and len(text) > most:
        half = most // 2
        text = f"{text[:half]} [{len(text) - 2 * half:,} more characters] {text[-half:]}"
    terminal.say(f"  {label:<10}{textwrap.indent(text, ' ' * 12).lstrip()}")
