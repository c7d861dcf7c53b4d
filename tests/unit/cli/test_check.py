"""`check`, mistaken command lines, and what the light commands import."""

import subprocess
import sys

import pytest

from rnowflow.project.load import DEMO
from tests.support.projects import CONFIG, REWARDS, jsonl, row, write_project


def test_a_good_project_reports_its_entries(rnowflow, tmp_path):
    folder = write_project(
        tmp_path / "プロジェクト é", files={"eval.jsonl": jsonl([row()]), "tools.py": '"""None."""'}
    )
    report = rnowflow("check", "-d", folder, "--json").json
    assert (report["ok"], report["entries"], report["held_out"], report["steps"]) == (True, 5, 1, 3)


def test_the_demo_is_a_good_project(rnowflow):
    assert "No problems" in rnowflow("check", "-d", DEMO).out


def test_every_problem_is_reported_at_once(rnowflow, tmp_path):
    write_project(
        tmp_path,
        config=CONFIG.replace("group_size", "grup_size").replace("max_tokens", "top_k").replace("0.02", "fast"),
        rewards=f"import not_installed\n{REWARDS}",
        files={
            "train.jsonl": jsonl([row(), row(rewards=["leters"])]) + "{oops\n",
            ".env": "A=1\n\nsk-a-secret without a name\n",
            "tools.py": "from rnow.core import tool\n\n@tool\ndef add(*numbers): ...\n",
        },
    )
    result = rnowflow("check", "--json", status=2)
    assert [(problem["file"], problem["line"]) for problem in result.json["problems"]] == [
        (".env", 3),
        ("config.yml", 5),
        ("config.yml", 10),
        ("config.yml", 13),
        ("tools.py", 3),
        ("rewards.py", 1),
        ("train.jsonl", 2),
        ("train.jsonl", 3),
    ]
    assert "train.jsonl:2: unknown reward 'leters'\n  fix: did you mean 'letters'?" in result.err
    assert "requirements.txt" in result.err
    assert "sk-a-secret" not in result.err


def test_the_data_is_checked_even_if_the_config_cannot_be_parsed(rnowflow, tmp_path):
    write_project(tmp_path, config="a: [", rows=[row(rewards=["leters"])])
    problems = rnowflow("check", "--json", status=2).json["problems"]
    assert [problem["file"] for problem in problems] == ["config.yml", "train.jsonl"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-> float:", "-> float", "rewards.py:5: SyntaxError"),
        ("@reward", "@reward(sandbox=True)", "train.jsonl:1: the row has no `docker`, but the reward letters"),
        ("@reward", "@reward(timeout=0)", "rewards.py:4: ValueError: @reward's timeout"),
        ("@reward", "", "define it in rewards.py under @reward"),
        ("args: RewardArgs, ", "", "rewards.py:4: the reward letters has the wrong parameters"),
        ("@reward", "import os; os._exit(3)\n@reward", "crashed"),
    ],
)
def test_a_fault_in_rewards_py_is_placed(old, new, message, rnowflow, tmp_path):
    write_project(tmp_path, rewards=REWARDS.replace(old, new))
    assert message in rnowflow("check", status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "-d", "nowhere"], "no such folder"),
        (["check"], "config.yml: the project's config file is missing"),
        (["chek"], "did you mean 'check'"),
        (["check", "--jsn"], "--json"),
        (["run", "-e", "many"], "--epochs"),
        (["resume", "nothing"], "no run"),
        (["run", "data.train_file=trian.jsonl"], "did you mean 'train.jsonl'"),
        (["run", "-m", "./no/such/folder"], "not a folder, a run or a Hub id"),
        (["run", "-m", "demo-20200101-000000-abcd"], "no run"),
    ],
)
def test_a_mistaken_command_is_refused(arguments, message, rnowflow):
    assert message in rnowflow(*arguments, status=2).err


def test_half_a_project_is_not_mistaken_for_no_project(rnowflow, tmp_path):
    (write_project(tmp_path) / "config.yml").rename("config.yml.txt")
    assert "rename config.yml.txt" in rnowflow(status=2).err


def test_text_from_files_cannot_drive_the_terminal(rnowflow, tmp_path):
    write_project(tmp_path, rewards='raise ValueError("\\x1b[2J[bold]")')
    assert "\\x1b[2J[bold]" in rnowflow("check", status=2).err


def test_light_commands_import_nothing_heavy(tmp_path):
    write_project(tmp_path)
    script = """
import sys
from rnowflow.cli import run

for command in ("--help", "check", "status", "plugins", "--cfg=job"):
    assert run([command]) == 0, command
    heavy = {"torch", "transformers", "ray", "mlflow", "numpy"} & set(sys.modules)
    assert not heavy, (command, heavy)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
