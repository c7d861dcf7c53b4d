"""Records what a score depends on besides the model, and tells whether two scores can be compared."""

import ast
import inspect
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from hashlib import file_digest
from pathlib import Path
from typing import Any

from rnowflow.evaluation.plan import EvalPlan
from rnowflow.evaluation.results import Result, keyed_entries
from rnowflow.project.dataset import Dataset
from rnowflow.project.functions import Functions
from rnowflow.project.project import Project
from rnowflow.registry import registry
from rnowflow.runs.journal import content_hash
from rnowflow.utils.credentials import is_secret
from rnowflow.utils.redaction import redact

_SAMPLING_KEYS = (
    "max_tokens",
    "thinking_tokens",
    "max_context_window",
    "max_turns",
    "termination_policy",
    "max_tool_response",
    "ignore_eos",
    "reasoning_mode",
    "tool_format",
    "mcp_url",
    "rollout_timeout",
    "tool_timeout",
)
_POOL_KEYS = ("warm", "max_boxes")
"""These sandbox settings affect speed only, so they are no part of a score's provenance."""
_DATA_SUFFIXES = {
    ".json",
    ".jsonl",
    ".csv",
    ".tsv",
    ".txt",
    ".md",
    ".yaml",
    ".yml",
    ".toml",
    ".sql",
    ".jinja",
    ".py",
    ".j2",
    ".xml",
    ".html",
    ".parquet",
    ".pkl",
    ".npy",
}
_RELATIVE_PATH = re.compile(r"(?!/|.*\.\.)[\w .*/-]{1,60}")
_ASPECTS = {
    "rewards": "the rewards differ",
    "passing": "they define a pass differently",
    "tools": "the tools differ",
    "teacher": "the teachers differ",
    "sampling": "they were sampled differently",
}

GRADING_ASPECTS = frozenset({"rewards", "passing"})
"""A difference in these aspects can be removed by scoring the stored replies again."""


def describe_provenance(
    project: Project, data: Dataset, plan: EvalPlan, started: float = math.inf
) -> dict[str, Any]:
    """Describe everything that determines a score of `project`'s model on `data`. Code and rows are hashed.

    A data file that was written after the eval `started` is the code's output, such as a cache, and is omitted.
    """
    resolved = project.settings.resolved()
    rollout, teacher = resolved["rollout"], project.teacher
    provenance: dict[str, Any] = {
        "base_model": project.models[0].identity,
        "rows": content_hash(sorted(key for key, _ in keyed_entries(data))),
        **{aspect: {} for aspect in _ASPECTS},
        "data_files": {},
        "code": content_hash(project.code),
    }
    if project.supervised:
        return provenance

    config = project.settings.config
    built_in = _hash_plugin_rewards({config.reward.name, *data.reward_names} - project.rewards.defined.keys())
    settings = {f"reward.{key}": value for key, value in resolved["reward"].items() if value}
    sampling = {f"rollout.{key}": rollout[key] for key in _SAMPLING_KEYS}
    if data.image_rows:
        sampling |= {
            f"sandbox.{key}": value for key, value in resolved["sandbox"].items() if key not in _POOL_KEYS
        }
    provenance |= {
        "rewards": {
            **_hash_code(project.rewards),
            **_hash_files(_existing_files(project.folder, ["requirements.txt"]), project.folder),
            **built_in,
            **_hash_variables(project.rewards, project.secrets),
            **{key: content_hash(redact(value)) for key, value in settings.items()},
            **{f"rollout.{key}": rollout[key] for key in ("include_thinking", "reward_timeout")},
        },
        "passing": {"--pass-threshold": plan.threshold, "--answer-pattern": plan.answer_pattern},
        "tools": {
            **_hash_code(project.tools),
            **_hash_files(_environment_files(project.folder, data, config.rollout.mcp_addresses), project.folder),
            **_hash_variables(project.tools, project.secrets),
        },
        "data_files": {
            "rewards": _hash_data_files(project.rewards, started),
            "tools": _hash_data_files(project.tools, started),
        },
        "teacher": {"teacher.path": teacher.fingerprint or teacher.revision or teacher.base} if teacher else {},
        "sampling": {f"pass@{k} temperature": value for k, value in sorted(plan.temperatures.items())} | sampling,
        "code": None if built_in or settings else provenance["code"],
    }
    return dict(redact(provenance))


