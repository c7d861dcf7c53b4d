"""Shell completion. The shell hands over the line up to the cursor, and offers files if it gets nothing back."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, get_args, get_type_hints

from rnowflow.cli import terminal
from rnowflow.errors import Refused

_SCRIPTS = {
    # Bash ends a word at `=`, so it wants only what follows one.
    "bash": r"""
_rnowflow() {
    local line=${COMP_LINE:0:COMP_POINT} IFS=$'\n'
    COMPREPLY=($("$1" --complete "$line" 2>/dev/null))
    [[ ${line##* } == *=* && $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ ${COMPREPLY[0]} == *= ]] && compopt -o nospace 2>/dev/null
    return 0
}
complete -o default -F _rnowflow rnowflow""",
    "zsh": r"""
_rnowflow() {
    local -a found=(${(f)"$($words[1] --complete "${words[1,CURRENT]}" 2>/dev/null)"})
    (( $#found )) || { _files; return }
    compadd -S '' -- ${(M)found:#*=}
    compadd -- ${found:#*=}
}
compdef _rnowflow rnowflow""",
    "fish": "complete -c rnowflow -a '(rnowflow --complete (commandline -cp) 2>/dev/null)'",
}


def script(shell: str) -> int:
    terminal.say(_SCRIPTS[shell].strip())
    return 0


def complete(commands: dict[str, Any], line: str) -> int:
    *words, current = line.split()[1:] + ([""] if line.endswith(" ") or " " not in line else [])
    with suppress(Refused):
        for candidate in dict.fromkeys(_candidates(commands, words, current)):
            if candidate.startswith(current):
                terminal.say(candidate)
    return 0


def _candidates(commands: dict[str, Any], words: list[str], current: str) -> Iterator[str]:
    names = [name.split() for name, command in commands.items() if not command.hidden]
    if further := [name[len(words)] for name in names if len(name) > len(words) and name[: len(words)] == words]:
        yield from further
        if words or not current:
            return
    name = next((name for name in names if words[: len(name)] == name), [])
    command = commands[" ".join(name) or "train"]
    parameters = [one for one in command.params if not getattr(one, "hidden", False)]
    flags = {flag: one for one in parameters for flag in (*one.opts, *one.secondary_opts) if flag.startswith("-")}
    if words and words[-1] in flags and not flags[words[-1]].is_flag:
        yield from _values(command, flags[words[-1]].name)
    elif current.startswith("-"):
        yield from (flag for flag in (*flags, "--help") if flag.startswith("--"))
    else:
        arguments = [one for one in parameters if not one.opts[0].startswith("-")]
        given = [word for word in words[len(name) :] if not word.startswith("-")]
        for argument in arguments[min(len(given), len(arguments) - 1) :][:1]:
            yield from _overrides(current) if argument.name == "overrides" else _values(command, argument.name)


def _values(command: Any, parameter: str) -> Iterable[str]:
    from rnowflow.runs.folder import LAST, known_runs

    values = _choices(get_type_hints(command.callback)[parameter])
    if parameter in ("run", "runs", "model", "a", "b"):
        values += [*known_runs(), LAST]
    if parameter in ("eval_id", "a", "b"):
        from rnowflow.utils.home import known_evals

        values += known_evals()
    if parameter == "model":
        from rnowflow.config.groups import config_groups

        values += config_groups()["model"]
    if parameter == "template":
        from rnowflow.workflows.templating import templates

        values += templates()
    return values


def _choices(hint: Any) -> list[str]:
    return [hint] if isinstance(hint, str) else [choice for inner in get_args(hint) for choice in _choices(inner)]


def _overrides(current: str) -> Iterator[str]:
    import dataclasses

    from rnowflow.config.groups import config_groups
    from rnowflow.config.schema import SECTIONS, Config
    from rnowflow.registry import KINDS, registry

    group, equals, _ = current.partition("=")
    if equals:
        yield from (f"{group}={option}" for option in config_groups().get(group, ()))
        return
    yield from (f"{key}=" for key in (*config_groups(), *sorted(Config.model_fields.keys() - SECTIONS.keys())))
    yield from (f"{name}.{key}=" for name, section in SECTIONS.items() for key in section.model_fields)
    for kind in KINDS.values():
        for offer in registry().offers[kind.name].values():
            yield from (f"{kind.section}.{field.name}=" for field in dataclasses.fields(offer.part))
