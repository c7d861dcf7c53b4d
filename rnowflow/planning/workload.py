"""Finds how long a run's sequences can get, from its rows and its limits."""

import heapq
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from rnowflow.config.schema import Config
from rnowflow.parts import ChatFormat, Workload
from rnowflow.project.load import Project
from rnowflow.types import Entry

_MOST_ROWS_TOKENISED = 20_000
_MOST_BYTES_TOKENISED = 32 * 2**20
_BYTES_PER_TOKEN = 3  # for an estimate without the tokenizer
_SLACK_TOKENS = 16


def longest_row(project: Project, chat: ChatFormat | None) -> int | None:
    """The tokens of the longest row, or None if rows can grow without bound: by tools, turns or images.

    With the chat format this is an upper bound. Without it, it is an estimate from the rows' sizes.
    """
    config = project.settings.config
    if project.has_tools or (config.samples and (config.rollout.max_turns > 1 or config.evals)):
        return None
    sizes = []
    for part, rows in enumerate(project.data):
        for index, entry in enumerate(rows):
            if _shows_images(entry):
                return None
            sizes.append((_bytes_of(entry), part, index))
    largest = heapq.nlargest(_MOST_ROWS_TOKENISED + 1, sizes)
    if chat is None:
        return largest[0][0] // _BYTES_PER_TOKEN + _SLACK_TOKENS
    return _SLACK_TOKENS + _most_tokens(((size, project.data[part][at]) for size, part, at in largest), chat)


def workload_of(config: Config, row_tokens: int | None, thinks: bool, model_limit: int | None) -> Workload:
    window = min(filter(None, (config.rollout.max_context_window, model_limit)))
    prompt = min(window, row_tokens or window)
    workload = Workload(prompt=prompt, context=prompt, groups=config.data.batch_size, group_size=1)
    if not config.samples:
        return workload
    reply = config.rollout.turn_tokens(thinks) or window
    return replace(workload, context=min(window, prompt + reply), group_size=config.data.group_size)


def _most_tokens(largest_first: Iterable[tuple[int, Entry]], chat: ChatFormat) -> int:
    """No token is shorter than a byte, so rows with fewer bytes than the longest has tokens need no tokenising."""
    longest, read = 0, 0
    preamble = len(chat.render([{"role": "user", "content": "?"}]))
    for count, (size, entry) in enumerate(largest_first):
        if size + preamble <= longest:
            break
        if count == _MOST_ROWS_TOKENISED or read > _MOST_BYTES_TOKENISED:
            return size + preamble
        read, tokens = read + size, size + preamble
        with suppress(ValueError):  # the run itself reports a row that the template rejects
            tokens = _tokens_of(entry, chat)
        longest = max(longest, tokens)
    return longest


def _tokens_of(entry: Entry, chat: ChatFormat) -> int:
    if entry.text is not None:
        return len(chat.render_document(entry.text))
    if entry.messages[-1]["role"] == "assistant":
        return sum(map(len, chat.render_turn(entry.messages, entry.tool_schemas)))
    return len(chat.render(entry.messages, entry.tool_schemas))


def _bytes_of(entry: Entry) -> int:
    text = entry.text or json.dumps([entry.messages, entry.tool_schemas], ensure_ascii=False)
    return len(text.encode(errors="replace"))


def _shows_images(entry: Entry) -> bool:
    contents = (message.get("content") for message in entry.messages)
    return any(part.get("type") != "text" for parts in contents if isinstance(parts, list) for part in parts)
