"""Loads a whole project, and refuses it with all of its problems at once."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from rnowflow.config.addresses import address_fault, sandbox_port
from rnowflow.config.compose import Composed, compose
from rnowflow.config.limits import mcp_addresses
from rnowflow.config.overrides import COMMAND_LINE, assignment
from rnowflow.config.schema import SUPERVISED
from rnowflow.config.validate import Settings, validate
from rnowflow.errors import Problems, Refused, closest
from rnowflow.interfaces import ChatFormat, ChatOptions, RemoteEngine
from rnowflow.project.agents import agent_notices, check_sandboxes
from rnowflow.project.dataset import Dataset
from rnowflow.project.entries import EntryRules
from rnowflow.project.functions import Functions, check_reward_names, load_functions
from rnowflow.project.secrets import load_secrets
from rnowflow.project.splits import also_trained_on, split_by_prompt
from rnowflow.registry import registry
from rnowflow.runs.sources import CONFIG_NAMES, ModelSource, resolve_model
from rnowflow.utils import redaction
from rnowflow.utils.home import eval_folder
from rnowflow.utils.textfiles import display_path
from rnowflow.utils.yamlfiles import YamlFile, read_yaml

DEMO = Path(__file__).resolve().parent.parent / "demo"


@dataclass(frozen=True)
class Project:
    folder: Path
    settings: Settings
    models: list[ModelSource]
    """Several mean one run each."""
    teacher: ModelSource | None
    dataset_type: str
    train: Dataset
    held_out: Dataset | None
    rewards: Functions
    tools: Functions
    secrets: dict[str, str]
    notices: list[str]
    leaked_lines: frozenset[int] = frozenset()
    """The lines of the held-out rows whose prompt is also among the training rows."""

    @property
    def supervised(self) -> bool:
        return self.dataset_type in SUPERVISED

    @property
    def data(self) -> list[Dataset]:
        return [rows for rows in (self.train, self.held_out) if rows]

    @property
    def name(self) -> str:
        return self.settings.config.project_name or self.folder.name or "project"

    @property
    def model(self) -> ModelSource:
        if len(self.models) > 1:
            raise Refused("model.path lists several models", "choose one with --model")
        return self.models[0]

    @property
    def code(self) -> list[str]:
        """The text of its tools' and its rewards' modules."""
        return [one.text for functions in (self.tools, self.rewards) for one in functions.sources.values()]

    @property
    def has_tools(self) -> bool:
        return bool(self.tools.defined or self.settings.config.rollout.mcp_url)

    def chat_options(self, now: datetime) -> ChatOptions:
        rollout = self.settings.config.rollout
        return ChatOptions(
            reasoning_mode=rollout.reasoning_mode,
            tool_format=rollout.tool_format,
            now=now,
            uses_tools=self.has_tools or any(data.shows_tools for data in self.data),
            teaches_reasoning=self.train.has_reasoning,
        )

    def load_format(self, now: datetime) -> ChatFormat:
        """That of its first model. It blocks."""
        return self.models[0].load_format(self.settings.model, self.chat_options(now))

    def pinned(self) -> Self:
        """Return the project with its models fixed to a Hub commit or a fingerprint, for the record."""
        if isinstance(self.settings.engine, RemoteEngine):
            return self
        return replace(self, models=[self.model.pinned()], teacher=self.teacher and self.teacher.pinned())

    def context(self, model_limit: int | None) -> int:
        return min(filter(None, (self.settings.config.rollout.max_context_window, model_limit)))

    def config_to_store(self, run_dir: str | None) -> dict[str, Any]:
        """Every key, with models named so that they resolve from any folder. It is not yet redacted."""
        resolved = self.settings.resolved()
        resolved["model"]["path"], resolved["run"]["dir"] = self.model.path, run_dir
        resolved["model"]["revision"] = self.model.revision
        resolved["model"]["base"] = self.model.base if resolved["model"]["base"] and self.model.adapter else None
        resolved["teacher"]["path"] = self.teacher and self.teacher.path
        return resolved


def project_or_demo(folder: Path | None) -> Path:
    """The named folder, else the current one. Only a folder with no trace of a project means the demo."""
    if folder is None and not any(Path(name).exists() for name in (*CONFIG_NAMES, "train.jsonl", "rewards.py")):
        return DEMO
    return (folder or Path()).resolve()


def model_overrides(source: ModelSource) -> list[str]:
    """The overrides that make any project load this model, with a base that has moved found again."""
    base = [assignment("model.base", source.base)] if source.adapter and source.is_local else ["model.base=null"]
    return [assignment("model.path", source.path), "model.revision=null", *base]


def load_settings(folder: Path, overrides: Sequence[str], stored: Path | None = None) -> Settings:
    problems = Problems()
    _, settings = _load_config(folder, overrides, stored, load_secrets(folder, problems), problems)
    problems.refuse_if_any()
    assert settings is not None
    return settings


def load_project(
    folder: Path,
    overrides: Sequence[str] = (),
    *,
    stored: Path | None = None,
    data_file: Path | None = None,
    prompts: bool = False,
    split_by_row: bool = False,
) -> Project:
    """`stored` is a run's config.yaml, to use in place of the project's. `data_file` replaces all its data.

    With `prompts` the rows are read as prompts with optional rewards, whatever the project trains on.
    `split_by_row` repeats the split of a run whose record has no `split`, which could separate a prompt's rows.
    """
    if not folder.is_dir():
        raise Refused(
            "there is no such folder", "point -d at the folder that holds config.yml", display_path(folder)
        )
    if stored is None:
        _config_file(folder)  # without one this is no project, and its other files are beside the point
    problems = Problems()
    secrets = load_secrets(folder, problems)
    composed, settings = _load_config(folder, overrides, stored, secrets, problems)
    models = _resolve_models("model.path", folder, composed, problems)
    teachers = _resolve_models("teacher.path", folder, composed, problems)
    dataset_type = "distill" if prompts else composed.dataset_type
    notices = [notice for some in settings.notices for notice in some] if settings else []
    tools, rewards = Functions("tool", folder), Functions("reward", folder)
    if dataset_type != "midtrain":
        tools = load_functions("tool", folder, secrets, problems, sandboxes=dataset_type != "sft")
    if dataset_type not in SUPERVISED:
        rewards = load_functions("reward", folder, secrets, problems)
        if settings:
            check_reward_names(composed, rewards, problems)

    for name in _missing_evals(folder, composed):
        fix = "`rnowflow eval` saves one and prints its id; ReinforceNow's own are not on this machine"
        problems.add(f"evals: there is no saved eval {name!r}", fix, *composed.origin("evals"))
    for address in mcp_addresses(composed):
        if fault := address_fault(address, secrets):
            problems.add(*fault, *composed.origin("rollout.mcp_url"))
    rules = _entry_rules(folder, composed, dataset_type, rewards, tools)
    train = held_out = None
    if data_file:
        with problems.collecting():
            train = held_out = Dataset(data_file, rules, problems)
    else:
        train, held_out = _load_data(folder, composed, rules, problems, notices)

    data = [rows for rows in (train, held_out) if rows]
    if settings and dataset_type not in SUPERVISED:
        check_sandboxes(composed, settings.config, tools, rewards, data, secrets, problems)
        notices += agent_notices(settings.config, tools, data)
    if (chosen := composed.get("reward.name")) and chosen in list(rewards.defined):
        cause = f"reward={chosen} has the same name as a reward in rewards.py"
        problems.add(cause, "rename the one in rewards.py", *rewards.defined[chosen].place)
    problems.refuse_if_any()

    assert settings is not None
    assert train is not None
    if (share := settings.config.data.val_split) and not data_file:
        count = max(1, round(share * len(train)))
        if count >= len(train):
            cause = f"data.val_split leaves none of the {len(train)} rows to train on"
            raise Refused(cause, "lower it, or add rows", *composed.origin("data.val_split"))
        seed = settings.config.seed
        sides = train.split(count, seed) if split_by_row else split_by_prompt(train, count, seed, tools)
        if sides is None:
            cause = "data.val_split has nothing to hold out, since every row has the same prompt"
            fix = "remove it, and put the held-out rows in eval.jsonl"
            raise Refused(cause, fix, *composed.origin("data.val_split"))
        train, held_out = sides
    may_overlap = not data_file and (split_by_row or not share)
    lines = also_trained_on(held_out, train, tools) if held_out and may_overlap else []
    if held_out and lines:
        notices.append(
            f"{len(lines):,} of the {len(held_out):,} held-out rows have a prompt that is also trained on (the "
            f"first is {held_out.file}:{lines[0]}), so their score is too high. `rnowflow data stats` lists them."
        )
    teacher = teachers[0] if teachers else None
    return Project(
        folder,
        settings,
        models,
        teacher,
        dataset_type,
        train,
        held_out,
        rewards,
        tools,
        secrets,
        notices,
        frozenset(lines),
    )


def _missing_evals(folder: Path, composed: Composed) -> list[str]:
    wanted = evals if isinstance(evals := composed.get("evals"), list) else []
    names = [str(one["eval_id"]) for one in wanted if isinstance(one, dict) and one.get("eval_id")]
    return [name for name in names if eval_folder(name, folder) is None]


def _entry_rules(
    folder: Path, composed: Composed, dataset_type: str, rewards: Functions, tools: Functions
) -> EntryRules:
    servers = [] if dataset_type in SUPERVISED else mcp_addresses(composed)
    return EntryRules(
        None if rewards.names is None else dict.fromkeys([*rewards.names, *registry().offers["reward"]]),
        needs_rewards=dataset_type != "distill" and not composed.get("reward.name"),
        tool_names=tools.names,
        has_mcp=bool(servers),
        sandboxed_rewards=rewards.sandboxed,
        sandboxed_tools=sorted(tools.sandboxed),
        sandboxed_mcp=any(map(sandbox_port, servers)),
        folder=folder,
        dataset_type=dataset_type,
        required_columns={name: reward.required_columns for name, reward in rewards.defined.items()},
    )


def _config_file(folder: Path) -> Path:
    found = [folder / name for name in CONFIG_NAMES if (folder / name).is_file()]
    if len(found) > 1:
        raise Refused("there is both a config.yml and a config.yaml", "remove one", display_path(folder))
    if not found:
        near = closest("config.yml", os.listdir(folder), cutoff=0.75) if folder.is_dir() else None  # noqa: PTH208
        fix = f"rename {near} to config.yml" if near else "point -d at the project's folder"
        raise Refused("is missing", fix, display_path(folder / "config.yml"))
    return found[0]


def _load_config(
    folder: Path, overrides: Sequence[str], stored: Path | None, secrets: dict[str, str], problems: Problems
) -> tuple[Composed, Settings | None]:
    with problems.collecting():
        layer = read_yaml(stored or _config_file(folder))
        if stored:
            layer.values = redaction.restore(layer.values, {**os.environ, **secrets})
        composed = compose(layer, overrides, problems)
        return composed, validate(composed, problems)
    # The data and the rewards can still be checked, under their usual names.
    return Composed({"data": {"train_file": "train.jsonl"}}, YamlFile("config.yml"), set()), None


def _resolve_models(key: str, folder: Path, composed: Composed, problems: Problems) -> list[ModelSource]:
    paths, place = composed.get(key), composed.origin(key)
    engine = registry().offers["engine"].get(str(composed.get("rollout.engine")))
    options = _base_options(composed) if key == "model.path" else {}
    if engine and issubclass(engine.part, RemoteEngine):  # the names are the endpoint's
        in_file = composed.origin("rollout.engine")[0] != COMMAND_LINE  # or the file's are for its local model
        for name in (name for name in options if in_file or f"model.{name}" in composed.overridden):
            problems.add(
                f"model.{name} has no meaning for an endpoint", "remove it", *composed.origin(f"model.{name}")
            )
        return [ModelSource(str(path)) for path in (paths if isinstance(paths, list) else [paths]) if path]
    bases = [Path.cwd(), folder] if place[0] == COMMAND_LINE else [folder]
    models = []
    for path in paths if isinstance(paths, list) else [paths]:
        if isinstance(path, str | int) and path != "":
            try:
                models.append(resolve_model(str(path), bases, **options))
            except Refused as refusal:
                (problem,) = refusal.problems.found
                problems.add(
                    problem.cause, problem.fix, *((problem.file, problem.line) if problem.file else place)
                )
    return models


def _base_options(composed: Composed) -> dict[str, str]:
    """`model.revision` and `model.base`. A config file's describe its own model, not one given in its place."""
    in_file = composed.layer.values.get("model")
    replaced = not isinstance(in_file, dict) or in_file.get("path") != composed.get("model.path")
    overridden = composed.origin("model.path")[0] == COMMAND_LINE and replaced
    return {
        name: str(value)
        for name in ("revision", "base")
        if (value := composed.get(f"model.{name}")) and (not overridden or f"model.{name}" in composed.overridden)
    }


