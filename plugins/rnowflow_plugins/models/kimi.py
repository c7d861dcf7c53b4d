"""Builds Kimi's tokenizer from its `tiktoken.model`, without running its repository's code."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.utils.hub import cached_file

_RESERVED_TOKENS = 256
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


class _Converter(TikTokenConverter):
    """A converter that parses the BPE ranks itself, so that the tiktoken package isn't needed."""

    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        lines = map(bytes.split, filter(None, Path(tiktoken_url).read_bytes().splitlines()))
        return {base64.b64decode(token): int(rank) for token, rank in lines}


def is_kimi(settings: dict[str, Any]) -> bool:
    """Tell whether `settings`, the content of a `tokenizer_config.json`, describes Kimi's tokenizer."""
    return any(f"tokenization_{name}." in str(settings.get("auto_map")) for name in ("kimi", "moonshot"))


def kimi_tokenizer(path: str, settings: dict[str, Any]) -> Any:
    ranks = cached_file(path, "tiktoken.model")
    backend = _Converter(ranks, pattern="|".join(_PIECES)).converted()  # type: ignore[no-untyped-call]
    # The reserved ids follow the ranks. Only some of them are named.
    named, first = settings.get("added_tokens_decoder", {}), backend.get_vocab_size()
    for index in range(first, first + _RESERVED_TOKENS):
        token = named.get(str(index), {"content": f"<|reserved_token_{index}|>"})
        backend.add_tokens([AddedToken(token["content"], special=token.get("special", True), normalized=False)])
    template = cached_file(path, "chat_template.jinja", _raise_exceptions_for_missing_entries=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=Path(template).read_text(encoding="utf-8") if template else settings.get("chat_template"),
        **{key: settings.get(key) for key in ("bos_token", "eos_token", "pad_token", "unk_token")},
    )
