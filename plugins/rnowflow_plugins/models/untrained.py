"""Keeps the tokens that a base model never learned out of its SFT targets.

Base models often come with a chat template whose tokens were not in their training data. Such tokens have
nearly equal rows in the output layer, so an adapter that leaves that layer alone can't single one of them out.
"""

import json
import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from rnowflow_plugins.models.template import Template
from rnowflow_plugins.models.vocabulary import BREAK, Vocabulary

log = logging.getLogger(__name__)

_NOTE = "{# rnowflow: the assistant's turns end with"


@dataclass(frozen=True)
class Weights:
    """The facts about a model's weights that its chat format needs."""

    rows: int | None = None
    """How many tokens the model has embeddings for."""
    is_untrained: Callable[[int], bool] | None = None
    has_adapter: bool = False
    """Whether an adapter is loaded. It keeps the end-of-turn token that it was trained with."""


class UntrainedTokens:
    """Replaces a model's untrained end-of-turn token, and then tokenizes its other untrained tags as text."""

    def __init__(self, template: Template, vocabulary: Vocabulary, weights: Weights) -> None:
        self._template, self._vocabulary, self._weights = template, vocabulary, weights
        self._cache: dict[int, bool] = {}

    def choose_ending(self, ending: int | None, alternatives: Iterable[int | None], header: str) -> int | None:
        """Return the end-of-turn token. If `ending` is untrained, rewrite the template to use a trained one."""
        if ending is None or self._weights.has_adapter or not self._is_untrained(ending):
            return ending
        special = self._vocabulary.special
        candidates = (token for token in alternatives if token is not None and token in special)
        trained = next((token for token in candidates if not self._is_untrained(token)), None)
        old = special[ending]
        header = header.lstrip().removeprefix(old).strip()
        if trained is None or not header:
            log.warning("This model never learned %s, which ends its turns. Use model.tuning=full.", old)
            return ending
        log.info("This model never learned %s, so the assistant's turns end with %s.", old, special[trained])
        self._template.rewrite(lambda source: _replace_ending(source, header, old, special[trained]))
        return trained

    def escape_untrained(self, reply: str, stop_ids: Collection[int]) -> str:
        """Return a reply in which untrained tags, such as `<think>`, will be tokenized as ordinary text."""
        if _NOTE not in self._template.source:
            return reply
        for text, token in self._vocabulary.controls.items():
            if text in reply and token not in stop_ids and self._is_untrained(token):
                reply = reply.replace(text, text[0] + BREAK + text[1:])
        return reply

    def _is_untrained(self, token: int) -> bool:
        if token not in self._cache:
            self._cache[token] = bool(self._weights.is_untrained and self._weights.is_untrained(token))
        return self._cache[token]


def _replace_ending(source: str, header: str, old: str, new: str) -> str:
    """Return a template that ends the turns after `header` with `new`. The others keep `old`."""
    header, old, new = (json.dumps(text, ensure_ascii=False) for text in (header, old, new))
    source = source.removesuffix("\n")  # as Jinja does at the end of a template
    return (
        f"{_NOTE} {new}, as this model never learned {old} #}}\n"
        f"{{% set conversation %}}\n{source}{{% endset %}}\n"
        f"{{%- for turn in conversation.split({header}) %}}\n"
        f"  {{%- if loop.first %}}{{{{- turn }}}}{{%- else %}}{{{{- {header} }}}}\n"
        f"    {{%- for piece in turn.split({old}) %}}\n"
        f"      {{{{- ('' if loop.first else ({new} if loop.index == 2 else {old})) ~ piece }}}}\n"
        "    {%- endfor %}\n"
        "  {%- endif %}\n"
        "{%- endfor %}"
    )
