"""Writes the rewards.py or tools.py of a project whose functions were passed to `rnowflow.train`."""

import ast
import functools
import hashlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from rnowflow.errors import Refused
from rnowflow.project.pickling import pickle_functions
from rnowflow.project.sources import read_with_imports
from rnowflow.usercode.signatures import parameter_hints
from rnowflow.usercode.unpickling import python_version
from rnowflow.utils import redaction

Kind = Literal["reward", "tool"]
Function = Callable[..., Any]
GivenFunctions = Function | str | Iterable[Function | str] | Mapping[str, Function]
"""One function, several, or a mapping from names to functions. A string is the name of a built-in reward."""

_NAME = re.compile(r"(?!__)[\w-]{1,64}")
_MODULE = '''\
"""The {kind}s that were passed to rnowflow.train. {kind}s.pkl holds them and the values that they use."""

from rnowflow.usercode.unpickling import load_functions

globals().update(load_functions(__file__, python="{python}", sha256="{sha256}"))
'''
_DOTENV_HEADER = "# The functions use these secrets. Set each one in the environment, or fill it in here."
_LISTING = "\nif False:  # Their source, for you and for rnowflow to read. Editing it doesn't change what runs.\n"


def name_functions(kind: Kind, given: GivenFunctions) -> dict[str, Function | None]:
    """Return the functions by name, with None for each built-in reward."""
    pairs: Iterable[tuple[str, Any]]
    if isinstance(given, Mapping):
        pairs = given.items()
    else:
        items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
        pairs = [(_default_name(kind, item, number), item) for number, item in enumerate(items, 1)]

    functions: dict[str, Function | None] = {}
    naming_fix = f'pass a mapping that names each one: {kind}s={{"name": function}}'
    for name, function in pairs:
        is_built_in = kind == "reward" and isinstance(function, str) and function == name
        if not (is_built_in or callable(function)):
            fix = "pass a function" + (", or the name of a built-in reward" if kind == "reward" else "")
            raise Refused(f"{kind}s holds a value of type {type(function).__name__}, which isn't a {kind}", fix)
        if not (is_built_in or (isinstance(name, str) and _NAME.fullmatch(name))):
            raise Refused(f"a {kind} can't be named {name!r}", naming_fix)
        if name in functions:
            raise Refused(f"two {kind}s are named {name}", naming_fix)
        functions[name] = function if callable(function) else None
    return functions


def write_functions(folder: Path, kind: Kind, named: Mapping[str, Function | None]) -> None:
    """Write or replace `<kind>s.py`, its pickle and the local modules that it imports."""
    functions = {name: function for name, function in named.items() if function is not None}
    if not functions:
        for suffix in ("py", "pkl"):
            (folder / f"{kind}s.{suffix}").unlink(missing_ok=True)
        return
    pickled = pickle_functions(kind, {name: _marked(kind, name, function) for name, function in functions.items()})
    (folder / f"{kind}s.pkl").write_bytes(pickled.data)
    modules = {
        name for module, root in pickled.local_imports.items() for name in _copy_module(module, root, folder)
    }

    text = _MODULE.format(kind=kind, python=python_version(), sha256=hashlib.sha256(pickled.data).hexdigest())
    # Penalties, judges and imported modules are all found by reading this file.
    listing = [f"import {module}" for module in sorted(modules)]
    listing += filter(None, (_definition(name, function) for name, function in functions.items()))
    if listing:
        text += _LISTING + textwrap.indent("\n\n".join(listing), "    ") + "\n"
    (folder / f"{kind}s.py").write_text(text, encoding="utf-8")
    _declare_secrets(folder / ".env", pickled.secret_names)


