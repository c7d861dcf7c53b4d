"""Draws each sequence's next token."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from rnowflow_plugins.engines.generation import Generation

_BLOCK = 256
_IN_CACHE = 4  # rows


def draw(generations: Sequence[Generation], logits: Tensor) -> None:
    """Append one token to each generation, from its row of `logits` and its own stream of noise.

    This is Gumbel-max in two levels, a block of the vocabulary and then a token in it. It is exact, needs a
    few hundred random numbers instead of one per token, and unlike inverting the CDF is hardly ever tipped
    by the rounding differences between one batch shape and another.
    """
    rows, vocabulary = logits.shape
    logits = logits.float()

    def send(values: Tensor) -> Tensor:
        """Without waiting for a GPU, which computes the logits while the noise is being made."""
        return (values.pin_memory() if logits.is_cuda else values).to(logits.device, non_blocking=True)

    temperatures = [generation.request.temperature for generation in generations]
    if any(temperature not in (0, 1) for temperature in temperatures):
        logits = logits / send(torch.tensor([[temperature or 1.0] for temperature in temperatures]).float())
    if vocabulary % _BLOCK:
        logits = pad(logits, (0, -vocabulary % _BLOCK), value=-math.inf)
    blocks = logits.view(rows, -1, _BLOCK)
    block_logits = (
        blocks.logsumexp(-1)
        if logits.is_cuda
        else torch.cat([one.logsumexp(-1) for one in blocks.split(_IN_CACHE)])
    )

    size = blocks.shape[1] + _BLOCK
    uniform = torch.stack([torch.rand(size, generator=each.noise, dtype=torch.float64) for each in generations])
    gumbel = send(uniform).log_().neg_().log_().neg_().float()
    every_row = torch.arange(rows, device=logits.device)
    block = (block_logits + gumbel[:, _BLOCK:]).argmax(-1)
    tokens = block * _BLOCK + (blocks[every_row, block] + gumbel[:, :_BLOCK]).argmax(-1)
    if 0 in temperatures:
        tokens = tokens.where(send(torch.tensor(temperatures) > 0), logits.argmax(-1))
    logprobs = logits[every_row, tokens] - block_logits.logsumexp(-1)

    for generation, token, logprob in zip(generations, tokens.tolist(), logprobs.tolist(), strict=True):
        if not math.isfinite(logprob):
            raise FloatingPointError("the model's logits are not finite")
        generation.append(token, logprob)
