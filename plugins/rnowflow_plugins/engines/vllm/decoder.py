"""Steps vLLM's engine in this process. When a generation is over is decided here, as for the torch engine."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from rnowflow.api import Refused, Request, Segment, Unavailable
from rnowflow_plugins.engines.generation import Generation
from rnowflow_plugins.engines.vllm.prompts import as_prompt, expanded

_COLDEST, _HOTTEST = 0.01, 2


class Scoring(Generation):
    """Reads a segment. vLLM writes a token after every prompt, which is thrown away."""

    def __init__(self, segment: Segment) -> None:
        super().__init__(Request(prompt=segment.tokens, max_tokens=1, seed=0, temperature=0), str)
        self.segment = segment
        self.scores: list[float] = []


class VllmDecoder:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._running: dict[str, Generation] = {}
        self._names = map(str, count())
        self.adapter: Any = None
        self.preempted: set[str] = set()
        """The requests that vLLM has dropped from a full cache, and then computed again."""

    @property
    def busy(self) -> bool:
        return bool(self._running) or self._engine.has_unfinished_requests()

    def step(self, arrived: Sequence[Generation]) -> list[Generation]:
        for generation in arrived:
            self._admit(generation)
        finished = set()
        for output in self._engine.step() if self._engine.has_unfinished_requests() else ():
            _take(self._running[output.request_id], output)
            if output.metrics and output.metrics.num_preemptions:
                self.preempted.add(output.request_id)
            if output.finished:
                finished.add(output.request_id)
        over = [name for name, generation in self._running.items() if generation.over]
        if early := [name for name in over if name not in finished]:
            self._engine.abort_request(early)
        return [self._running.pop(name) for name in over]

    def forget(self) -> None:
        names, self._running = list(self._running), {}
        self._engine.abort_request(names)

    def _admit(self, generation: Generation) -> None:
        request, name = generation.request, next(self._names)
        if request.temperature and not _COLDEST <= request.temperature <= _HOTTEST:  # it would raise a low one
            cause = (
                f"vLLM takes a temperature of 0, or from {_COLDEST} to {_HOTTEST}, and not {request.temperature:g}"
            )
            raise Refused(cause, "change it, or use rollout=torch")
        self._running[name] = generation
        (prompt,) = self._engine.renderer.render_cmpl([as_prompt(request.prompt)])
        if prompt["type"] == "multimodal" and prompt["prompt_token_ids"] != expanded(request.prompt):
            generation.fault = Unavailable(
                "vLLM laid the prompt's images out in other tokens than the learner does"
            )
            return
        settings = SamplingParams(
            temperature=request.temperature,
            seed=request.seed,
            max_tokens=request.max_tokens,
            ignore_eos=True,
            stop_token_ids=sorted(request.stop_ids),
            logprobs=0,
            prompt_logprobs=0 if isinstance(generation, Scoring) else None,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        self._engine.add_request(name, prompt, settings, lora_request=self.adapter)


def _take(generation: Generation, output: Any) -> None:
    if isinstance(generation, Scoring) and output.prompt_logprobs:
        segment = generation.segment
        generation.scores = [next(iter(output.prompt_logprobs[at].values())).logprob for at in segment.sampled]
    (written,) = output.outputs
    for token, logprobs in zip(written.token_ids, written.logprobs or (), strict=True):
        if not math.isfinite(logprobs[token].logprob):
            raise FloatingPointError("the model's logits are not finite")
        if not generation.over:
            generation.append(token, logprobs[token].logprob)
    if output.finished and not generation.over:
        generation.fault = Unavailable(f"vLLM ended a reply early: {written.finish_reason}")
