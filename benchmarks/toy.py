"""A task small enough for hundreds of real runs, and a model of 100,000 parameters that half knows it.

A prompt is one of four capital letters, followed by two meaningless letters. A completion is some dots and then a
digit, and the right digit depends on the capital. With the tool, the model may ask for the digit first.
"""

import json
import random
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rnowflow.api import ChatOptions, Message
from rnowflow_plugins.models.chat import TemplateFormat

ANSWERS = {"A": "3", "B": "1", "C": "4", "D": "2"}
PROMPTS = ["".join(letters) for letters in product(ANSWERS, "abcdefgh", "abcdefgh")]
TOOLS = """\
import random, time
from rnowflow import ToolArgs, tool

@tool
def ask({parameters}args: ToolArgs):
    {body}
"""
REWARDS = """\
import random, time
from rnowflow import get_response, reward
"""
REWARD = """
@reward
def {name}(args, messages):
    reply = get_response(messages)
    right = float(messages[-1]["role"] == "assistant" and reply.lstrip("!.") == args.metadata["answer"])
    return {expression}
"""

_TEMPLATE = "{% for m in messages %}<|start|>{{ m.role[0] }}{{ m.content }}<|end|>{% endfor %}"
_TEMPLATE += "{% if add_generation_prompt %}<|start|>a{% endif %}"
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_KEYED = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
# The model passes no arguments with either schema.
_SCHEMAS = [
    {"type": "function", "function": {"name": "ask", "description": "", "parameters": parameters}}
    for parameters in (_PARAMETERS, _KEYED)
]
_CALL = {"id": "1", "type": "function", "function": {"name": "ask", "arguments": "{}"}}
_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def write_model(folder: Path) -> Path:
    """Pretrain the model for a few seconds, first on right answers and then on mostly random ones, and save it."""
    rng, chat = random.Random(0), chat_format()
    torch.manual_seed(0)
    ids = {"vocab_size": 264, "bos_token_id": None, "eos_token_id": 1}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", **_SHAPE, **ids, initializer_range=0.05)
    )
    clean, noisy = ([_tokens(chat, *_conversation(rng, accuracy)) for _ in range(2000)] for accuracy in (1.0, 0.2))
    optimizer, steps = torch.optim.AdamW(model.parameters(), 3e-3), 600
    for step in range(steps):
        rows = rng.sample(clean if step < 0.7 * steps else noisy, 24)
        batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        model(batch.clamp(min=0), labels=batch).loss.backward()
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    chat.save(folder)
    return folder


def write_project(
    folder: Path, model: Path, rewards: dict[str, str], tool: str | None = None, answers: str = "usual"
) -> Path:
    """Write a project whose rewards are the given expressions. `tool` is a tool's body, or "parameters|body".

    `answers` is "usual", "new" (different from pretraining), "random", "shifted" (different on held-out rows only)
    or "leaked" (half of the held-out rows are also training rows).
    """
    rng = random.Random(0)

    def rows(prompts: list[str], shift: int = 0) -> str:
        digits = [int(rng.choice("1234") if answers == "random" else ANSWERS[prompt[0]]) for prompt in prompts]
        entries = (
            {"messages": [{"role": "user", "content": prompt}], "rewards": list(rewards)}
            | {"metadata": {"answer": str((digit + shift - 1) % 4 + 1)}}
            for prompt, digit in zip(prompts, digits, strict=True)
        )
        return "".join(json.dumps(entry) + "\n" for entry in entries)

    prompts = rng.sample(PROMPTS, len(PROMPTS))
    config = {
        "dataset_type": "rl",
        "data": {"batch_size": 4, "group_size": 8},
        "model": {"path": str(model), "qlora_rank": 8},
        "algorithm": {"kl_penalty_coef": 0},
        "rollout": {"max_tokens": 24, "max_turns": 2 if tool else 1, "reward_workers": 1, "tool_workers": 1},
        "trainer": {"num_epochs": 2, "max_steps": 40, "learning_rate": 3e-3},
        "tracker": {"name": "none"},
    }
    files = {
        "config.yml": json.dumps(config),
        "train.jsonl": rows(prompts[16 if answers == "leaked" else 32 :], shift=answers == "new"),
        "eval.jsonl": rows(prompts[:32], shift=answers in ("shifted", "new")),
        "rewards.py": REWARDS
        + "".join(REWARD.format(name=name, expression=code) for name, code in rewards.items()),
    }
    if tool:
        parameters, _, body = tool.rpartition("|")
        files["tools.py"] = TOOLS.format(parameters=parameters, body=body)
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def chat_format() -> TemplateFormat:
    """Return a byte-level chat format, with one extra token for each long phrase of tool use."""

    def with_phrases(phrases: list[str]) -> TemplateFormat:
        pieces = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        core.add_special_tokens(pieces[:2])
        core.add_tokens(phrases)
        tokenizer: Any = PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="<|end|>", chat_template=_TEMPLATE
        )
        return TemplateFormat(tokenizer, [1], ChatOptions(now=datetime.now()))

    plain = with_phrases([])
    prompts = (plain.decode(plain.render([{"role": "user", "content": "?"}], [schema])) for schema in _SCHEMAS)
    guides = [prompt.partition("<|end|>")[0].removeprefix("<|start|>s") for prompt in prompts]
    call = '<tool_call>{"name": "ask", "arguments": {}}</tool_call>'
    return with_phrases([*guides, call, "<tool_response>", "</tool_response>"])


def _conversation(rng: random.Random, accuracy: float) -> tuple[list[Message], list[dict[str, Any]]]:
    prompt, has_tool = rng.choice(PROMPTS), rng.random() < 0.5
    messages: list[Message] = [{"role": "user", "content": prompt}]
    digit = ANSWERS[prompt[0]] if rng.random() < accuracy else rng.choice("1234")
    if has_tool and rng.random() < 0.6:
        tool_result = rng.choice("1234")
        messages += [{"role": "assistant", "content": "", "tool_calls": [_CALL]}]
        messages += [{"role": "tool", "tool_call_id": "1", "content": tool_result}]
        digit = tool_result if rng.random() < 0.4 + accuracy / 2 else digit
    dots = "." * (rng.randrange(3, 20) if rng.random() < 0.1 else 3)
    reply = "" if rng.random() < 0.04 else "!" * (rng.random() < 0.3) + dots + digit
    return [*messages, {"role": "assistant", "content": reply}], [rng.choice(_SCHEMAS)] * has_tool


def _tokens(chat: TemplateFormat, messages: list[Message], tools: list[dict[str, Any]]) -> torch.Tensor:
    prompt, reply = chat.render_turn(messages, tools)
    return torch.tensor([*prompt, *reply])
