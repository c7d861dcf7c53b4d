"""How many tokens a model can take in one pass, given the memory that is left beside its weights."""

import math

from rnowflow.interfaces import Activations
from rnowflow.learner.microbatches import MicroBatch
from rnowflow.modeling import Policy, free_memory
from rnowflow.modeling.activations import measure_activations
from rnowflow.modeling.device import total_memory
from rnowflow.modeling.ranks import local
from rnowflow.types import Segment

TARGET_TOKENS = {"cpu": 1536, "cuda": 16384}  # enough rows for matrix products to reach full speed
GPU_SHARE = 0.8  # of free memory; the rest is for the head's chunks, temporaries and fragmentation
_RECOMPUTING_SHARE = 0.15  # of a micro-batch's activations: the layers' inputs, and the layer being recomputed


class Capacity:
    """Measures a policy's activations once, and learns from micro-batches that ran out of memory."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.activations = _activations_of(policy)
        self._per_token = max(1.0, self.activations.per_token)
        self.ceiling = math.inf
        """No micro-batch of several episodes may be larger, since one that was has run out of memory."""

    def tokens(self) -> int:
        """How many tokens' activations fit at once."""
        policy = self._policy
        if policy.device.type == "cuda":
            trained = [local(weight) for weight in policy.adapter_weights().values() if weight.requires_grad]
            gradients = sum(weight.nbytes + 4 * weight.numel() for weight in trained)  # a pass's, and their sum
            room = GPU_SHARE * (free_memory(policy.device) - gradients)
        else:  # not free memory, so that a resumed run cuts its batches the same way
            weights = sum(weight.numel() * weight.itemsize for weight in policy.model.parameters())
            room = (total_memory(policy.device) - weights) / 2 / policy.ranks.size
        return max(1, int(min(self.ceiling, room / self._per_token)))

    def target(self) -> int:
        """The size that a micro-batch should have if its prompts are short."""
        return min(TARGET_TOKENS[self._policy.device.type], self.tokens())

    def limit(self) -> int:
        """The largest micro-batch that fits, which it does by recomputing every layer's activations."""
        return max(1, int(min(self.ceiling, self.tokens() / _RECOMPUTING_SHARE)))

    def overflow(self, piece: MicroBatch) -> float:
        """The share of a micro-batch's activations that don't fit, and must be computed twice instead."""
        longest = max(len(segment.tokens) for example in piece.examples for segment in example.segments)
        scores = piece.tokens * longest * self.activations.per_pair
        copies = piece.prefixes * _key_value_bytes(self._policy)
        fitting = self.tokens() / (piece.tokens + (scores + copies) / self._per_token)
        return 0.0 if fitting >= 1 else min(1.0, 1 - fitting + _RECOMPUTING_SHARE)


def _activations_of(policy: Policy) -> Activations:
    if not any(weight.requires_grad for weight in policy.adapter_weights().values()):
        return Activations(per_token=0)
    if policy.is_fused:  # these layers keep their activations themselves, where autograd can't count them
        config = policy.model.config.get_text_config()
        kept = 8 * config.hidden_size + 2 * config.intermediate_size
        return Activations(per_token=config.num_hidden_layers * kept * policy.model.dtype.itemsize)

    def forward(length: int) -> None:
        segment = Segment(tokens=(0,) * (length + 1), sampled=[length], logprobs=[], versions=[])
        states = policy.states([segment])
        if policy.is_sharded:  # FSDP expects a backward pass to follow
            states.sum().backward()
            policy.model.zero_grad()

    return measure_activations(policy.model, forward)


def _key_value_bytes(policy: Policy) -> float:
    """On the slowest path of attention, each branch keeps about this much for every token above it."""
    config = policy.model.config.get_text_config()
    if policy.uses_flash or (policy.is_fused and not getattr(config, "sliding_window", None)):
        return 0.0
    return float(config.num_hidden_layers * 2 * config.hidden_size * policy.model.dtype.itemsize)
