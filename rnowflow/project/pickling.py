"""Pickles functions from a notebook or a script, so that another process can load them after it has ended.

Beyond what cloudpickle does, modules that a new interpreter couldn't import are pickled by value. A
secret is replaced by the name of its environment variable. Each function's source is kept for tracebacks.
"""

import dis
import functools
import hashlib
import importlib.util
import inspect
import io
import os
import subprocess
import sys
import sysconfig
import threading
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from rnowflow.errors import Refused
from rnowflow.utils import redaction
from rnowflow.utils.credentials import is_issued_key, is_shell_secret, looks_random

_SOURCE_FOLDER = "inline/"
_NO_FILE = "<dynamic-code>"  # what cloudpickle puts in place of a file name
_CACHED_FUNCTION = type(functools.cache(print))
_FIND_MODULE = "import importlib.util as u, sys; s = u.find_spec(sys.argv[1]); print(s and s.origin)"
_REGISTRY_LOCK = threading.Lock()  # cloudpickle has one process-wide registry of modules to pickle by value


@dataclass(frozen=True)
class Pickled:
    """Functions as `usercode.unpickling` loads them, and what they need where they are loaded."""

    data: bytes
    secret_names: set[str]
    """The environment variables whose values the functions captured."""
    local_imports: dict[str, Path]
    """The uninstalled modules that function bodies import, each with the folder that it is imported from."""


class _CapturedSecret(Exception):
    """A function holds a secret that no environment variable has. The argument says where."""


def pickle_functions(kind: str, functions: Mapping[str, Callable[..., Any]]) -> Pickled:
    """Pickle rewards or tools together, so that they go on sharing their globals."""
    redaction.register({})  # the secrets of the environment
    try:
        return _pickle(dict(functions))
    except Exception:
        for name, function in functions.items():
            _refuse_if_unpicklable(f"the {kind} {name}", function)
        raise


def _pickle(value: object) -> Pickled:
    buffer = io.BytesIO()
    with _REGISTRY_LOCK, ExitStack() as cleanup:
        pickler = _Pickler(buffer, cleanup)
        pickler.dump(value)
        pickler.dump(pickler.sources)
    return Pickled(buffer.getvalue(), pickler.secret_names, pickler.local_imports)


def _refuse_if_unpicklable(subject: str, function: Callable[..., Any]) -> None:
    try:
        _pickle(function)
    except _CapturedSecret as secret:
        cause = f"{subject} holds a secret ({secret}), which would be saved in the run folder"
        fix = "put the secret in an environment variable such as MY_API_KEY; only the variable's name is saved"
        raise Refused(cause, fix) from None
    except Exception as error:
        culprit = _unpicklable_variable(function, set())
        what = f"uses `{culprit}`, which can't be pickled" if culprit else "can't be pickled"
        cause = f"{subject} {what} for its worker process ({type(error).__name__}: {error})"
        fix = "create clients, connections, locks and files inside the function, or in a @functools.cache helper"
        raise Refused(redaction.redact(cause), fix) from None


def _unpicklable_variable(value: object, seen: set[int]) -> str | None:
    """Return the name of the innermost variable that keeps `value` from being pickled."""
    seen.add(id(value))
    for name, member in _variables(value).items():
        if id(member) not in seen:
            try:
                _pickle(member)
            except Exception:
                inner = _unpicklable_variable(member, seen) if callable(member) else None
                if inner or not isinstance(member, FunctionType):  # a function is never the cause itself
                    return inner or name
    return None


