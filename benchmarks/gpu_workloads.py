"""The models and workloads of the GPU benchmark. Weights and tokens are random, so nothing is downloaded."""

import random
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rnowflow.modeling.adapter import Adapter
from rnowflow.types import Batch, Example, Request, Segment

_VOCABULARY = 151_936
_QWEN3 = {"vocab_size": _VOCABULARY, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960}
SHAPES: dict[str, dict[str, Any]] = {
    "0.6b": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
}
_TINY = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 512}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32}


def qwen3_shape(shape: str) -> dict[str, Any]:
    """Return the arguments of a Qwen3 config. The shape "tiny" is for rehearsals on a CPU."""
    return _QWEN3 | (_TINY if shape == "tiny" else SHAPES[shape])


def make_model(shape: str) -> Any:
    """Create a bfloat16 model on the GPU, with a non-zero LoRA adapter of rank 16."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3", **qwen3_shape(shape))
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        Adapter.fresh(model, rank=16, alpha=32, seed=0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.005)
    return model.eval()


@dataclass(frozen=True)
class Groups:
    """A workload of `count` prompts, each with `size` completions. `prompt` and `completion` are token counts."""

    count: int
    size: int
    prompt: int
    completion: int

    @property
    def tokens(self) -> int:
        """The number of tokens in all sequences, counting a prompt once for each of its completions."""
        return self.count * self.size * (self.prompt + self.completion)

    @property
    def sampled(self) -> int:
        return self.count * self.size * self.completion

    def requests(self) -> list[Request]:
        rng = random.Random(0)
        prompts = [tuple(rng.choices(range(_VOCABULARY), k=self.prompt)) for _ in range(self.count)]
        return [
            Request(prompt=prompt, max_tokens=self.completion, seed=rng.getrandbits(62))
            for prompt in prompts
            for _ in range(self.size)
        ]

    def batch(self) -> Batch:
        rng = random.Random(1)
        return [
            Example(
                [segment(request, rng.choices(range(_VOCABULARY), k=self.completion))],
                advantages=[rng.gauss()] * self.completion,
                weight=1 / self.sampled,
            )
            for request in self.requests()
        ]

    def training_flops(self, config: Any, *, shared: bool) -> float:
        """Return the FLOPs of a step's matrix multiplications, with frozen weights and no recomputation."""
        width, attention = config.hidden_size, config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        weights = width * (2 * attention + 2 * keys + 3 * config.intermediate_size)
        prompts = self.count * (1 if shared else self.size)
        tokens = prompts * self.prompt + self.sampled
        pairs = prompts * self.prompt**2 / 2 + self.sampled * (self.prompt + self.completion / 2)
        layer = 4 * weights * tokens + 12 * attention * pairs
        return float(config.num_hidden_layers * layer + 4 * width * config.vocab_size * self.sampled)


def segment(request: Request, completion: list[int]) -> Segment:
    sampled = list(range(len(request.prompt), len(request.prompt) + len(completion)))
    tokens = (*request.prompt, *completion)
    return Segment(tokens=tokens, sampled=sampled, logprobs=[0.0] * len(sampled), versions=[])
