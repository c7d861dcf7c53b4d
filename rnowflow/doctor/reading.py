"""Charts of our own runs, and of TRL's."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rnowflow.errors import Refused
from rnowflow.evaluation.history import comparable_scores
from rnowflow.interfaces.chart import Chart, Row
from rnowflow.runs.folder import RunFolder, is_run
from rnowflow.utils.textfiles import display_path, read_text
from rnowflow.utils.yamlfiles import read_yaml

_TRL_FILE = "trainer_state.json"
_MAX_CHARACTERS = 2**30
_FROM_TRL = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "learning_rate": "learning_rate",
    "kl": "kl",
    "entropy": "entropy",
    "reward": "reward/mean",
    "reward_std": "reward/std",
    "completions/mean_length": "length/mean",
    "clip_ratio/region_mean": "ratio/clipped",
    "sampling/sampling_logp_difference/mean": "logprob/mean_gap",
    "tools/call_frequency": "tools/calls",
    # TRL logs shares, which are our counts out of a total of 1.
    "completions/clipped_ratio": "episodes/truncated",
    "frac_reward_zero_std": "groups/no_spread",
}


def open_chart(name: str) -> tuple[str, Chart, RunFolder | None]:
    """A label, the chart, and its run if it is ours."""
    path = Path(name).expanduser()
    if not is_run(path):
        checkpoints = sorted(path.glob(f"checkpoint-*/{_TRL_FILE}"), key=lambda one: (len(str(one)), one))
        for file in (path, path / _TRL_FILE, *checkpoints[-1:]):
            if file.is_file():
                return display_path(file), _of_trl(file), None
    run = RunFolder.find(name)
    return run.record()["id"], chart_of(run, run.metrics(), read_yaml(run.config_file).values), run


def chart_of(run: RunFolder, rows: Sequence[Row], config: Mapping[str, Any]) -> Chart:
    settings = {
        f"{section}.{key}": value
        for section, values in config.items()
        if isinstance(values, Mapping)
        for key, value in values.items()
    }
    steps = run.evaluated_steps()
    return Chart(rows, settings, comparable_scores(run, {*steps[:1], *steps[-8:]}), run.rollouts)


def _of_trl(file: Path) -> Chart:
    try:
        history = json.loads(read_text(file, _MAX_CHARACTERS))["log_history"]
        rows = [_trl_row(logged) for logged in history if "loss" in logged]
        held_out = [
            (int(logged["step"]), {ours: float(logged[theirs])})
            for logged in history
            for theirs, ours in [
                ("eval_reward", "reward/mean") if "eval_reward" in logged else ("eval_loss", "loss")
            ]
            if theirs in logged
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Refused(
            f"is not a {_TRL_FILE}: {error}", "name a run, or that file of a checkpoint", display_path(file)
        ) from error
    return Chart(rows, held_out=held_out)


def _trl_row(logged: Mapping[str, Any]) -> Row:
    row: dict[str, Any] = {"step": int(logged["step"]), "episodes/total": 1, "groups/total": 1}
    for key, value in logged.items():
        reward = re.fullmatch(r"(rewards/.+)/mean", key)
        if (ours := reward[1] if reward else _FROM_TRL.get(key)) and value is not None:
            row[ours] = float(value)
    return row
