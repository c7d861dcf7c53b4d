"""The GPU benchmark's baseline: plain transformers and peft with SDPA, autocast and completion-only logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rnowflow.types import Batch, Request, Segment


def logprobs(model: Any, segments: Sequence[Segment]) -> Tensor:
    """Return the sampled tokens' log-probabilities. All segments must have the same shape."""
    tokens, sampled = (
        torch.tensor([segment.tokens for segment in segments], device="cuda"),
        len(segments[0].sampled),
    )
    with torch.autocast("cuda", torch.bfloat16, enabled=model.dtype == torch.bfloat16):
        logits = model(input_ids=tokens, use_cache=False, logits_to_keep=sampled + 1).logits[:, :-1]
    return -cross_entropy(logits.flatten(0, 1).float(), tokens[:, -sampled:].flatten(), reduction="none")


def trainer(model: Any, batch: Batch, rows: int, recompute: bool) -> Callable[[], None]:
    """Return a function that takes one policy-gradient step, in micro-batches of `rows` sequences."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=0, fused=True)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    model.train(recompute)
    torch.backends.cuda.enable_cudnn_sdp(True)  # torch's default, and the fastest for a fixed shape

    def step() -> None:
        for start in range(0, len(batch), rows):
            examples = batch[start : start + rows]
            factors = torch.tensor([example.weight * example.advantages[0] for example in examples], device="cuda")
            token_logprobs = logprobs(model, [example.segments[0] for example in examples]).view(len(examples), -1)
            (-factors @ token_logprobs.sum(1)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def generate(model: Any, requests: Sequence[Request]) -> None:
    prompts = torch.tensor([request.prompt for request in requests], device="cuda")
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would build a new plan for every token
    with torch.autocast("cuda", torch.bfloat16):
        model.eval().generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=requests[0].max_tokens,
            do_sample=True,
            top_k=0,
            pad_token_id=0,
        )
