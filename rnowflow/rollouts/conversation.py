"""An interactive conversation between a person and the model, as in `rnowflow chat`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rnowflow.config.schema import Rollout
from rnowflow.rollouts.dialogue import Generator
from rnowflow.rollouts.tool_loop import ToolLoop
from rnowflow.tools.toolbox import CallContext, Tool
from rnowflow.types import Message


@dataclass
class Conversation:
    """A chat with tools and no rewards. It keeps one sandbox from start to end."""

    config: Rollout
    generator: Generator
    tools: Mapping[str, Tool]
    context: CallContext
    messages: list[Message] = field(default_factory=list)

    async def answer(self, text: str, seed: int, temperature: float) -> tuple[list[Message], str]:
        """Send a user message. Return the replies and tool results that follow, and why they ended.

        If this raises, `messages` is unchanged.
        """
        prompt = [*self.messages, {"role": "user", "content": text}]
        dialogue = self.generator.open(prompt, [tool.schema for tool in self.tools.values()])
        loop = ToolLoop(self.config, self.generator, self.tools, dialogue, [*prompt])
        ended = await loop.play(self.context, seed, temperature)
        self.messages = loop.messages
        return loop.messages[len(prompt) :], ended
