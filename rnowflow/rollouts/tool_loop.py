"""The loop of one episode: the model replies, its tool calls run, and it reads their results."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rnowflow.config.schema import Rollout
from rnowflow.rollouts.dialogue import ContextFull, Dialogue, Generator
from rnowflow.tools.toolbox import CallContext, Tool, execute_call
from rnowflow.types import Call, Message, ToolResult
from rnowflow.utils.clock import EpisodeTimeout
from rnowflow.utils.seeds import derive_seed

_CONTINUE = {"role": "user", "content": "Continue."}
"""With `termination_policy=max_turns`, this message follows a reply that calls no tool."""

_TRUNCATION_MARK = "\n[cut]"
_TRUNCATION_MARK_TOKENS = 8


@dataclass
class ToolLoop:
    """The state of one episode. If `play` raises, the fields still hold everything that happened before."""

    config: Rollout
    generator: Generator
    tools: Mapping[str, Tool]
    dialogue: Dialogue
    messages: list[Message]
    turns: int = 0
    calls: list[Call] = field(default_factory=list)
    tool_seconds: float = 0.0
    thinking: dict[int, str] = field(default_factory=dict)
    """Each reply's thinking as the model wrote it, by the reply's index in `messages`."""

    async def play(self, context: CallContext, seed: int, temperature: float) -> str:
        """Play the episode to its end, and return why it ended, as in `Episode.ended`."""
        while True:
            last = self.turns + 1 == self.config.max_turns
            try:
                reply, self.dialogue = await self.dialogue.reply(
                    derive_seed(seed, "turn", self.turns), temperature, context.clock, last=last
                )
            except ContextFull:  # an endpoint reveals its context window only by rejecting a request
                if self.turns == 0:
                    raise
                return "context"
            self.turns += 1
            self.thinking[len(self.messages)] = reply.thinking
            self.messages.append(message := self._with_call_ids(reply.message))
            if context.clock.remaining <= 0:  # the turn is kept, so that training can count it against the model
                raise EpisodeTimeout
            calls = message.get("tool_calls") or []
            if not calls and (last or self.config.termination_policy == "last_tool"):
                return reply.ended

            # Calls run in the order written, since each may depend on the one before.
            results = [await self._run_call(call, context, seed) for call in calls]
            try:
                if last:
                    return "max_turns" if reply.ended == "stop" else reply.ended
                self.dialogue = self.dialogue.extend(self.messages, results or [_CONTINUE])
            except ContextFull:
                return "context"
            finally:
                self.messages += results
            if not calls:
                self.messages.append(dict(_CONTINUE))

    async def _run_call(self, call: Message, context: CallContext, seed: int) -> Message:
        """Run a tool call, record its outcome, and return the message that holds its result."""
        started = time.monotonic()
        result, record = await execute_call(call, self.tools, context, derive_seed(seed, "call", len(self.calls)))
        self.tool_seconds += time.monotonic() - started
        try:
            for image in result.images:
                self.generator.check_image(image)
        except ValueError as cause:
            error = f"the tool's image can't be shown: {cause}"
            result, record = ToolResult(f"Error: {error}"), replace(record, outcome="failed", error=error)
        self.calls.append(record)
        return {"role": "tool", "tool_call_id": call["id"], "name": record.name, "content": self._content(result)}

    def _content(self, result: ToolResult) -> str | list[Message]:
        text = self._truncate(result.text)  # `execute_call` has removed the secrets, so no part of one is left
        if not result.images:
            return text
        images = [{"type": "image_url", "image_url": {"url": url}} for url in result.images]
        return [*images, *([{"type": "text", "text": text}] if text else [])]

    def _truncate(self, text: str) -> str:
        """Cut a tool's text to `rollout.max_tool_response` tokens, and mark the cut if there is room to."""
        limit = min(self.config.max_tool_response or self.generator.context, self.generator.context)
        truncated = self.generator.truncate(text, limit)
        if truncated == text or limit <= 2 * _TRUNCATION_MARK_TOKENS:
            return truncated
        return self.generator.truncate(truncated, limit - _TRUNCATION_MARK_TOKENS) + _TRUNCATION_MARK

    def _with_call_ids(self, message: Message) -> Message:
        if not (calls := message.get("tool_calls")):
            return message
        numbered = enumerate(calls, len(self.calls))
        calls = [call | {"id": call.get("id") or f"call_{number}"} for number, call in numbered]
        return message | {"tool_calls": calls}
