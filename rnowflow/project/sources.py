"""Reads a module of a project, and the project's other modules that it imports."""

import ast
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rnowflow.errors import Refused
from rnowflow.utils.textfiles import display_path, read_text

_MAX_CHARACTERS = 16 * 2**20


@dataclass(frozen=True)
class Source:
    """A Python file of a project, read and parsed."""

    path: Path
    text: str
    tree: ast.Module


def read_with_imports(folder: Path, module: str) -> dict[str, Source]:
    """Return the sources by module name. Only `import` statements are followed, including those in functions."""
    sources: dict[str, Source] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in sources and (path := _locate(folder, name)):
            sources[name] = source = _read(path)
            package = name if path.name == "__init__.py" else name.rpartition(".")[0]
            pending += imported_modules(source.tree, package)
    for name in list(sources):  # a folder without an __init__.py is a package too
        while name := name.rpartition(".")[0]:
            sources.setdefault(name, Source(folder.joinpath(*name.split("."), "__init__.py"), "", ast.parse("")))
    return sources


def imported_modules(tree: ast.AST, package: str = "") -> Iterator[str]:
    """Yield every name that may be a module which `tree` imports, and its parent packages."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            names = [".".join(filter(None, (*above, node.module, alias.name))) for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _locate(folder: Path, name: str) -> Path | None:
    stem = folder.joinpath(*name.split("."))
    return next(
        (path for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")) if path.is_file()), None
    )


def _read(path: Path) -> Source:
    data = path.read_bytes()
    try:
        # Python honours a coding comment, but can't read UTF-16.
        text = read_text(path, _MAX_CHARACTERS) if b"\0" in data else importlib.util.decode_source(data)
        return Source(path, text, ast.parse(text))
    except (SyntaxError, UnicodeDecodeError) as error:
        cause = f"{type(error).__name__}: {getattr(error, 'msg', error)}"
        raise Refused(cause, "correct the Python", display_path(path), getattr(error, "lineno", None)) from error
