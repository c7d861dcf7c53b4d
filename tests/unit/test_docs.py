"""The commands and links of the manual."""

import io
import re
import shlex
from pathlib import Path

import pytest

from rnowflow.cli.app import all_commands
from rnowflow.config.overrides import expand_sweep
from rnowflow.project.load import DEMO, load_settings
from rnowflow.workflows.loading import choosing
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("[er]*/**/README.md"))]


def command_lines(text):
    """Those of code blocks, and those in backticks that are more than a command's name or its synopsis."""
    blocks = "".join(re.findall(r"^```\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    inline = [one for one in re.findall(r"`(rnowflow [^`]+)`", text) if "[" not in one and " -" in one]
    lines = [*re.findall(r"^rnowflow\b.*", blocks.replace("\\\n", ""), re.MULTILINE), *inline]
    return [shlex.split(line, comments=True)[1:] for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_command_parses_and_its_keys_exist(page):
    commands = all_commands()
    for words in command_lines(page.read_text()):
        if {"--help", "algo=median"} & set(words):  # the example plugin's is run by test_installed.py
            continue
        name = next((name for name in commands if name.split() == words[: name.count(" ") + 1]), "train")
        rest = words if name == "train" else words[name.count(" ") + 1 :]
        with commands[name].make_context(name, list(rest)) as context:
            if overrides := context.params.get("overrides"):
                chosen = choosing(None, context.params.get("api_url"))
                load_settings(DEMO, [*chosen, *expand_sweep(overrides)[-1]])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]


def test_the_readmes_walk_from_a_csv_to_a_merged_model(rnowflow, tiny_model, monkeypatch):
    walk = (ROOT / "README.md").read_text().partition("## Your own task")[2].partition("\n## ")[0]
    Path("questions.csv").write_text("question,answer\n" + "".join(f"Say {n},{n}\n" for n in range(12)))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello"))
    for words in command_lines("".join(re.findall(r"^```\n.*?^```\n", walk, re.DOTALL | re.MULTILINE))):
        rnowflow(*words)
        if words[0] == "init":
            config = Path("config.yml").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model))
            Path("config.yml").write_text(
                f"{config.replace('max_tokens: 24', 'max_tokens: 4')}tracker: {{name: none}}"
            )
            monkeypatch.setattr("rnowflow.cli.chatting._MAX_TOKENS", 4)
    assert Path("model/model.safetensors").is_file()
