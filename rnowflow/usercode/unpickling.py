"""Loads, in a worker, the rewards or tools that were passed to `rnowflow.train` as functions.

The rewards.py and tools.py in run folders call `load_functions` by name, so its signature must stay as it is.
"""

import hashlib
import io
import linecache
import os
import pickle
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rnowflow.utils import redaction


def python_version() -> str:
    """Return the version that a pickled function is tied to, since bytecode changes with each minor release."""
    return ".".join(platform.python_version_tuple()[:2])


def load_functions(module_file: str, *, python: str, sha256: str) -> dict[str, Callable[..., Any]]:
    """Return the functions, by name, from the pickle beside `module_file`."""
    path = Path(module_file).with_suffix(".pkl")
    if python != python_version():
        raise RuntimeError(
            f"{path.name} was saved by Python {python}, and Python {python_version()} can't load it"
        )
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != sha256:
        raise RuntimeError(f"{path.name} has changed since it was saved")
    unpickler = _Unpickler(io.BytesIO(data))
    functions: dict[str, Callable[..., Any]] = unpickler.load()
    for file, text in unpickler.load().items():  # so that tracebacks show the source lines
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    return functions


class _Unpickler(pickle.Unpickler):
    """Fills in what a pickle only refers to: `os.environ`, and text that holds a secret."""

    def persistent_load(self, reference: list[str]) -> Any:
        kind = reference[0]
        if kind == "environ":
            return os.environ
        text = redaction.restore(reference[1], {name: value for name, value in os.environ.items() if value})
        if missing := redaction.secret_names(text):
            raise RuntimeError(f"the environment variable {missing[0]} is not set, and its value was not saved")
        return text.encode() if kind == "bytes" else text