def with_provenance(result: Result, code: str) -> Result:
    """Upgrade a result that was stored without provenance. Results with the same `code` had the same rewards."""
    if "provenance" in result:
        return result
    rows = content_hash(sorted(result["per_entry"]))
    return result | {"provenance": {"recorded": False, "rows": rows, "code": code}}


def incomparable_reasons(a: Result, b: Result) -> list[str]:
    """Return the reasons why two results can't be compared as they are. The list is empty if they can."""
    return list(differences(a, b).values())


def differences(a: Result, b: Result) -> dict[str, str]:
    """Return a description of each aspect in which two results were measured differently, the model aside."""
    first, second = a["provenance"], b["provenance"]
    found = {} if first["rows"] == second["rows"] else {"rows": "the rows differ"}
    targets_a, targets_b = a.get("taught", {}), b.get("taught", {})
    if any(targets_a[key] != targets_b[key] for key in targets_a.keys() & targets_b.keys()):
        found["tokens"] = "the losses are over different tokens, from another tokenizer or chat format"
    if not (first.get("recorded", True) and second.get("recorded", True)):
        return found | _unrecorded_differences(a, b)
    for aspect, summary in _ASPECTS.items():
        before, after = first[aspect], second[aspect]
        files_before, files_after = (side["data_files"].get(aspect, {}) for side in (first, second))
        names = [name for name in before | after if before.get(name) != after.get(name)]
        names += [name for name, digest in files_before.items() if files_after.get(name, digest) != digest]
        if names:
            if aspect in ("passing", "sampling"):
                names = [f"{name} is {before.get(name)} and {after.get(name)}" for name in names]
            found[aspect] = f"{summary} ({', '.join(names)})"
    penalties_a, penalties_b = a.get("penalties", {}), b.get("penalties", {})
    if names := [
        name for name, is_penalty in penalties_a.items() if penalties_b.get(name, is_penalty) != is_penalty
    ]:
        found.setdefault("passing", f"only one of them took {', '.join(names)} for a penalty")
    return found


def _unrecorded_differences(a: Result, b: Result) -> dict[str, str]:
    """Compare results of which one has no provenance. They are alike only if what it did record proves that."""
    old = [result for result in (a, b) if not result["provenance"].get("recorded", True)]
    found = {}
    if left_out := sum(result["errors"] for result in old):
        found["release"] = f"an earlier release left {left_out:,} failed episodes out of the score"
    elif a["provenance"]["code"] != b["provenance"]["code"]:
        found["release"] = "an earlier release did not record enough to show that the rewards were the same"
    elif len(old) == 1 and _has_penalty(old[0]):
        found["release"] = "an earlier release let a penalty veto a pass"
    elif a.get("tokens") != b.get("tokens") and "loss" in old[0]:
        found["release"] = "an earlier release did not record which tokens its loss was over"
    elif a.get("threshold") != b.get("threshold"):
        found["release"] = f"the pass thresholds are {a.get('threshold')} and {b.get('threshold')}"
    if a.get("temperatures") != b.get("temperatures"):
        found["sampling"] = f"{_ASPECTS['sampling']} ({a.get('temperatures')} and {b.get('temperatures')})"
    return found


def _has_penalty(result: Result) -> bool:
    means = [value for name, value in result.items() if name.startswith("rewards/")]
    return len(means) > 1 and min(means) <= 0


def _hash_code(functions: Functions) -> dict[str, str]:
    """Hash each module's syntax tree, so that comments and formatting don't count."""
    sources = functions.sources.values()
    return {
        str(source.path.relative_to(functions.folder)): content_hash(ast.unparse(source.tree))
        for source in sources
    }


