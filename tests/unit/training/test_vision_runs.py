"""Whole runs with images in their prompts and in their tools' results."""

import json

import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from rnowflow.modeling import Policy
from rnowflow.modeling.adapter import Adapter
from rnowflow_plugins.models.causal_lm import CausalLM
from rnowflow_plugins.models.vision.format import VisionFormat
from tests.support.agents import results, write_agent
from tests.support.pictures import encoded, image_part, noise, user
from tests.support.projects import metrics, rollouts, row
from tests.support.tiny_vision import OPTIONS, segment, stock_logprobs, stock_processor, write_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
LOOK = {"type": "function", "function": {"name": "look", "arguments": "{}"}}
TOOLS = """
import base64

@tool
def look(args: ToolArgs) -> dict:
    "Shows the picture."
    with open(args.metadata["file"], "rb") as file:
        data = base64.b64encode(file.read()).decode()
    return {"__vlm_image__": {"data": data, "format": "png"}, "text": "Here."}
"""


def showing(file, text="What?", **fields):
    return row([image_part(file), {"type": "text", "text": text}], **fields)


def assert_loads_in_plain_peft(base, folder, processor):
    """Nothing but the folder says how the image is scaled, how the prompt is written and what was learned."""
    message, reply = user(picture := noise(0, (200, 120)), "What?"), [7, 8]
    plain = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    plain = PeftModel.from_pretrained(plain, folder)
    content = [{"type": "image", "image": picture}, {"type": "text", "text": "What?"}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    family = CausalLM(max_image_pixels=4096)
    model = family.load_model(str(base), torch.device("cpu"), torch.float32)
    Adapter.saved(model, folder)
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    prompt = family.load_format(str(folder), OPTIONS).render([message])
    with torch.no_grad():
        actual = Policy(model, family.image_inputs).logprobs([segment(prompt, reply)], 1.0)
        torch.testing.assert_close(actual, stock_logprobs(plain, inputs, reply), atol=1e-3, rtol=0)


def test_qwen3_vl_trains_on_images_from_rows_and_tools(rnowflow, tmp_path, monkeypatch):
    base = write_model(tmp_path / "base", "qwen3_vl_moe")
    files = {"a.png": encoded(noise(0)), "b.png": encoded(noise(1, (16, 40))), "cut.png": encoded(noise(2))[:99]}
    rows = [showing("a.png", metadata={"file": name}) for name in files]
    rows.append(row([image_part("large.png")] * 16, metadata={"file": "a.png"}))
    project = write_agent(
        tmp_path / "project", TOOLS, base, rows=rows, files=files | {"large.png": encoded(noise(3, (99, 99)))}
    )

    # Random weights write no call, so each turn is read as one. Its tokens are sampled and trained as ever.
    parse = VisionFormat.parse
    monkeypatch.setattr(VisionFormat, "parse", lambda *arguments: parse(*arguments) | {"tool_calls": [LOOK]})
    settings = "model.max_image_pixels=4096", "rollout.max_turns=2", "rollout.max_context_window=1000"
    rnowflow("run", "-d", project, *settings, "data.batch_size=4", "data.shuffle=false", "run.dir=run")

    (step,) = metrics(tmp_path / "run")
    assert step["logprob/max_gap"] < 1e-3
    assert step["tokens/trained"] > 0
    first, second, broken, too_long = rollouts(tmp_path / "run")[::4]
    assert results(first)[0][0]["type"] == "image_url"
    assert results(first)[0] != results(second)[0]
    assert "the image can't be read" in results(broken)[0]
    assert "context window" in json.dumps(too_long)

    saved = tmp_path / "run/model"
    assert (saved / "video_preprocessor_config.json").is_file()
    assert_loads_in_plain_peft(base, saved, stock_processor(saved, "qwen3_vl"))


@pytest.mark.real_model
def test_smolvlm_trains_on_images_from_rows_and_tools(rnowflow, tmp_path):
    rewards = """
    @reward
    def letters(args: RewardArgs, messages: list) -> float:
        reply = get_response(messages).lower()
        return (args.metadata["colour"] in reply) - len(reply) / 100
    """
    files = {f"{colour}.png": encoded(Image.new("RGB", (64, 64), colour)) for colour in ("red", "blue")}
    question = "What color is the picture?"
    call = {"role": "assistant", "content": "", "tool_calls": [LOOK | {"id": "0"}]}
    failure = {"role": "tool", "tool_call_id": "0", "content": "Busy. Repeat the call."}
    asked = {"role": "user", "content": question}
    rows = [
        showing("red.png", question, tools=[], metadata={"colour": "red"}),
        row(messages=[asked, *[call, failure] * 2], metadata={"colour": "blue", "file": "blue.png"}),
    ]
    project = write_agent(tmp_path / "project", TOOLS, rewards=rewards, rows=rows, files=files)
    settings = "rollout.max_tokens=24", "rollout.max_turns=2", "rollout.temperature=0.5", "data.shuffle=false"
    rnowflow("run", "-d", project, "model=smolvlm-256m", *settings, "trainer.learning_rate=1e-4", "run.dir=run")

    (step,) = metrics(tmp_path / "run")
    assert step["logprob/max_gap"] < 1e-3
    episodes = rollouts(tmp_path / "run")
    assert any("red" in episode["messages"][-1]["content"].lower() for episode in episodes[:4])
    assert any(isinstance(result, list) for episode in episodes[4:] for result in results(episode))
    saved = tmp_path / "run/model"
    assert_loads_in_plain_peft(SMOLVLM, saved, AutoProcessor.from_pretrained(saved, backend="pil"))