def _variables(value: object) -> dict[str, Any]:
    """Return the globals, closure variables, bound arguments or attributes that are pickled with `value`."""
    if isinstance(value, functools.partial):
        return {"func": value.func, **value.keywords}
    if inspect.ismethod(value):
        return {**_variables(value.__self__), **_variables(value.__func__)}
    if not isinstance(value, FunctionType):
        return dict(getattr(value, "__dict__", {}))
    steps = (step for code in _nested_code(value.__code__) for step in dis.get_instructions(code))
    names = (step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    variables = {name: value.__globals__[name] for name in names if name in value.__globals__}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            variables[name] = cell.cell_contents
    parameters = value.__code__.co_varnames[: value.__code__.co_argcount]
    variables.update(zip(reversed(parameters), reversed(value.__defaults__ or ()), strict=False))
    return variables


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, cleanup: ExitStack) -> None:
        super().__init__(file)
        self.sources: dict[str, str] = {}
        self.secret_names: set[str] = set()
        self.local_imports: dict[str, Path] = {}
        self._cleanup = cleanup

    def persistent_id(self, value: object) -> list[str] | None:
        if value is os.environ:
            return ["environ"]
        if type(value) is dict:  # this includes an object's attributes and a partial's keywords
            _reject_secrets(value)
        if type(value) is bytes and value.isascii():  # as in an HTTP header
            return self._without_secrets("bytes", value.decode())
        return self._without_secrets("text", value) if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self._pickle_by_value_if_local(value.__name__)
        elif isinstance(value, FunctionType | type):
            self._pickle_by_value_if_local(value.__module__)
        elif isinstance(value, CodeType):
            code = value if value.co_filename.startswith(_SOURCE_FOLDER) else self._with_source(value)
            constructor, fields = self.dispatch_table[CodeType](code)
            return constructor, tuple(code.co_filename if field == _NO_FILE else field for field in fields)
        elif isinstance(value, _CACHED_FUNCTION):  # pickle would look it up by name in a `__main__` that is gone
            return functools.lru_cache(**value.cache_parameters()), (value.__wrapped__,)

        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            self._inspect_function(value)
        elif isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2:
            _resolve_field_types(value, attributes=reduced[2][0])
        return reduced

    def _without_secrets(self, kind: str, text: str) -> list[str] | None:
        concealed = redaction.conceal(text)
        if concealed != text:
            if redaction.restore(concealed, os.environ) != text:
                raise _CapturedSecret(f"the value of {redaction.secret_names(concealed)[0]}")
            self.secret_names.update(redaction.secret_names(concealed))
            return [kind, concealed]
        if any(map(is_issued_key, text.split())):
            raise _CapturedSecret("a string in the form of an API key")
        return None

    def _pickle_by_value_if_local(self, module_name: str | None) -> None:
        package = str(module_name).partition(".")[0]
        if package in sys.modules and package not in cloudpickle.list_registry_pickle_by_value():  # noqa: SIM102
            if _local_folder(package):
                cloudpickle.register_pickle_by_value(sys.modules[package])
                self._cleanup.callback(cloudpickle.unregister_pickle_by_value, sys.modules[package])

    def _inspect_function(self, function: FunctionType) -> None:
        _reject_secrets(_variables(function))
        for module in _imports(function):
            if folder := _local_folder(module.partition(".")[0]):
                self.local_imports[module] = folder

    def _with_source(self, code: CodeType) -> CodeType:
        """Move `code` to a file name that depends only on its source, and not on the kernel or the cell.

        The name also mustn't start with `<`, which a worker takes for text that a reward passed to `exec`.
        """
        try:
            lines, first_line = inspect.getsourcelines(code)
        except (OSError, SyntaxError):
            lines, first_line = [], code.co_firstlineno
        text = redaction.conceal("".join(lines))
        file = f"{_SOURCE_FOLDER}{code.co_name.strip('<>')}-{hashlib.sha256(text.encode()).hexdigest()[:8]}.py"
        self.sources[file] = text
        return _relocated(code, file, max(first_line - 1, 0))


def _reject_secrets(values: Mapping[Any, object]) -> None:
    """Raise if a name such as `api_key` has a random-looking value that no environment variable holds."""
    for name, value in values.items():
        if isinstance(name, str) and isinstance(value, str):
            is_secret = is_shell_secret(name, value) and looks_random(value)
            if is_secret and redaction.conceal(value) == value:
                raise _CapturedSecret(f"the variable `{name}`")


def _resolve_field_types(cls: type, attributes: dict[str, Any]) -> None:
    """Evaluate a record type's string annotations, since the globals that they name aren't pickled with it."""
    if is_dataclass(cls) or typing.is_typeddict(cls) or issubclass(cls, tuple):
        with suppress(NameError):  # the worker reports it, if a tool's parameter needs that field
            attributes["__annotations__"] = typing.get_type_hints(cls, include_extras=True)


def _relocated(code: CodeType, file: str, lines_before: int) -> CodeType:
    constants = tuple(
        _relocated(constant, file, lines_before) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    )
    first_line = max(code.co_firstlineno - lines_before, 1)
    return code.replace(co_filename=file, co_firstlineno=first_line, co_consts=constants)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _imports(function: FunctionType) -> Iterator[str]:
    """Yield every name that may be a module which the function's body imports."""
    for code in _nested_code(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                relative_name = "." * level.argval + step.argval
                module = importlib.util.resolve_name(relative_name, function.__globals__.get("__package__"))
                yield module
                yield from (f"{module}.{member}" for member in members.argval or ())


def _local_folder(package: str) -> Path | None:
    """Return the folder that holds a top-level module or package, unless a new interpreter can import it."""
    if package in ("__main__", "rnowflow") or package in sys.builtin_module_names:
        return None
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a module that was made at run time
        return None
    if spec is None or not (spec.has_location or spec.submodule_search_locations):
        return None
    location = next(iter(spec.submodule_search_locations or [str(spec.origin)]))
    folder = Path(location).absolute().parent
    if str(folder) in sysconfig.get_paths().values():
        return None
    return None if spec.origin and _installed_origin(package) == spec.origin else folder


@functools.cache
def _installed_origin(package: str) -> str:
    """Ask a new interpreter, since only it knows what editable installs and `.pth` files provide."""
    command = [sys.executable, "-E", "-P", "-c", _FIND_MODULE, package]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()
