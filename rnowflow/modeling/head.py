"""Log-probabilities of chosen tokens, without ever holding the logits of more than one chunk."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rnowflow.modeling.cpu.products import product

CHUNK_ROWS = {"cpu": 128, "cuda": 512}
_STREAMED = 768, 1536  # rows, and tokens of the vocabulary: logits that stay in a CPU's cache


def token_logprobs(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    weight: Tensor | None = None,
) -> Tensor:
    """Row i's log-probability of `targets[i]` under a frozen head, differentiable in `hidden`.

    Each result depends on its own row alone, so its whole Jacobian is one vector of that row's size. Taking
    it while the chunk's logits exist means that the backward pass neither keeps nor recomputes them.
    Given the `weight` of a linear head, the softmax is written straight in its precision, without autograd.
    """
    rows = CHUNK_ROWS[hidden.device.type]
    values, slopes = [], []
    for chunk, chosen in zip(hidden.detach().split(rows), targets[:, None].split(rows), strict=True):
        if not hidden.requires_grad:
            values.append(_log_softmax(head(chunk), temperature).gather(1, chosen))
            continue
        if weight is None:
            logits = head(chunk.requires_grad_())
            value, excess = _excess(_log_softmax(logits.detach(), temperature), chosen, logits.dtype)
            slopes += torch.autograd.grad(logits, chunk, excess)
        else:
            value, excess = _excess(_log_softmax(head(chunk), temperature), chosen, weight.dtype)
            slopes.append(excess @ weight)
        values.append(value)
        del excess  # or it would outlive the next chunk's logits
    if not slopes:
        return torch.cat(values)[:, 0]
    return _with_slopes(torch.cat(values)[:, 0], hidden, torch.cat(slopes), temperature)


def streamed_logprobs(
    weight: Tensor, bias: Tensor | None, hidden: Tensor, targets: Tensor, temperature: float
) -> Tensor:
    """`token_logprobs` of a linear head, going through the vocabulary as flash attention does through keys."""
    values, slopes = [], []
    pieces = -(-len(hidden) // _STREAMED[0])
    with torch.no_grad():
        for rows, chosen in zip((hidden / temperature).chunk(pieces), targets.chunk(pieces), strict=True):
            peak, total = rows.new_full((len(rows), 1), -torch.inf), rows.new_zeros(len(rows), 1)
            picked, expected = torch.empty_like(total), torch.zeros_like(rows)
            for start in range(0, len(weight), _STREAMED[1]):
                part = slice(start, start + _STREAMED[1])
                logits = product(rows, weight[part], None if bias is None else bias[part] / temperature)
                places = (chosen - start)[:, None]
                picked = logits.gather(1, places.clamp(0, logits.shape[1] - 1)).where(places >= 0, picked)
                before, peak = peak, peak.maximum(logits.amax(1, keepdim=True))
                shares, fading = logits.sub_(peak).exp_(), (before - peak).exp_()
                total.mul_(fading).add_(shares.sum(1, keepdim=True))
                if hidden.requires_grad:
                    product(shares, weight[part].T, onto=expected.mul_(fading))
            values.append((picked - peak - total.log())[:, 0])
            slopes.append(expected.div_(total).sub_(weight[chosen]))
    found = torch.cat(values)
    return _with_slopes(found, hidden, torch.cat(slopes), temperature) if hidden.requires_grad else found


def _with_slopes(values: Tensor, hidden: Tensor, slopes: Tensor, temperature: float) -> Tensor:
    """The values, with a gradient in `hidden` of the slopes over -temperature."""
    linear = (hidden.float() * slopes).sum(-1) / -temperature
    return values + (linear - linear.detach())


def token_logprobs_and_entropy(
    head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Differentiable in the head's weights too, at the cost of computing each chunk's logits twice."""

    def score(chunk: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = _log_softmax(head(chunk), temperature)
        finite = logprobs.clamp(min=torch.finfo(logprobs.dtype).min)  # 0 times -inf would be NaN
        return logprobs.gather(1, chosen)[:, 0], -(logprobs.exp() * finite).sum(-1)

    rows = CHUNK_ROWS[hidden.device.type]
    chunks = zip(hidden.split(rows), targets[:, None].split(rows), strict=True)
    logprobs, entropies = zip(*(checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits.float() / temperature).log_softmax(-1, torch.float32)


def _excess(logprobs: Tensor, chosen: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The chosen log-probabilities, and softmax - one_hot: -temperature times their gradient in the logits."""
    values = logprobs.gather(1, chosen)
    softmax = torch.exp(
        logprobs, out=logprobs if dtype == logprobs.dtype else torch.empty_like(logprobs, dtype=dtype)
    )
    return values, softmax.scatter_(1, chosen, values.expm1().to(dtype))
