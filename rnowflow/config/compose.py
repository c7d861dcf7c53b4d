"""Has Hydra lay the project's config and the command line over conf/."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rnowflow.config.groups import BUILT_IN, config_groups
from rnowflow.config.implied import fill_in
from rnowflow.config.overrides import COMMAND_LINE, assignment, parse, quoted
from rnowflow.config.schema import SECTIONS, Config
from rnowflow.errors import Problems, Refused, closest, suggest
from rnowflow.registry import KINDS, registry
from rnowflow.utils.yamlfiles import YamlFile

# A project's text must stay text, but OmegaConf reads `${...}` and `???`. What a resolver returns, it doesn't.
OmegaConf.register_new_resolver("verbatim", lambda encoded: bytes.fromhex(encoded[1:]).decode(), replace=True)


@dataclass
class Composed:
    values: dict[str, Any]
    layer: YamlFile
    overridden: set[str]
    """The dotted keys that the command line set."""
    arguments: Sequence[str] = ()
    left_open: frozenset[str] = frozenset()
    """The keys that nobody has set, and that the memory planner may therefore choose."""

    def origin(self, key: str) -> tuple[str, int | None]:
        """The file and line that set `key`, or else the nearest section around it."""
        parts = key.split(".")
        prefixes = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
        if any(own in prefixes or own.startswith(f"{key}.") for own in self.overridden):
            return COMMAND_LINE, None
        lines = self.layer.lines
        return self.layer.file, next((lines[prefix] for prefix in prefixes if prefix in lines), None)

    @property
    def dataset_type(self) -> str:
        return str(self.get("dataset_type")).strip().lower()

    def get(self, key: str) -> Any:
        """A value that is not validated yet, or None."""
        value: Any = self.values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def extra_keys(self, section: str) -> dict[str, Any]:
        """Those that the core's schema doesn't have: a part's own, or mistakes."""
        values, known = self.get(section), SECTIONS[section].model_fields
        return {key: one for key, one in values.items() if key not in known} if isinstance(values, dict) else {}


def compose(layer: YamlFile, arguments: Sequence[str], problems: Problems) -> Composed:
    overrides = []
    for argument in arguments:
        with problems.collecting():
            overrides.append(_for_hydra(parse(argument)))
    keys = {override.lstrip("+~").partition("=")[0] for override in overrides}

    project = _usable_values(layer, problems)
    if keys & {"algo", "algorithm.name"}:
        # ReinforceNow names its algorithm by these two, so naming another replaces them.
        for key in ("loss_fn", "adv_estimator"):
            project.get("algorithm", {}).pop(key, None)
    ConfigStore.instance().store("project", node=_verbatim(project))

    search_path = ",".join(quoted(f"file://{folder}") for folder in registry().config_dirs)
    try:
        with hydra.initialize_config_dir(str(BUILT_IN), version_base="1.3"):
            composed = hydra.compose("config", [f"hydra.searchpath=[{search_path}]", *overrides])
            values = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    except (HydraException, OmegaConfBaseException) as error:
        cause = str(error).strip() or str(error.__cause__)
        raise Refused(cause.splitlines()[0], "correct that override", COMMAND_LINE) from error

    groups = config_groups()
    chosen = {f"{kind.section}.{kind.selector}" for kind in KINDS.values() if kind.group in keys}
    chosen |= {"model.path"} if "model" in keys else set()
    chosen |= {"runtime.name"} if "runtime" in keys else set()
    result = Composed(values, layer, {key for key in keys if key not in groups} | chosen, tuple(arguments))
    fill_in(result)
    return result


def _for_hydra(override: Override) -> str:
    key, line = override.key_or_group, override.input_line or ""
    if override.is_sweep_override():
        fix = "to sweep, use `rnowflow -m ...`; for text with a comma, add quotes: \"key='a,b'\""
        raise Refused(f"{line!r} has several values", fix, COMMAND_LINE)
    if key.partition(".")[0].partition("/")[0] == "hydra":
        fix = "the run's folder is run.dir; sweeps use rnowflow's own launcher"
        raise Refused(f"{key} is not used: Hydra only composes the config here", fix, COMMAND_LINE)
    if override.is_delete():
        return f"++{key}=null"
    if key in config_groups() and not isinstance(override.value(), dict):
        return _group_choice(key, str(override.value()))
    if key in SECTIONS and not isinstance(override.value(), dict):
        fix = f"set one of its keys, such as {key}.{next(iter(SECTIONS[key].model_fields))}"
        raise Refused(f"{key} is a section", fix, COMMAND_LINE)
    if key not in Config.model_fields and "." not in key:
        raise Refused(f"unknown key {key}", unknown_key_fix(key, config_groups()), COMMAND_LINE)
    # With `++` Hydra takes any key, which leaves unknown ones to the schema and its suggestions.
    return f"++{line.lstrip('+')}"


def _group_choice(group: str, option: str) -> str:
    options = config_groups()[group]
    if option in options:
        return f"{'' if (BUILT_IN / group).is_dir() else '+'}{group}={quoted(option)}"
    if group == "model" and ("/" in option or Path(option).is_dir()):
        return f"++{assignment('model.path', option)}"
    for kind in KINDS.values():
        if kind.group == group and option in registry().offers[kind.name]:
            return f"++{assignment(f'{kind.section}.{kind.selector}', option)}"
    fix = suggest(option, options) + (" For any other model, set model.path." if group == "model" else "")
    raise Refused(f"{group}={option} is not installed", fix, COMMAND_LINE)


def unknown_key_fix(key: str, siblings: Iterable[str] = ()) -> str:
    """Suggests a sibling with a like name, or the same name in another section."""
    section, _, name = key.rpartition(".")
    own = [*SECTIONS.get(section, Config).model_fields, *siblings]
    elsewhere = {field: f"{other}.{field}" for other, model in SECTIONS.items() for field in model.model_fields}
    elsewhere |= {field: field for field in Config.model_fields}
    elsewhere |= {"kl_penalty_coef": "algorithm.kl_penalty_coef", "lr": "trainer.learning_rate"}
    if name not in elsewhere and (match := closest(name, own, cutoff=0.7)):
        return f"did you mean '{section + '.' if section else ''}{match}'?"
    if (match := closest(name, elsewhere, cutoff=0.75)) and elsewhere[match] != key:
        return f"did you mean '{elsewhere[match]}'?"
    return f"remove it; {section or 'the top level'} takes {', '.join(own)}"


def _usable_values(layer: YamlFile, problems: Problems) -> dict[str, Any]:
    """The project's values, less those that Hydra would misread. A key left blank keeps its default."""
    usable: dict[str, Any] = {}
    for key, value in layer.values.items():
        place = layer.file, layer.lines.get(key)
        if key not in Config.model_fields:
            fix = "indent it under its section instead of using a dot" if "." in key else unknown_key_fix(key)
            problems.add(f"unknown key {key}", fix, *place)
        elif key in SECTIONS and isinstance(value, dict):
            known = SECTIONS[key].model_fields
            usable[key] = {name: item for name, item in value.items() if item is not None or name not in known}
        elif key in SECTIONS and value is not None:
            example = next(iter(SECTIONS[key].model_fields))
            problems.add(f"{key} must be a section", f"indent its keys below it, such as `{example}: ...`", *place)
        elif key == "evals" and isinstance(value, dict):
            usable[key] = [value]
        elif value is not None:
            usable[key] = value
    return usable


def _verbatim(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _verbatim(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_verbatim(item) for item in value]
    if isinstance(value, str) and ("${" in value or value.endswith("???")):
        return f"${{verbatim:x{value.encode().hex()}}}"
    return value
