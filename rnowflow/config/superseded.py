"""What a choice on the command line does to the file's keys for the thing that it replaces."""

import dataclasses
from typing import Any

from rnowflow.config.compose import Composed
from rnowflow.config.implied import default_learning_rate
from rnowflow.config.overrides import COMMAND_LINE
from rnowflow.config.schema import ROLES, SUPERVISED
from rnowflow.registry import Kind, registry

_SAME_AS_UNSET = {"teacher.engine": "torch", "teacher.tensor_parallel": 1, "runtime.offload": False}
"""The keys that are for vLLM, each with the value that asks nothing of it."""


def drop_replaced_keys(kind: Kind, composed: Composed) -> list[str]:
    """A part chosen on the command line replaces the file's, and with it the keys that only that one had."""
    selector, offers = f"{kind.section}.{kind.selector}", registry().offers[kind.name]
    name = composed.get(selector)
    # ReinforceNow's supervised projects may carry an `algorithm` section that nothing reads.
    replaced = selector in composed.overridden or (
        kind.name == "algorithm" and composed.dataset_type in SUPERVISED
    )
    if not replaced or not isinstance(name, str | None):
        return []
    keys = {other: {field.name for field in dataclasses.fields(offer.part)} for other, offer in offers.items()}
    foreign = set().union(*keys.values()) - keys.get(name or "", set())
    own_type = str(composed.layer.values.get("dataset_type")).strip().lower()
    if kind.name == "algorithm" and (own_type == "distill") != (composed.dataset_type == "distill"):
        foreign.add("kl_penalty_coef")  # in distillation it weighs the teacher, and otherwise the reference
    dropped = []
    for key, value in composed.extra_keys(kind.section).items():
        if key in foreign and composed.origin(f"{kind.section}.{key}")[0] != COMMAND_LINE:
            del composed.values[kind.section][key]
            if value is not None:
                dropped.append(f"{kind.section}.{key} is dropped: it was for another {kind.name} than {name}.")
    return dropped


def drop_superseded(composed: Composed) -> list[str]:
    """`runtime=local` and `rollout=torch` on the command line set aside what a file says for Ray and vLLM."""
    blank: dict[str, Any] = {}
    if "runtime.name" in composed.overridden and composed.get("runtime.name") == "local":
        blank |= {"runtime.address": None, "runtime.gpus": None} | {f"runtime.{role}": {} for role in ROLES}
    if "rollout.engine" in composed.overridden and composed.get("rollout.engine") != "vllm":
        blank |= dict.fromkeys(_SAME_AS_UNSET)
    dropped = []
    for key, nothing in blank.items():
        value, (section, name) = composed.get(key), key.split(".")
        is_set = (
            any(value.values())
            if isinstance(value, dict)
            else value not in (None, nothing, _SAME_AS_UNSET.get(key))
        )
        if is_set and composed.origin(key)[0] != COMMAND_LINE:
            composed.values[section][name] = nothing
            dropped.append(f"{key} is dropped: it was for {'vLLM' if key in _SAME_AS_UNSET else 'Ray'}.")
    return dropped


def drop_adapter_rate(composed: Composed) -> list[str]:
    """`model.tuning=full` on the command line sets aside the learning rate of a file that asks for an adapter."""
    model, key = composed.layer.values.get("model"), "trainer.learning_rate"
    written = str(model.get("tuning")).strip().lower() if isinstance(model, dict) else None
    replaced = written in ("lora", "qlora") and str(composed.get("model.tuning")).strip().lower() == "full"
    if not replaced or key not in composed.layer.lines or composed.origin(key)[0] == COMMAND_LINE:
        return []
    composed.values["trainer"]["learning_rate"] = rate = default_learning_rate(composed)
    return [f"{key} is dropped: it was for {written}. Full tuning takes {rate:g}."]
