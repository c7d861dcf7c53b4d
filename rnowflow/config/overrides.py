"""Parses and writes the command line's `key=value` and `group=option` arguments, in Hydra's grammar."""

import itertools
import re
from collections.abc import Sequence
from functools import cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException

from rnowflow.config.groups import config_groups
from rnowflow.errors import Refused

COMMAND_LINE = "command line"


def assignment(key: str, value: str) -> str:
    """Return an override that sets `key` to exactly this text."""
    return f"{key}={quoted(value)}"


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def model_override(model: str) -> str:
    """Return the override that `--model` stands for. It names a preset, or else a Hub id, a folder or a run."""
    return f"model={model}" if model in config_groups()["model"] else assignment("model.path", model)


def override_key(argument: str) -> str:
    """Return the key or group that an override sets, without Hydra's `+` or `~`."""
    return argument.lstrip("+~").partition("=")[0]


def sets_key(arguments: Sequence[str], key: str) -> bool:
    return any(override_key(argument) == key for argument in arguments)


def parse(argument: str) -> Override:
    key, equals, value = argument.partition("=")
    attempts = [argument]
    if equals and not re.search(r"""^\s*[\[{]|['"]|^\w+\(""", value):
        # Hydra's grammar wants quotes around non-ASCII text and some punctuation, which paths and URLs hold.
        attempts.append(f"{key}={','.join(map(quoted, value.split(',')))}")
    for attempt in attempts:
        try:
            return _parser().parse_overrides([attempt])[0]
        except HydraException:
            continue
    fix = "write key=value, with quotes around special characters: \"key='a, b'\""
    raise Refused(f"can't read the argument {argument!r}", fix, COMMAND_LINE)


def expand_sweep(arguments: Sequence[str]) -> list[list[str]]:
    """Return the overrides of each job of a sweep. The last argument varies fastest."""
    return [list(job) for job in itertools.product(*map(_choices, arguments))]


def _choices(argument: str) -> list[str]:
    override = parse(argument)
    if not override.is_sweep_override():
        return [argument]
    key = override.get_key_element()
    if isinstance(pattern := override._value, Glob):
        values = pattern.filter(config_groups().get(override.key_or_group, []))
    else:
        values = list(override.sweep_string_iterator()) if override.is_discrete_sweep() else []
    if not values:
        raise Refused(f"{argument!r} names no list of values", f"list them: {key}=a,b,c", COMMAND_LINE)
    return [f"{key}={value}" for value in values]


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()
