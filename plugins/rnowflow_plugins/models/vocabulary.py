"""Encodes and decodes text, so that untrusted text can never become a control token."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from rnowflow.api import Refused

# Valid text holds no surrogates, and `clean` removes them from the rest, so no input can forge these marks.
BREAK = "\ud800"
"""Marks a point at which the text is split before it is tokenized."""
IMAGE = "\ud801"
"""Marks where an image's tokens go."""
CURSOR = "\ud802"
"""Marks the end of an unfinished turn."""
IN_THOUGHT, IN_CONTENT = "\ud803", "\ud804"
"""These mark a turn's reasoning and its content in a template's output."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_TAG = re.compile(r"[<\[].+[>\]]")


def clean(text: str) -> str:
    """Replace lone surrogates, which JSON can hold but no tokenizer accepts."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


class Escape:
    """Escapes the given strings in a text, by putting a BREAK inside each."""

    def __init__(self, spellings: Iterable[str]) -> None:
        # The strings are grouped by prefix for speed: there may be thousands, and a web page is full of "<".
        endings = defaultdict(list)
        for spelling in spellings:
            if len(spelling) > 1:
                endings[re.escape(spelling[0]), re.escape(spelling[1])].append(re.escape(spelling[2:]))
        choices = [f"{first}(?={second}(?:{'|'.join(rest)}))" for (first, second), rest in endings.items()]
        self._pattern = re.compile("|".join(choices) or "(?!)")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(rf"\g<0>{BREAK}", clean(text))


class Vocabulary:
    """A tokenizer, for a model that has embeddings for `rows` tokens."""

    def __init__(self, tokenizer: Any, rows: int | None = None) -> None:
        self._tokenizer, self._size = tokenizer, len(tokenizer)
        added = tokenizer.added_tokens_decoder.items()
        self.special: dict[int, str] = {index: token.content for index, token in added if token.special}
        self.controls: dict[str, int] = {
            token.content: index for index, token in added if token.special or _TAG.fullmatch(token.content)
        }
        """The special tokens, and tags such as <think>, which are often not marked as special."""
        self.escape = Escape(self.controls)
        # Some tokenizers have a few control tokens that their model lacks and never needs, such as Gemma 3 1B's
        # image token. Those are refused only where a text holds one.
        self._rows = rows if rows and rows < self._size else None
        if self._rows:
            optional = set(self.controls.values()) - {tokenizer.eos_token_id}
            self._check([token for token in range(self._rows, self._size) if token not in optional])
        self._newline = self._encode("\n")

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        """Tokenize `text`. With `continues`, it is tokenized as following other text."""
        first, *rest = text.split(BREAK)
        tokens = self._encode_continuation(first) if continues else self._encode(first)
        for piece in rest:
            tokens += self._encode_continuation(piece)
        self._check(tokens)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        # Image patches are negative, and a model's output layer is often wider than its tokenizer.
        known = [token for token in tokens if 0 <= token < self._size]
        return str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def shorten(self, text: str, limit: int) -> str:
        if limit <= 0:
            return ""
        window = 4 * limit
        while len(tokens := self._encode_as_text(text[:window])) <= limit:
            if window >= len(text):
                return text
            window *= 2
        # A cut inside a character decodes to U+FFFD, and the last word may encode differently once it is cut.
        starts = (self.decode(tokens[:kept]).rstrip("\ufffd") for kept in range(limit, -1, -1))
        return next(start for start in starts if len(self._encode_as_text(start)) <= limit)

    def _check(self, tokens: Sequence[int]) -> None:
        if self._rows and (last := max(tokens, default=0)) >= self._rows:
            cause = (
                f"the tokenizer has more tokens ({self._size:,}) than the model has embeddings ({self._rows:,}), "
                f"so the model can't read {self.decode([last])!r}"
            )
            fix = "use the model's own tokenizer, or save the model after resize_token_embeddings(len(tokenizer))"
            raise Refused(cause, fix)

    def _encode_as_text(self, text: str) -> list[int]:
        return self.encode(self.escape(text))

    def _encode(self, text: str) -> list[int]:
        # The template writes the BOS, so the tokenizer must not add another.
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _encode_continuation(self, text: str) -> list[int]:
        """Tokenize text after a newline, since SentencePiece adds a space at the start of a text."""
        tokens, lead = self._encode("\n" + text), len(self._newline)
        return tokens[lead:] if tokens[:lead] == self._newline else self._encode(text)