def _declare_secrets(dotenv: Path, names: set[str]) -> None:
    """List names in `.env` without values. The environment's values then win, and reach workers on other nodes."""
    text = dotenv.read_text(encoding="utf-8") if dotenv.exists() else _DOTENV_HEADER
    if added := sorted(names - {line.partition("=")[0].strip() for line in text.splitlines()}):
        dotenv.write_text("\n".join([text.rstrip(), *(f"{name}=" for name in added), ""]), encoding="utf-8")


def _default_name(kind: Kind, item: Any, number: int) -> str:
    if isinstance(item, str):
        return item
    inner = _without_partial(item)
    name = str(getattr(inner, "__name__", type(inner).__name__))
    return (
        f"reward_{number}" if name == "<lambda>" and kind == "reward" else name
    )  # a tool's name is in the prompt


def _without_partial(function: Function) -> Function:
    return _without_partial(function.func) if isinstance(function, functools.partial) else function


def _marked(kind: Kind, name: str, function: Function) -> Function:
    """Wrap any callable in a function that has `name` and the decorator's mark. The caller's stays as it is."""
    inner, mark = _without_partial(function), f"rnowflow_{kind}"
    options = getattr(function, mark, None) or getattr(inner, mark, {"timeout": None})
    if options.get("sandbox"):
        raise Refused(
            f"the {kind} {name} has sandbox=True, but a sandbox can't load a function from this process",
            f"define it in the {kind}s.py of a project folder, and pass that folder to rnowflow.train",
        )

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    wrapper.__name__, wrapper.__annotations__ = name, {}
    vars(wrapper).update({"__wrapped__": function, mark: options})
    if kind == "reward":
        vars(wrapper)["required_columns"] = getattr(function, "required_columns", [])
        vars(wrapper)["sees_thinking"] = getattr(function, "sees_thinking", False)
    else:
        _describe_as_tool(wrapper, function)
    return wrapper


def _describe_as_tool(wrapper: Function, function: Function) -> None:
    """Give `wrapper` the docstring, type hints and parameters that the model is to see."""
    inner = _without_partial(function)
    body = inner if inspect.isroutine(inner) else type(inner).__call__
    wrapper.__doc__ = inspect.getdoc(body if body.__doc__ else inner)
    try:
        # A hint that is written as a string names a global that isn't pickled with the function.
        wrapper.__annotations__ = parameter_hints(body)
        signature = inspect.signature(function)
    except (NameError, TypeError, ValueError) as error:
        cause = f"the parameters of the tool {wrapper.__name__} can't be read: {error}"
        raise Refused(cause, "write it as a function whose type hints are defined at the top level") from None
    bound = function.keywords if isinstance(function, functools.partial) else {}
    unbound = [parameter for parameter in signature.parameters.values() if parameter.name not in bound]
    vars(wrapper)["__signature__"] = signature.replace(parameters=unbound)


def _definition(name: str, function: Function) -> str | None:
    """Return the function's source under `name`, without decorators or secrets, if Python still has it."""
    try:
        source = inspect.getsource(inspect.unwrap(_without_partial(inspect.unwrap(function))).__code__)
        node = ast.parse(textwrap.dedent(redaction.conceal(source))).body[0]
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            node.name, node.decorator_list = name, []
            definition = ast.unparse(node)
            compile(definition, name, "exec", dont_inherit=True)  # `nonlocal` fails outside its function
            return definition
    except (AttributeError, IndexError, OSError, SyntaxError):
        pass
    return None


def _copy_module(module: str, root: Path, folder: Path) -> Iterator[str]:
    """Copy a module from `root`, with its packages and the modules there that it imports. Yield their names."""
    parts = module.split(".")
    for end in range(1, len(parts) + 1):
        for name, source in read_with_imports(root, ".".join(parts[:end])).items():
            if name.partition(".")[0] in ("rewards", "tools"):
                raise Refused(
                    f"a function imports your module {name} when it is called, and the project needs that name",
                    "import it outside the function, or rename the module",
                )
            target = folder / source.path.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(source.path.read_bytes() if source.path.exists() else b"")
            yield name
