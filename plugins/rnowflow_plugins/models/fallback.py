"""Adds tool support to a chat template that lacks it, by prepending Jinja that rewrites the messages.

The Jinja is saved with the model, so a plain `apply_chat_template` gives the prompts that were trained on.
"""

import json
import re

FALLBACK = "fallback"

_HEAD = re.compile(r"\{# rnowflow tool format: (\S+) #\}\n.*?\{# the model's own template #\}\n", re.DOTALL)

# Content is built as a list of parts, and becomes a string unless it has an image or the template wants parts.
# llama.cpp runs this too. Its Jinja has no `dict`, and no `map` with a filter.
_CALLS_AND_RESULTS = r"""
{%- set plainly = namespace(messages=[], parts=[]) %}
{%- for message in messages %}
  {%- set is_result = message['role'] == 'tool' %}
  {%- if is_result or message['tool_calls'] %}
    {%- set content = message['content'] or [] %}
    {%- set parts = [{'type': 'text', 'text': content}] if content is string else content %}
    {%- if is_result %}
      {%- set earlier = plainly.parts %}
      {%- set opening = {'type': 'text', 'text': ('\n' if earlier else '') ~ '<tool_response>'} %}
      {%- set parts = earlier + [opening] + parts + [{'type': 'text', 'text': '</tool_response>'}] %}
    {%- else %}
      {%- set calls %}
        {%- for call in message['tool_calls'] | map(attribute='function') %}
          {%- set arguments = call['arguments'] if call['arguments'] is string else call['arguments'] | tojson %}
          {{- '\n<tool_call>{"name": ' ~ call['name'] | tojson ~ ', "arguments": ' ~ arguments ~ '}</tool_call>' }}
        {%- endfor %}
      {%- endset %}
      {%- set calls = calls if parts | selectattr('text') | list else calls | trim %}
      {%- set parts = parts + [{'type': 'text', 'text': calls}] %}
    {%- endif %}
    {%- if is_result and not loop.last and messages[loop.index]['role'] == 'tool' %}
      {%- set plainly.parts = parts %}
    {%- else %}
      {%- set as_parts = WANTS_PARTS or parts | rejectattr('type', 'eq', 'text') | list %}
      {%- set content = parts if as_parts else parts | map(attribute='text') | join %}
      {%- set turn = {'role': 'user' if is_result else 'assistant', 'content': content} %}
      {%- set thought = message['reasoning_content'] or message['thinking'] or message['reasoning'] %}
      {%- if thought %}
        {%- set turn = {'role': 'assistant', 'content': content,
                        'reasoning_content': thought, 'thinking': thought, 'reasoning': thought} %}
      {%- endif %}
      {%- set plainly.messages = plainly.messages + [turn] %}
      {%- set plainly.parts = [] %}
    {%- endif %}
  {%- else %}
    {%- set plainly.messages = plainly.messages + [message] %}
  {%- endif %}
{%- endfor %}
{%- set messages = plainly.messages %}
"""

_SCHEMAS = r"""
{%- if tools %}
  {%- set schemas %}{% for tool in tools %}{{ tool['function'] | tojson ~ '\n' }}{% endfor %}{% endset %}
  {%- set guide = 'Tools:\n' ~ schemas ~ 'To call one, write ' ~ EXAMPLE %}
  {%- if HAS_SYSTEM and messages[0].role not in ['system', 'developer'] %}
    {%- set opening = {'role': 'system', 'content': [{'type': 'text', 'text': guide}] if WANTS_PARTS else guide} %}
    {%- set messages = [opening] + messages %}
  {%- else %}
    {%- set opening = messages[0].content %}
    {%- set guide = '\n\n' ~ guide if opening is string else [{'type': 'text', 'text': '\n\n' ~ guide}] %}
    {%- set messages = [{'role': messages[0].role, 'content': opening + guide}] + messages[1:] %}
  {%- endif %}
  {%- set tools = none %}
{%- endif %}
"""


def wrap(source: str, tool_format: str, example: str, *, has_system: bool, wants_parts: bool) -> str:
    """Make a template list the tools in its first message. With `fallback`, calls and results become text."""
    steps = (_CALLS_AND_RESULTS.lstrip() if tool_format == FALLBACK else "") + _SCHEMAS.lstrip()
    for name, value in {"WANTS_PARTS": wants_parts, "HAS_SYSTEM": has_system, "EXAMPLE": example}.items():
        steps = steps.replace(name, json.dumps(value, ensure_ascii=False))
    return f"{{# rnowflow tool format: {tool_format} #}}\n{steps}{{# the model's own template #}}\n{source}"


def unwrap(source: str) -> tuple[str | None, str]:
    """Undo `wrap`. Return the tool format, or None if the template isn't wrapped, and the inner template."""
    head = _HEAD.match(source)
    return (head[1], source[head.end() :]) if head else (None, source)
