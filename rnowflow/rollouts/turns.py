"""One episode, turn by turn: the model replies, its calls are carried out, and it reads their results."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rnowflow.config.schema import Rollout
from rnowflow.rollouts.dialogue import Dialogue, Generator, NoRoom
from rnowflow.tools.toolbox import Caller, Tool, execute_call
from rnowflow.types import Call, Message, ToolResult
from rnowflow.utils.clock import EpisodeTimeout
from rnowflow.utils.seeds import derive_seed

CONTINUE = {"role": "user", "content": "Continue."}
"""What follows a reply without a call, when the policy is to run every turn."""

_CUT = "\n[cut]"
_CUT_TOKENS = 8


@dataclass
class Turns:
    """Whatever ends `play`, the fields hold what happened up to then."""

    config: Rollout
    generator: Generator
    tools: Mapping[str, Tool]
    dialogue: Dialogue
    messages: list[Message]
    count: int = 0
    calls: list[Call] = field(default_factory=list)
    tool_seconds: float = 0.0
    thinking: dict[int, str] = field(default_factory=dict)
    """By a reply's place in `messages`, its thinking as the model wrote it."""

    async def play(self, caller: Caller, seed: int, temperature: float) -> str:
        """Returns why the episode ended."""
        while True:
            last = self.count + 1 == self.config.max_turns
            try:
                reply, self.dialogue = await self.dialogue.reply(
                    derive_seed(seed, "turn", self.count), temperature, caller.clock, last=last
                )
            except NoRoom:  # an endpoint knows its own window, and tells only when it is asked
                if self.count == 0:
                    raise
                return "context"
            self.count += 1
            self.thinking[len(self.messages)] = reply.thinking
            self.messages.append(message := self._with_ids(reply.message))
            if caller.clock.left <= 0:  # the turn is kept, so that training can count it against the model
                raise EpisodeTimeout
            calls = message.get("tool_calls") or []
            if not calls and (last or self.config.termination_policy == "last_tool"):
                return reply.ended

            results = [await self._result_of(call, caller, seed) for call in calls]
            try:
                if last:
                    return "max_turns" if reply.ended == "stop" else reply.ended
                self.dialogue = self.dialogue.after(self.messages, results or [CONTINUE])
            except NoRoom:
                return "context"
            finally:
                self.messages += results
            if not calls:
                self.messages.append(dict(CONTINUE))

    def for_rewards(self, start: int) -> list[Message]:
        """The messages from `start` on, as rewards see them."""
        thinking = self.thinking if self.config.include_thinking else {}
        return [for_rewards(self.messages[at], thinking.get(at, "")) for at in range(start, len(self.messages))]

    async def _result_of(self, call: Message, caller: Caller, seed: int) -> Message:
        """Calls run in the order written, since one may need what the one before it did."""
        started = time.monotonic()
        result, record = await execute_call(call, self.tools, caller, derive_seed(seed, "call", len(self.calls)))
        self.tool_seconds += time.monotonic() - started
        try:
            for image in result.images:
                self.generator.check_image(image)
        except ValueError as fault:
            error = f"the tool's image can't be shown: {fault}"
            result, record = ToolResult(f"Error: {error}"), replace(record, outcome="failed", error=error)
        self.calls.append(record)
        return {"role": "tool", "tool_call_id": call["id"], "name": record.name, "content": self._content(result)}

    def _content(self, result: ToolResult) -> str | list[Message]:
        limit = min(self.config.max_tool_response or self.generator.context, self.generator.context)
        text = result.text  # `execute_call` has removed the secrets, so the cut leaves no part of one
        if (start := self.generator.shorten(text, limit)) != text:
            roomy = limit > 2 * _CUT_TOKENS
            text = self.generator.shorten(start, limit - _CUT_TOKENS) + _CUT if roomy else start
        if not result.images:
            return text
        images = [{"type": "image_url", "image_url": {"url": url}} for url in result.images]
        return [*images, *([{"type": "text", "text": text}] if text else [])]

    def _with_ids(self, message: Message) -> Message:
        if not (calls := message.get("tool_calls")):
            return message
        numbered = enumerate(calls, len(self.calls))
        return message | {"tool_calls": [call | {"id": call.get("id") or f"call_{at}"} for at, call in numbered]}


def for_rewards(message: Message, thinking: str = "") -> Message:
    """The message without its `reasoning_content`, and with `thinking` before its content."""
    shown = {key: value for key, value in message.items() if key != "reasoning_content"}
    return shown | {"content": thinking + shown["content"]} if thinking else shown
