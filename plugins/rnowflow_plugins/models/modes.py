"""Turns `rollout.reasoning_mode` into a chat template's variables, and saves them in the template."""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

from rnowflow.api import ChatOptions, Refused
from rnowflow_plugins.models.template import Template
from rnowflow_plugins.models.thinking import Tags, open_tags

log = logging.getLogger(__name__)

Variables = dict[str, Any]

_EFFORT = "reasoning_effort"
# For each mode, the efforts that come nearest to it. A template may reject some of them.
_EFFORTS = {
    "minimal": ("low", "medium", "high"),
    "low": ("low", "medium", "high"),
    "medium": ("medium", "high", "low"),
    "high": ("high", "xhigh", "medium"),
    "xhigh": ("xhigh", "high", "medium"),
}
_SAVED = re.compile(r"\{# rnowflow reasoning mode: (\{.*?\}) #\}\n.*\n")


class ReasoningModes:
    """The template variables that turn a model's thinking on or off, or set its effort."""

    def __init__(self, template: Template, tags: Sequence[Tags]) -> None:
        self._template, self._tags = template, tags
        switches = (name for name in ("enable_thinking", "thinking") if name in template.source)
        effective = (name for name in switches if self._prompt({name: True}) != self._prompt({name: False}))
        self._switch = next(effective, None)
        self._has_levels = _EFFORT in template.source
        self._off: Variables = {self._switch: False} if self._switch else {}
        if not self._switch and self._has_levels and self._accepts("none"):
            self._off = {_EFFORT: "none"}

    @property
    def can_disable(self) -> bool:
        return bool(self._off)

    def variables(self, options: ChatOptions, saved: Variables) -> Variables:
        """Return the template's variables. `saved` are those that an earlier run trained the model with."""
        mode = options.reasoning_mode
        if mode in (None, "least") and options.teaches_reasoning and self._off:
            if self.thinks(saved):
                return saved
            log.info("The rows hold reasoning, so the model is trained and saved with its thinking on.")
            return {self._switch: True} if self._switch else self._effort("high")
        if mode is None:
            return saved
        if mode == "least":
            return self._off or (self._effort("low") if self._has_levels else {})
        if mode in _EFFORTS and (self._switch or self._has_levels):
            effort = self._effort(mode) if self._has_levels else {}
            if not effort:
                log.warning(
                    "This model's thinking has no levels: rollout.reasoning_mode=%s just turns it on.", mode
                )
            elif effort[_EFFORT] != mode:
                log.info("This model's nearest effort to rollout.reasoning_mode=%s is %s.", mode, effort[_EFFORT])
            return effort | ({self._switch: True} if self._switch else {})
        if mode in _EFFORTS or (not self._off and self.thinks({})):
            cause = f"this model's chat template can't set rollout.reasoning_mode to {mode}"
            raise Refused(cause, "remove that key")
        if not self._off and "<think>" in self._template.source:
            log.warning(
                "This model has no switch for thinking, so rollout.reasoning_mode=%s changes nothing.", mode
            )
        return self._off

    def thinks(self, variables: Variables) -> bool:
        """Tell whether the template asks the model to think. A model may also think without being asked."""
        prompt = self._prompt(variables)
        if open_tags(prompt, self._tags):
            return True
        if self._off:
            return prompt != self._prompt(self._off)
        # Kimi K2 Thinking's prompt doesn't show it, but its template leaves an empty thought in earlier replies.
        message = self._template.message
        turns = [
            message("user", "hello"),
            message("assistant", "hi", reasoning_content="hm"),
            message("user", "bye"),
        ]
        history = self._template.with_variables(variables).try_render(turns)
        return self._has_levels or any(tags.opens + tags.closes in history for tags in self._tags)

    def _effort(self, mode: str) -> Variables:
        return next(({_EFFORT: effort} for effort in _EFFORTS[mode] if self._accepts(effort)), {})

    def _accepts(self, effort: str) -> bool:
        """Tell whether the template supports an effort. gpt-oss prints any word, so rare ones must be listed."""
        is_standard = effort in ("low", "medium", "high")
        is_named = bool(re.search(f"""["']{effort}["']""", self._template.source))
        return (is_standard or is_named) and bool(self._prompt({_EFFORT: effort}))

    def _prompt(self, variables: Variables) -> str:
        return self._template.with_variables(variables).try_render([self._template.message("user", "hello")])


def with_defaults(source: str, variables: Variables) -> str:
    """Return a template that uses `variables` as defaults.

    llama.cpp always passes `enable_thinking`, so its value is overridden. It is recognised by `datetime`, which it
    also passes.
    """
    if not variables:
        return source
    defaults = "".join(
        f"{{%- if {name} is not defined{' or datetime is defined' * (name == 'enable_thinking')} %}}"
        f"{{%- set {name} = {json.dumps(value)} %}}{{%- endif %}}"
        for name, value in variables.items()
    )
    return f"{{# rnowflow reasoning mode: {json.dumps(variables)} #}}\n{defaults}\n{source}"


def without_defaults(source: str) -> tuple[Variables, str]:
    """Undo `with_defaults`."""
    head = _SAVED.match(source)
    return (json.loads(head[1]), source[head.end() :]) if head else ({}, source)
