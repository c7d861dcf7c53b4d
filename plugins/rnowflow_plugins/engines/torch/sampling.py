"""Samples each sequence's next token from its logits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from rnowflow_plugins.engines.generation import Generation

_BLOCK = 256
_CPU_CHUNK_ROWS = 4  # the rows of logits that fit in a CPU's cache


def sample_tokens(generations: Sequence[Generation], logits: Tensor) -> None:
    """Append one token to each generation, from its row of `logits` and its own random generator.

    This is Gumbel-max sampling in two levels: first a block of the vocabulary, then a token in that block. It is
    exact, and needs a few hundred random numbers instead of one per token. Unlike inverting the CDF, its result is
    hardly ever changed by the rounding differences between one batch shape and another.
    """
    rows, vocabulary = logits.shape
    logits = logits.float()

    def to_device(values: Tensor) -> Tensor:
        """Copy to the device without synchronising, so that a GPU computes the logits while the noise is drawn."""
        return (values.pin_memory() if logits.is_cuda else values).to(logits.device, non_blocking=True)

    temperatures = [generation.request.temperature for generation in generations]
    if any(temperature not in (0, 1) for temperature in temperatures):
        logits = logits / to_device(torch.tensor([[temperature or 1.0] for temperature in temperatures]).float())
    if vocabulary % _BLOCK:
        logits = pad(logits, (0, -vocabulary % _BLOCK), value=-math.inf)
    blocks = logits.view(rows, -1, _BLOCK)
    block_logits = (
        blocks.logsumexp(-1)
        if logits.is_cuda
        else torch.cat([chunk.logsumexp(-1) for chunk in blocks.split(_CPU_CHUNK_ROWS)])
    )

    size = blocks.shape[1] + _BLOCK
    uniform = torch.stack(
        [torch.rand(size, generator=generation.rng, dtype=torch.float64) for generation in generations]
    )
    gumbel = to_device(uniform).log_().neg_().log_().neg_().float()
    row_indices = torch.arange(rows, device=logits.device)
    block = (block_logits + gumbel[:, _BLOCK:]).argmax(-1)
    tokens = block * _BLOCK + (blocks[row_indices, block] + gumbel[:, :_BLOCK]).argmax(-1)
    if 0 in temperatures:
        tokens = tokens.where(to_device(torch.tensor(temperatures) > 0), logits.argmax(-1))
    logprobs = logits[row_indices, tokens] - block_logits.logsumexp(-1)

    for generation, token, logprob in zip(generations, tokens.tolist(), logprobs.tolist(), strict=True):
        if not math.isfinite(logprob):
            raise FloatingPointError("the model's logits are not finite")
        generation.append(token, logprob)
