"""Finds out which rewards and tools a project has, by importing rewards.py and tools.py in a worker."""

import ast
import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rnowflow.config.compose import Composed
from rnowflow.errors import Problems, Refused, suggest
from rnowflow.project.sources import Source, read_with_imports
from rnowflow.registry import registry
from rnowflow.usercode.client import FunctionInfo, UserCodeError
from rnowflow.usercode.environment import project_python
from rnowflow.usercode.host import WorkerSpec
from rnowflow.utils.textfiles import display_path

_FIXES = {
    "reward": "give it (args, messages)",
    "tool": "use named parameters of type str, int, float, bool, list, tuple, dict, Literal, Enum or a dataclass",
}


@dataclass
class Functions:
    """The rewards of rewards.py, or the tools of tools.py."""

    kind: Literal["reward", "tool"]
    folder: Path
    sources: dict[str, Source] = field(default_factory=dict)
    defined: dict[str, FunctionInfo] = field(default_factory=dict)
    """As the source reads, until a worker has imported it."""
    worker: WorkerSpec | None = None
    """None if they all run in sandboxes. The file is then never imported here, and may need the image."""
    readable: bool = True
    described: bool = False

    @property
    def names(self) -> list[str] | None:
        return list(self.defined) if self.readable else None

    @property
    def sandboxed(self) -> set[str]:
        return {name for name, function in self.defined.items() if function.sandbox}

    def schemas(self, names: Collection[str] | None) -> list[dict[str, Any]]:
        """Of these tools, or of all."""
        return [one.schema(name) for name, one in self.defined.items() if names is None or name in names]

    def shipped(self, root: Path) -> dict[str, list[str]]:
        """The sources as a worker takes them, with their files under `root`."""
        return {
            name: [str(root / one.path.relative_to(self.folder)), one.text] for name, one in self.sources.items()
        }

    def adopt(self, described: dict[str, Any], root: Path) -> None:
        """Take a worker's description, or refuse the functions that can't be called."""
        problems = Problems()
        self.defined, self.described = {}, True
        for name, fields in described.items():
            file = self._own_file(fields["file"], root)
            self.defined[name] = function = FunctionInfo(**fields | {"file": file and str(file)})
            if function.needs_trl_adapter:
                cause = f"the reward {name} has TRL's form, (completions, **columns), and not (args, messages)"
                fix = f"adapt it with rnowflow.trl_reward: put @trl_reward above it, or use trl_reward({name})"
                problems.add(cause, fix, *function.place)
            elif function.fault:
                cause = f"the {self.kind} {name} has the wrong parameters: {function.fault}"
                problems.add(cause, _FIXES[self.kind], *function.place)
        problems.refuse_if_any()

    def import_refusal(self, error: UserCodeError, root: Path, where: str = "") -> Refused:
        own = [(path, line) for file, line in error.places if (path := self._own_file(file, root))]
        file, line = own[-1] if own else (self.folder / f"{self.kind}s.py", None)
        missing = error.summary.startswith("ModuleNotFoundError")
        fix = (
            "add its package to requirements.txt"
            if missing
            else f"correct it, so that {self.kind}s.py can be imported"
        )
        return Refused(f"{where}{error.summary}", fix, display_path(file), line)

    def _own_file(self, file: str | None, root: Path) -> Path | None:
        path = Path(file or "")
        inside = path.is_relative_to(root) and "site-packages" not in path.relative_to(root).parts
        return self.folder / path.relative_to(root) if inside else None


def load_functions(
    kind: Literal["reward", "tool"],
    folder: Path,
    secrets: dict[str, str],
    problems: Problems,
    *,
    sandboxes: bool = True,
) -> Functions:
    """Without `sandboxes` the file is imported here in any case, since nothing else could describe it."""
    functions = Functions(kind, folder, readable=False)
    with problems.collecting():
        functions.sources = read_with_imports(folder, f"{kind}s")
        functions.readable = True
        if not functions.sources:
            return functions
        functions.defined = _as_written(functions.sources[f"{kind}s"], kind)
        helpers = (one for name, one in functions.sources.items() if name != f"{kind}s")
        certain = functions.defined and not any(_as_written(helper, kind) for helper in helpers)
        if not (sandboxes and certain and functions.sandboxed == functions.defined.keys()):
            spec = WorkerSpec(project_python(folder), folder, secrets, kind, functions.shipped(folder))
            try:
                functions.adopt(asyncio.run(_describe(spec)), folder)
            except UserCodeError as error:
                raise functions.import_refusal(error, folder) from error
            functions.worker = spec
    return functions


def check_reward_names(composed: Composed, rewards: Functions, problems: Problems) -> None:
    """Report the names in `reward.weights` and `reward.pass_on` that belong to no reward."""
    known = [*rewards.defined, *registry().offers["reward"]]
    for key in ("reward.weights", "reward.pass_on") if rewards.readable else ():
        names = composed.get(key) or ()
        for name in [names] if isinstance(names, str) else names:
            if name not in known:
                problems.add(
                    f"{key}: there is no reward {name!r}", suggest(str(name), known), *composed.origin(key)
                )


def names_as_written(folder: Path, kind: str) -> list[str]:
    """Without importing anything."""
    source = read_with_imports(folder, f"{kind}s").get(f"{kind}s")
    return list(_as_written(source, kind)) if source else []


async def _describe(spec: WorkerSpec) -> dict[str, Any]:
    worker, described = await spec.start()
    await worker.kill()
    return described


def _as_written(source: Source, kind: str) -> dict[str, FunctionInfo]:
    markers = ("reward", "trl_reward") if kind == "reward" else (kind,)
    functions = {}
    for node in ast.walk(source.tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                marks = [decorator for decorator in node.decorator_list if _name(decorator) in markers]
            case ast.Assign([ast.Name(name)], ast.Call() as call) if kind == "reward":
                marks = [call] if _name(call) == "trl_reward" else []
            case _:
                continue
        if marks:
            sandbox = any(map(_says_sandbox, marks))
            functions[name] = FunctionInfo(sandbox=sandbox, file=str(source.path), line=marks[0].lineno)
    return functions


def _says_sandbox(decorator: ast.expr) -> bool:
    keywords = decorator.keywords if isinstance(decorator, ast.Call) else []
    return any(one.arg == "sandbox" and getattr(one.value, "value", None) is True for one in keywords)


def _name(node: ast.expr) -> str | None:
    if isinstance(node, ast.Call):
        return _name(node.func)
    return getattr(node, "id", None) or getattr(node, "attr", None)
