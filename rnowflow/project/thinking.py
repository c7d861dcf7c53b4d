"""Refuses a token limit that a thinking model would use up before it answers."""

from rnowflow.config.schema import Rollout
from rnowflow.errors import Refused
from rnowflow.interfaces import ChatFormat

_MIN_TOKENS = 256
_ADVISED_TOKENS = 2048


def check_room_to_answer(config: Rollout, chat: ChatFormat) -> None:
    """Refuse limits that would cut every reply off in its thinking, so that every reward would be 0.

    The check needs no weights. A small `rollout.thinking_tokens` is trusted to mean that the model thinks briefly.
    """
    if not chat.thinks or config.ignore_eos:
        return
    needed = _MIN_TOKENS if config.thinking_tokens is None else min(_MIN_TOKENS, config.thinking_tokens)
    if config.max_context_window < needed:
        setting = f"rollout.max_context_window={config.max_context_window}"
        fix = f"set rollout.max_context_window={2 * _ADVISED_TOKENS}"
    elif (config.turn_tokens(thinks=True) or needed) < needed:
        setting = f"rollout.max_tokens={config.max_tokens}"
        fix = f"add rollout.thinking_tokens={_ADVISED_TOKENS}, or raise rollout.max_tokens by as much"
    else:
        return
    if chat.can_disable_thinking:
        fix += "; or switch thinking off with rollout.reasoning_mode=disabled"
    raise Refused(f"this model thinks before it answers, and {setting} leaves no room for an answer", fix)
