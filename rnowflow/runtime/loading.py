"""Makes the learner, the sampler and the teacher of a project. Both runtimes do it this way."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial

import torch
from transformers import PreTrainedModel

from rnowflow.config.validate import Allocation
from rnowflow.errors import Refused
from rnowflow.interfaces import ChatFormat, ChatOptions, Sampler, ServedModel, Sharing, StandaloneEngine
from rnowflow.learner.readers import EngineReader, PolicyReader, Reader
from rnowflow.learner.teacher import Teacher
from rnowflow.modeling import Policy
from rnowflow.modeling.adapter import Adapter
from rnowflow.modeling.device import make_memory_returnable, usable_threads
from rnowflow.modeling.frozen import load_frozen
from rnowflow.modeling.placement import check_fit, choose_device, dtype_name
from rnowflow.modeling.policy import context_limit, vocabulary_size
from rnowflow.modeling.ranks import ALONE, Ranks
from rnowflow.project.load import Project
from rnowflow.runs.sources import ModelSource
from rnowflow.runtime.learner_worker import LocalLearnerWorker
from rnowflow.runtime.tuning import TrainedWeights, prepare_for_tuning

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelLoader:
    """Call it on the compute thread."""

    project: Project
    now: datetime
    training: bool = True
    ranks: Ranks = ALONE

    @cached_property
    def chat(self) -> ChatFormat:
        return self.project.load_format(self.now)

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The policy without its weights."""
        return self._prepared(self._skeleton(self.project.model))[0]

    def learner_worker(self) -> LocalLearnerWorker:
        if not self._allocation:
            self._check_fit(self.project.model, self._tuning, self._holds)
        chat = self.chat  # it is refused sooner than a download ends
        self._prepare_to_share()
        return LocalLearnerWorker(self.project, *self._policy(), chat, training=self.training)

    def sampler(self, sharing: Sharing, policy: Policy | None = None) -> Sampler:
        """`policy` is the learner's, if that is in this process."""
        engine, source, allocation = self.project.settings.engine, self.project.model, self._allocation
        if self.project.supervised:  # its plan has no sampler
            allocation = None
        if allocation:
            engine = engine.within(allocation.sampler)
        if isinstance(engine, StandaloneEngine):
            context = self.project.settings.served_context(self.project.context(context_limit(self.skeleton)))
            saved = None if self.training else source
            return engine.launch(self._served(source, saved, self.skeleton, context, sharing))
        if policy is None and not allocation:
            self._check_fit(source, "qlora" if self._tuning == "qlora" else None, (0, 1))
        return engine.start(policy or self._policy()[0], self.chat.decode)

    def teacher(self, sharing: Sharing) -> Teacher:
        source = self.project.teacher
        family = self.project.settings.model
        rollout = self.project.settings.config.rollout
        assert source is not None
        if not self._allocation:
            self._check_fit(source, None, (0, 1), self.project.settings.config.teacher.tensor_parallel or 1)
        chat = source.load_format(family, ChatOptions(now=self.now))
        if mode := rollout.reasoning_mode:
            with suppress(Refused):  # a teacher without that mode reads the student's replies in its own
                chat = source.load_format(family, ChatOptions(reasoning_mode=mode, now=self.now))
        return Teacher(self._reader(source, sharing), chat, vocabulary_size(self.skeleton), self.chat)

    def _reader(self, source: ModelSource, sharing: Sharing) -> Reader:
        config, family = self.project.settings.config, self.project.settings.model
        served = (engine := self.project.settings.teacher_engine(alone=sharing == "alone")) is not None
        if not served:
            self._prepare_to_share()
        model = self._skeleton(source) if served else self._model(source, self._device, quantized=False)
        if source.adapter:
            Adapter.saved(model, source.adapter)
        if engine is None:
            policy = Policy(model.requires_grad_(False), family.image_inputs)
            return PolicyReader(policy, config.rollout.temperature, config.trainer.micro_batch_tokens)
        # Another tokenizer may take more tokens for the same text.
        context = min(filter(None, (2 * config.rollout.max_context_window, context_limit(model))))
        if (allocation := self._allocation) and allocation.teacher:
            engine, context = engine.within(allocation.teacher), allocation.teacher_context
        scoring = replace(self._served(source, source, model, context, sharing), scores=True)
        return EngineReader(engine.launch(scoring), context, vocabulary_size(model))

    def _served(
        self,
        source: ModelSource,
        saved: ModelSource | None,
        skeleton: PreTrainedModel,
        context: int,
        sharing: Sharing,
    ) -> ServedModel:
        log.info("Serving %s on %s in %s.", source.base, self._device, dtype_name(self._dtype))
        return ServedModel(
            path=source.weights_path(),
            adapter=saved.adapter if saved else None,
            skeleton=skeleton,
            chat=self.chat,
            device=self._device,
            context=context,
            sharing=sharing,
        )

    def _policy(self) -> tuple[Policy, TrainedWeights]:
        source = self.project.model
        image_inputs = self.project.settings.model.image_inputs
        quantized = self._tuning == "qlora"
        if self.ranks.size == 1 or quantized:  # 4-bit weights can't be sharded, so each rank holds them all
            model, weights = self._prepared(self._model(source, self._device, quantized=quantized))
            return Policy(model, image_inputs, self.ranks), weights
        from rnowflow.modeling.deferred import load_deferred
        from rnowflow.modeling.sharded import ShardedPolicy

        def load() -> tuple[ShardedPolicy, TrainedWeights]:
            log.info("Loading %s in shards on %s in %s.", source.base, self._device, dtype_name(self._dtype))
            deferred = load_deferred(self.project.settings.model, source.weights_path(), self._dtype)
            model, weights = self._prepared(deferred)
            again = (lambda: load()[0]) if self._tuning == "full" else None
            return ShardedPolicy(model, image_inputs, self.ranks, self._device, again), weights

        return load()

    def _prepared(self, model: PreTrainedModel) -> tuple[PreTrainedModel, TrainedWeights]:
        settings, saved = self.project.settings, self.project.model.adapter
        return model, prepare_for_tuning(model, settings, saved, training=self.training, ranks=self.ranks)

    def _model(self, source: ModelSource, device: torch.device, *, quantized: bool) -> PreTrainedModel:
        log.info(
            "Loading %s on %s in %s.",
            source.base,
            self._device,
            "4 bits" if quantized else dtype_name(self._dtype),
        )
        return load_frozen(
            self.project.settings.model, source.weights_path(), device, self._dtype, quantized=quantized
        )

    def _skeleton(self, source: ModelSource) -> PreTrainedModel:
        return self.project.settings.model.load_skeleton(source.config_path(), self._dtype).requires_grad_(False)

    def _prepare_to_share(self) -> None:
        if self._device.type == "cuda" and isinstance(self.project.settings.engine, StandaloneEngine):
            make_memory_returnable()

    def _check_fit(
        self, source: ModelSource, tuning: str | None, holds: tuple[int, int], devices: int = 1
    ) -> None:
        """This is the check for whatever has no plan: a CPU, or the sampler of a supervised run's evals."""
        if tuning != "qlora" and self._device.type == "cuda":
            devices *= self.ranks.size
        parameters, (copies, trained) = self.project.settings.model.count_parameters(source.base), holds
        check_fit(
            source.base,
            parameters,
            self._device,
            self._dtype,
            tuning,
            copies=copies,
            trained=trained,
            devices=devices,
            suits_qlora=partial(self._suits_qlora, source),
        )

    def _suits_qlora(self, source: ModelSource) -> bool:
        from rnowflow.runtime.planning.sizes import measure_model

        return measure_model(self.project.settings, source, torch.bfloat16, training=False).suits_qlora

    @property
    def _allocation(self) -> Allocation | None:
        return self.project.settings.allocation

    @property
    def _holds(self) -> tuple[int, int]:
        """How many frozen copies of a model that is trained in full, and how many that learn."""
        needs = self.project.settings.algorithm.needs
        return (not self.project.supervised) + ("reference" in needs), 1 + ("critic" in needs)

    @property
    def _tuning(self) -> str | None:
        tuning = self.project.settings.config.model.tuning
        return tuning if self.training or tuning == "qlora" else None

    @property
    def _device(self) -> torch.device:
        return self._placement[0]

    @property
    def _dtype(self) -> torch.dtype:
        return self._placement[1]

    @cached_property
    def _placement(self) -> tuple[torch.device, torch.dtype]:
        config = self.project.settings.config
        torch.set_num_threads(config.runtime.threads or usable_threads())
        return choose_device(config.runtime.device, config.model.dtype)