def _hash_files(paths: Iterable[Path], folder: Path) -> dict[str, str]:
    return {str(path.relative_to(folder)): _digest(path) for path in sorted(set(paths))}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()[:32]


def _string_literals(functions: Functions) -> set[str]:
    """Return the string literals in the code. An f-string has `*` in place of each field."""
    found = set()
    for node in (node for source in functions.sources.values() for node in ast.walk(source.tree)):
        match node:
            case ast.Constant(str(text)):
                found.add(text)
            case ast.JoinedStr(parts):
                found.add("".join(str(part.value) if isinstance(part, ast.Constant) else "*" for part in parts))
    return found


def _hash_variables(functions: Functions, secrets: Mapping[str, str]) -> dict[str, str]:
    """Hash the environment variables that the code names. Secrets are left out, since a hash lets one be guessed.

    So are the shell's paths, which differ between machines.
    """
    shell = {name: value for name, value in os.environ.items() if name.isupper() and not value.startswith("/")}
    variables = {**shell, **secrets}
    named = {name: variables[name] for name in sorted(_string_literals(functions) & variables.keys())}
    return {f"${name}": content_hash(redact(value)) for name, value in named.items() if not is_secret(name, value)}


def _hash_data_files(functions: Functions, started: float) -> dict[str, str]:
    """Hash the project's files that the code names, such as an answer key.

    The code may give a file's whole path, build it from several strings, or match it with an f-string or a glob.
    """
    root = functions.folder
    names = {name for name in _string_literals(functions) if _RELATIVE_PATH.fullmatch(name)}
    patterns = {re.sub(r"\*+", "*", name) for name in names if Path(name).suffix in _DATA_SUFFIXES}
    folders = list({root, *(source.path.parent for source in functions.sources.values())})
    for folder in folders:  # The list grows, so that the folders inside those found are searched too.
        inside = {folder / name for name in names if os.path.isdir(folder / name)}  # noqa: PTH112
        folders += (path for path in inside if path.resolve() not in map(Path.resolve, folders))
    paths = (path for folder in folders for pattern in patterns for path in folder.glob(pattern))
    whole = _existing_files(root, _string_literals(functions))
    return _hash_files(
        (path for path in (*whole, *paths) if path.is_file() and path.stat().st_mtime < started), root
    )


def _environment_files(folder: Path, data: Dataset, mcp_addresses: Iterable[str]) -> Iterator[Path]:
    """Yield the Dockerfiles of the rows' sandboxes, and the scripts of the project's own MCP servers."""
    if data.image_rows:
        yield from filter(Path.is_file, folder.glob("Dockerfile*"))
    words = " ".join(mcp_addresses).replace(":", " ").split()
    yield from _existing_files(folder, words)


def _existing_files(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yield the data files inside `folder` that are among `names`, which may be any strings."""
    for name in names:
        if len(name) < 200 and name.isprintable() and Path(name).suffix in _DATA_SUFFIXES:
            path = folder / name
            if path.is_relative_to(folder) and path.is_file():
                yield path


def _hash_plugin_rewards(names: Collection[str | None]) -> Mapping[str, str]:
    """Hash the source of each of these plugin rewards: its modules, or all of its package if it is one."""
    hashes = {}
    for name, offer in registry().offers["reward"].items():
        if name in names:
            file = Path(inspect.getfile(offer.part))
            files = (
                sorted(file.parent.rglob("*.py")) if file.name == "__init__.py" else _with_imported_siblings(file)
            )
            hashes[f"the built-in reward {name}"] = content_hash(list(map(_digest, files)))
    return hashes


def _with_imported_siblings(module: Path) -> list[Path]:
    """Return a module's file, and the files in its folder that it imports, directly or not."""
    files = [module]
    for file in files:
        imports = [
            node
            for node in ast.walk(ast.parse(file.read_bytes()))
            if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        names = set(re.findall(r"\w+", " ".join(map(ast.unparse, imports))))
        files += [path for path in sorted(module.parent.glob("*.py")) if path.stem in names and path not in files]
    return files
