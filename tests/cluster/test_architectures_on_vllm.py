"""The presets' architectures sample on vLLM's CPU build, with an adapter, as the learner computes them.

That build runs quantised experts only on processors with AMX, so those checkpoints are served dequantised. It
has no torchvision, which vLLM's classes for Qwen3-VL, Qwen3.5 and all but the text half of Llama 4 import.
test_engine_contract.py covers Llama and SmolVLM.
"""

import os
from contextlib import contextmanager

import pytest

from rnowflow.api import Refused, Request
from rnowflow.modeling import adapter
from rnowflow_plugins.engines.vllm import _DEFAULT_ENVIRONMENT, _PRIVACY_ENVIRONMENT
from tests.support.checkpoints import edit_config, write_checkpoint
from tests.unit.plugins.engines.test_engine_contract import rigged

pytestmark = [pytest.mark.vllm, pytest.mark.thorough]

# The real widths, which are the only ones that its kernel for latent attention takes.
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_CHANGES = {
    "gpt_oss": {"head_dim": 64},
    "kimi_k2": _LATENT,
    "nemotron_h": {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3},  # it has no kernel for these experts
}


@pytest.fixture
def absorbs_adapters(monkeypatch):
    """Make the CPU build keep its experts' usual kernel when the adapter isn't on them, as vLLM 0.36 does."""
    os.environ.update(_DEFAULT_ENVIRONMENT | _PRIVACY_ENVIRONMENT)
    from vllm.lora import layers
    from vllm.model_executor.layers.fused_moe import layer

    stock = layer.FusedMoEConfig
    monkeypatch.setattr(layer, "FusedMoEConfig", lambda **fields: stock(**fields | {"is_lora_enabled": False}))
    return hasattr(layers, "MLAKVBProjWithLoRA")


@pytest.mark.parametrize("kind", ["kimi_k2", "llama4_text", "qwen3", "qwen3_moe", "gpt_oss", "nemotron_h"])
def test_vllm_follows_the_learners_adapter(kind, absorbs_adapters, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / kind, kind, **_CHANGES.get(kind, {}))
    if kind == "kimi_k2":  # which has DeepSeek-V3's class
        edit_config(folder, model_type=kind, auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})
    if kind == "kimi_k2" and not absorbs_adapters:
        with pytest.raises(Refused, match="kv_b_proj"):
            next(rigged(tmp_path / "refused", folder, "vllm"))
        targets = adapter._targets
        monkeypatch.setattr(
            adapter, "_targets", lambda model: [name for name in targets(model) if "kv_b" not in name]
        )
    with contextmanager(rigged)(tmp_path, folder, "vllm") as rig:
        request = Request(prompt=tuple(range(10, 30)), max_tokens=12, seed=1)
        rig.assert_follows_the_learner(request, *rig.generate(request))
