"""A model card, from what a run has recorded. It names no path of the machine that trained it."""

import html
import json
import re
from pathlib import Path

from rnowflow.config.layer import to_yaml
from rnowflow.config.schema import Config
from rnowflow.evaluation.results import measures
from rnowflow.runs.folder import RunFolder

_LOADING = """\
from {package} import {loader}
from transformers import AutoTokenizer

model = {loader}.from_pretrained("MODEL")
tokenizer = AutoTokenizer.from_pretrained("MODEL")"""


def model_card(run: RunFolder, config: Config, step: int, base: str | None, folder: Path) -> str:
    """For the model in `folder`."""
    record, is_adapter = run.record(), (folder / "adapter_config.json").is_file()
    base = base or str(record["started_from"])
    on_hub = not Path(base).is_absolute() and not Path(base).is_dir()
    base = base if on_hub else Path(base).name
    front = {
        "library_name": "peft" if is_adapter else "transformers",
        **({"base_model": base} if on_hub else {}),
        "tags": ["rnowflow", config.algorithm.name, *(["lora"] if is_adapter else [])],
    }
    facts = {
        "Base model": base,
        "Run": f"{record['id']}, step {step}",
        "Method": f"{config.algorithm.name}, {config.model.tuning}",
        "Rows a step": f"{config.data.batch_size}"
        + (f", {config.data.group_size} episodes each" if config.samples else ""),
        "Learning rate": f"{config.trainer.learning_rate:g}",
        "Trained with": f"rnowflow {record['rnowflow']}",
    }
    sections = [
        f"---\n{to_yaml(front).strip()}\n---",
        f"# {_plain(config.model.name or config.project_name or record['id'])}",
        _plain(config.model.description or config.description or ""),
        "| | |\n| --- | --- |\n" + "\n".join(f"| {name} | {_plain(value)} |" for name, value in facts.items()),
        _results(run, step),
        _use(folder, config, base, is_adapter=is_adapter),
        "The base model's licence and limits apply. Nothing was measured beyond what is shown here.",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _results(run: RunFolder, step: int) -> str:
    before, after = run.load_eval(0), run.load_eval(step)
    if not (before and after):
        return ""
    rows = [
        f"| {_plain(name)} | {before[name]:.3f} | {value:.3f} |"
        for name, value in measures(after).items()
        if name in before
    ]
    method = f"On {after['entries']:,} held-out entries" + (", greedy." if "pass@1" in after else ".")
    return "\n".join(["## Results\n", method, "\n| | Before | After |\n| --- | --- | --- |", *rows])


def _use(folder: Path, config: Config, base: str, *, is_adapter: bool) -> str:
    sees = any(folder.glob("*processor_config.json"))
    if is_adapter:
        package, loader = "peft", "AutoPeftModel" if sees else "AutoPeftModelForCausalLM"
        rank = json.loads((folder / "adapter_config.json").read_bytes())["r"]
        limit = max(8, 1 << (rank - 1).bit_length())
        serve = f"{base} --enable-lora --max-lora-rank {limit} --lora-modules tuned=MODEL"
        serve += " --chat-template MODEL/chat_template.jinja"
    else:
        package, loader = "transformers", "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM"
        serve = "MODEL"
    rounded = " The adapter was trained on a base of 4 bits (NF4), so load it on one."
    return (
        "## Use\n\nMODEL is this folder. Its chat template is the one that the model was trained with."
        f"{rounded if is_adapter and config.model.tuning == 'qlora' else ''}\n\n"
        f"```python\n{_LOADING.format(package=package, loader=loader)}\n```\n\n```\nvllm serve {serve}\n```"
    )


def _plain(text: str) -> str:
    return re.sub(r"([\\`*\[\]|])", r"\\\1", html.escape(" ".join(text.split()), quote=False))
