"""Checks composed values against the schema and the chosen parts, and places each problem in its file."""

import dataclasses
import re
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from rnowflow import interfaces as parts
from rnowflow.config.compose import Composed, compose, unknown_key_fix
from rnowflow.config.limits import doctor_refusals, refusals, runtime_refusals
from rnowflow.config.notices import Notices, cautions, idle_in_training
from rnowflow.config.schema import ROLES, SECTIONS, Config, Eval, GuestRole
from rnowflow.config.superseded import drop_adapter_rate, drop_replaced_keys, drop_superseded
from rnowflow.errors import Problems, SettingError, closest, suggest
from rnowflow.registry import KINDS, Kind, registry

_EXAMPLES = {
    "dataset_type": "rl",
    "data.batch_size": "4",
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "trainer.num_epochs": "1",
}
_TRUNCATED_SAMPLING = ("rollout.top_k", "rollout.top_p", "rollout.min_p")


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """What the memory planner has decided, beyond the keys that it has filled in."""

    context: int
    """The longest sequence that an engine of its own is started for."""
    offloads: bool
    sampler: parts.Budget
    teacher: parts.Budget | None
    teacher_context: int


@dataclass(frozen=True)
class Settings:
    """A valid config, and the parts that it has chosen."""

    config: Config
    algorithm: parts.Algorithm
    model: parts.ModelFamily
    engine: parts.Engine
    sandbox: parts.Sandbox
    reward: parts.Reward | None
    tracker: parts.Tracker
    notices: Notices
    composed: Composed = dataclasses.field(compare=False, repr=False)
    allocation: Allocation | None = None
    unplanned: "Settings | None" = None
    """These settings without what the planner has filled in for one machine. They are the ones to store."""

    @property
    def left_open(self) -> frozenset[str]:
        return self.composed.left_open

    def overridden(self, *arguments: str) -> "Settings":
        """The settings that the same command would have had with these further arguments. Raises Refused."""
        problems, earlier = Problems(), self.composed.arguments
        names = {argument.lstrip("+~").partition("=")[0] for argument in arguments}
        kept = [argument for argument in earlier if argument.lstrip("+~").partition("=")[0] not in names]
        settings = validate(compose(self.composed.layer, [*kept, *arguments], problems), problems)
        problems.refuse_if_any()
        assert settings is not None
        return settings

    def updated(self, section: str, **values: Any) -> Self:
        """A copy with other values in a section, such as `runtime.learner`. They are not validated."""
        return replace(self, config=_updated(self.config, section.split("."), values))

    def served_context(self, window: int) -> int:
        """The longest sequence that the sampler takes. An engine of its own is started for the planned length."""
        served = self.config.samples and isinstance(self.engine, parts.StandaloneEngine)
        return min(window, self.allocation.context) if served and self.allocation else window

    def teacher_engine(self, *, alone: bool) -> parts.StandaloneEngine | None:
        """None means transformers, which unlike a second engine gives its memory back between steps."""
        teacher, gpus = self.config.teacher, self.config.teacher.tensor_parallel or 1
        wanted = teacher.engine == "vllm" or gpus > 1
        suits = teacher.engine is None and alone and self.config.rollout.temperature == 1
        if isinstance(self.engine, parts.StandaloneEngine) and (wanted or suits):
            return self.engine.for_teacher(gpus)
        return None

    def resolved(self) -> dict[str, Any]:
        """Every key with its value, the parts' defaults included."""
        if self.unplanned:
            return self.unplanned.resolved()
        values = self.config.model_dump()
        for kind in KINDS.values():
            if (part := getattr(self, kind.name)) is not None:
                values[kind.section] |= part_settings(part)
        return values


def _updated(section: Any, path: list[str], values: dict[str, Any]) -> Any:
    changes = {path[0]: _updated(getattr(section, path[0]), path[1:], values)} if path else values
    return section.model_copy(update=changes)


def part_settings(part: Any) -> dict[str, Any]:
    settings: dict[str, Any] = TypeAdapter(type(part)).dump_python(part, mode="json")
    return settings


