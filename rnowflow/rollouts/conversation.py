"""A person's conversation with a model: one sandbox throughout, and no rewards."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rnowflow.config.schema import Rollout
from rnowflow.rollouts.dialogue import Generator
from rnowflow.rollouts.turns import Turns
from rnowflow.tools.toolbox import Caller, Tool
from rnowflow.types import Message


@dataclass
class Conversation:
    config: Rollout
    generator: Generator
    tools: Mapping[str, Tool]
    caller: Caller
    messages: list[Message] = field(default_factory=list)

    async def answer(self, text: str, seed: int, temperature: float) -> tuple[list[Message], str]:
        """The turns and tool results that follow, and why they end. If it raises, nothing has been added."""
        prompt = [*self.messages, {"role": "user", "content": text}]
        dialogue = self.generator.open(prompt, [tool.schema for tool in self.tools.values()])
        turns = Turns(self.config, self.generator, self.tools, dialogue, [*prompt])
        ended = await turns.play(self.caller, seed, temperature)
        self.messages = turns.messages
        return turns.messages[len(prompt) :], ended