def _load_data(
    folder: Path, composed: Composed, rules: EntryRules, problems: Problems, notices: list[str]
) -> tuple[Dataset | None, Dataset | None]:
    def load(key: str, name: object, problems: Problems) -> Dataset | None:
        if not (isinstance(name, str) and name):
            return None
        path = folder / Path(name).expanduser()
        if not path.is_file():
            near = closest(name, (one.name for one in folder.iterdir()), cutoff=0.75)
            fix = f"did you mean '{near}'?" if near else "create it; the path is relative to the project"
            problems.add(f"{key}: there is no file {display_path(path)}", fix, *composed.origin(key))
            return None
        with problems.collecting():
            return Dataset(path, rules, problems)
        return None

    train = load("data.train_file", composed.get("data.train_file"), problems)
    eval_file = composed.get("data.eval_file")
    if eval_file is not None or composed.get("data.val_split") or not (folder / "eval.jsonl").is_file():
        return train, load("data.eval_file", eval_file, problems)
    # Nobody named this file, so it may be there for some other program.
    faults = Problems()
    if not (held_out := load("data.eval_file", "eval.jsonl", faults)):
        notices.append(f"eval.jsonl is not used, since none of its rows is an entry: {faults.found[0].cause}.")
        return train, None
    problems.include(faults)
    return train, held_out