def validate(composed: Composed, problems: Problems) -> Settings | None:
    before = len(problems)

    def report(key: str, cause: str, fix: str) -> None:
        problems.add(cause, fix, *composed.origin(key))

    config, dropped = None, drop_superseded(composed) + drop_adapter_rate(composed)
    try:
        config = Config.model_validate(composed.values)
    except ValidationError as error:
        for key, (cause, fix) in _explain(error, "").items():
            report(key, cause, fix)

    chosen: dict[str, Any] = {}
    for kind in KINDS.values():
        dropped += drop_replaced_keys(kind, composed)
        chosen[kind.name], faults = _build_part(kind, composed)
        for key, (cause, fix) in faults.items():
            report(key, cause, fix)
    for key in composed.values.keys() - Config.model_fields.keys():
        report(key, f"unknown key {key}", unknown_key_fix(key))
    for section in SECTIONS.keys() - {kind.section for kind in KINDS.values()}:
        for key in composed.extra_keys(section):
            report(f"{section}.{key}", f"unknown key {section}.{key}", unknown_key_fix(f"{section}.{key}"))
    for key, cause, fix in (
        *refusals(composed, chosen["algorithm"]),
        *(doctor_refusals(config.doctor) if config else ()),
        *(runtime_refusals(config, chosen["engine"]) if config else ()),
    ):
        report(key, cause, fix)

    problems.found[before:] = sorted(problems.found[before:], key=lambda one: (one.file or "", one.line or 0))
    if config is None or len(problems) > before:
        return None
    algorithm = chosen["algorithm"]
    notices = Notices(
        dropped, [*cautions(composed, config, algorithm)], [*idle_in_training(composed, config, algorithm)]
    )
    return Settings(config, **chosen, notices=notices, composed=composed)


def _build_part(kind: Kind, composed: Composed) -> tuple[Any, dict[str, tuple[str, str]]]:
    selector = f"{kind.section}.{kind.selector}"
    name, offers = composed.get(selector), registry().offers[kind.name]
    if isinstance(name, str) and name not in offers:
        return None, {selector: (f"no {kind.name} named {name!r} is installed", suggest(name, offers))}

    part = offers[name].part if isinstance(name, str) else None
    fields = {field.name: field for field in dataclasses.fields(part)} if part else {}
    settings: dict[str, Any] = {}
    faults = {}
    for key, value in composed.extra_keys(kind.section).items():
        dotted = f"{kind.section}.{key}"
        if key in fields:
            if _is_no_number(value, fields[key]):
                faults[dotted] = f"{dotted} can't be {value!r}", "it should be a finite number"
            elif value is not None:
                settings[key] = value
        elif dotted in _TRUNCATED_SAMPLING:
            faults[dotted] = (
                f"{dotted} would bias the gradient",
                "remove it; lower rollout.temperature instead",
            )
        elif value is not None or dotted not in composed.overridden:
            owners = [other for other, offer in offers.items() if key in offer.part.__dataclass_fields__]
            elsewhere = f"it is for {kind.group}={owners[0]}" if kind.name == "engine" and owners else None
            faults[dotted] = f"unknown key {dotted}", elsewhere or unknown_key_fix(dotted, fields)
    try:
        return (TypeAdapter(part).validate_python(settings) if part else None), faults
    except ValidationError as error:
        return None, faults | _explain(error, f"{kind.section}.")
    except SettingError as error:
        dotted = f"{kind.section}.{error.key}"
        return None, faults | {dotted: (f"{dotted} {error.cause}", error.fix)}


def _is_no_number(value: Any, field: dataclasses.Field[Any]) -> bool:
    """What pydantic would let into a part's numeric field, and the core's own schema does not."""
    numeric = re.search(r"\b(int|float)\b", str(field.type)) and not re.search(r"\b(bool|str)\b", str(field.type))
    return bool(numeric) and str(value).lower().lstrip("+-") in ("true", "false", "nan", "inf", "infinity")


def _explain(error: ValidationError, prefix: str) -> dict[str, tuple[str, str]]:
    """A cause and a fix for each key. Of a union's several complaints, the first is kept."""
    explained: dict[str, tuple[str, str]] = {}
    for detail in error.errors():
        location = [*prefix.split(".")[:-1], *map(str, detail["loc"])]
        nested = location[0] == "evals" or (location[0] == "runtime" and location[1:2] in ([one] for one in ROLES))
        key = ".".join(location[: 3 if nested else 2 if location[0] in SECTIONS else 1])
        explained.setdefault(key, _cause_and_fix(key, detail))
    return explained


def _cause_and_fix(key: str, detail: ErrorDetails) -> tuple[str, str]:
    if detail["type"] == "missing":
        return (
            f"{key} is missing",
            f"set it{f', for example to {_EXAMPLES[key]}' if key in _EXAMPLES else ''}",
        )
    if detail["type"] == "extra_forbidden":
        name, fields = key.rpartition(".")[2], (Eval if key.startswith("evals.") else GuestRole).model_fields
        return f"unknown key {key}", suggest(name, fields.keys() - {name})
    given = detail["input"]
    wanted = detail["msg"].removeprefix("Value error, ").split(", unable to parse")[0]
    wanted = "should" + wanted.partition("should")[2] if "should" in wanted else wanted
    choices = str(detail.get("ctx", {}).get("expected", "")).split("'")[1::2]
    match = closest(str(given), choices)
    return f"{key} can't be {given!r:.80}", f"did you mean '{match}'?" if match else f"it {wanted}"
