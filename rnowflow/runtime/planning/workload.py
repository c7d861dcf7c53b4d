"""Finds how long a run's sequences can get, from its rows and its limits."""

import heapq
import json
from contextlib import suppress
from dataclasses import dataclass, replace

from rnowflow.config.schema import Config
from rnowflow.interfaces import ChatFormat, Workload
from rnowflow.project.load import Project
from rnowflow.sdk import text_of
from rnowflow.types import Entry, Message, ToolSchema

_MOST_ROWS_TOKENISED = 20_000
_MOST_BYTES_TOKENISED = 32 * 2**20
_BYTES_PER_TOKEN = 3  # for an estimate without the tokenizer
_SLACK_TOKENS = 16


@dataclass(frozen=True)
class RowLengths:
    """How long a project's rows are, in tokens."""

    longest: int
    """An upper bound if the chat format was at hand, and otherwise an estimate. It leaves images out."""
    can_grow: bool
    """Whether images, tools, further turns or other projects' evals can make a sequence of any length."""


def measure_rows(project: Project, chat: ChatFormat | None) -> RowLengths:
    config, sizes = project.settings.config, []
    can_grow = config.samples and bool(project.has_tools or config.rollout.max_turns > 1 or config.evals)
    for part, rows in enumerate(project.data):
        for index, entry in enumerate(rows):
            can_grow = can_grow or _shows_images(entry)
            sizes.append((_bytes_of(entry, _tools_of(entry, project)), part, index))
    largest = heapq.nlargest(_MOST_ROWS_TOKENISED + 1, sizes)
    longest = largest[0][0] // _BYTES_PER_TOKEN if chat is None else _most_tokens(project, chat, largest)
    return RowLengths(longest + _SLACK_TOKENS, can_grow)


def workload_of(config: Config, rows: RowLengths, thinks: bool, model_limit: int | None) -> Workload:
    window = min(filter(None, (config.rollout.max_context_window, model_limit)))
    prompt = window if rows.can_grow else min(window, rows.longest)
    workload = Workload(prompt=prompt, context=prompt, groups=config.data.batch_size, group_size=1)
    if not config.samples:
        return workload
    reply = config.rollout.turn_tokens(thinks) or window
    return replace(workload, context=min(window, prompt + reply), group_size=config.data.group_size)


def _most_tokens(project: Project, chat: ChatFormat, largest_first: list[tuple[int, int, int]]) -> int:
    """No token is shorter than a byte, so rows with fewer bytes than the longest has tokens need no tokenising."""
    longest, read = 0, 0
    preamble = len(chat.render([{"role": "user", "content": "?"}]))
    for count, (size, part, index) in enumerate(largest_first):
        if size + preamble <= longest:
            break
        if count == _MOST_ROWS_TOKENISED or read > _MOST_BYTES_TOKENISED:
            return size + preamble
        read, tokens, entry = read + size, size + preamble, project.data[part][index]
        with suppress(ValueError):  # the run itself reports a row that the template rejects
            tokens = _tokens_of(entry, _tools_of(entry, project), chat, supervised=project.supervised)
        longest = max(longest, tokens)
    return longest


def _tokens_of(entry: Entry, tools: list[ToolSchema], chat: ChatFormat, *, supervised: bool) -> int:
    """Templates drop earlier reasoning, so any of a conversation's turns may make its longest sequence."""
    if entry.text is not None:
        return len(chat.render_document(entry.text))
    messages = _as_text(entry)
    if not supervised and messages[-1]["role"] != "assistant":
        return len(chat.render(messages, tools))
    turns = chat.as_turns(messages)
    ends = [at + 1 for at, message in enumerate(turns) if at and message["role"] == "assistant"]
    return max(sum(map(len, chat.render_turn(turns[:end], tools))) for end in ends)


def _tools_of(entry: Entry, project: Project) -> list[ToolSchema]:
    return entry.tool_schemas or project.tools.schemas(entry.tools)


def _bytes_of(entry: Entry, tools: list[ToolSchema]) -> int:
    return len((entry.text or json.dumps([_as_text(entry), tools], ensure_ascii=False)).encode(errors="replace"))


def _as_text(entry: Entry) -> list[Message]:
    return [message | {"content": text_of(message.get("content"))} for message in entry.messages]


def _shows_images(entry: Entry) -> bool:
    contents = (message.get("content") for message in entry.messages)
    return any(part.get("type") != "text" for parts in contents if isinstance(parts, list) for part in parts)
