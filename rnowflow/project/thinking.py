"""Refuses a token limit that a thinking model would use up before it answers."""

from rnowflow.config.schema import Rollout
from rnowflow.errors import Refused
from rnowflow.parts import ChatFormat

LEAST_TURN_TOKENS = 256
_ADVISED_TOKENS = 2048


def check_room_to_answer(config: Rollout, chat: ChatFormat) -> None:
    """A reply that is cut off in its thinking is empty, so every reward would be 0. This needs no weights.

    A project that sets `rollout.thinking_tokens` has said how briefly its model thinks, and is believed.
    """
    if not chat.thinks or config.ignore_eos:
        return
    if config.max_context_window < LEAST_TURN_TOKENS and config.thinking_tokens is None:
        key, limit = "max_context_window", config.max_context_window
        fix = f"set rollout.max_context_window={2 * _ADVISED_TOKENS}"
    elif config.max_tokens and config.max_tokens < LEAST_TURN_TOKENS and config.thinking_tokens is None:
        key, limit = "max_tokens", config.max_tokens
        fix = f"add rollout.thinking_tokens={_ADVISED_TOKENS}, or raise rollout.max_tokens by as much"
    else:
        return
    if chat.can_disable_thinking:
        fix += "; or switch thinking off with rollout.reasoning_mode=disabled"
    raise Refused(
        f"this model thinks before it answers, and rollout.{key}={limit} leaves no room for an answer", fix
    )
