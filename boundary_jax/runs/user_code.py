"""This module finds the source behind a method or a search tool, and reduces it to what decides its behaviour."""

import ast
import dis
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from boundary_jax.digests import PACKAGE, digest
from boundary_jax.errors import InputError

_REWARDS = ("boundary_jax.rewards", "boundary_jax.baselines")
_LIBRARIES = {"site-packages", "dist-packages"}
_MAIN_GUARD = "__name__ == '__main__'"


def code_files(path: str) -> dict[str, Path]:
    """Returns, by relative name, the file of `file.py:name` or `module:name` and all that it imports.

    Installed libraries are left out, and so is this package apart from its rewards and baselines.
    """
    module = path.rpartition(":")[0] or path.rpartition(".")[0]
    if module == "__main__":
        script = Path(getattr(sys.modules[module], "__file__", ""))
        return {script.name: script} if script.is_file() else {}
    own = module.partition(".")[0]
    pending = [(Path(module).name, Path(module))] if module.endswith(".py") else list(_module_files(module, own))
    found: dict[str, Path] = {}
    while pending:
        name, file = pending.pop()
        if name not in found:
            found[name] = file
            pending += [pair for other in _imports(file, name) for pair in _module_files(other, own)]
    return dict(sorted(found.items()))


def is_packaged(file: Path) -> bool:
    return file.resolve().is_relative_to(PACKAGE)


def source_digests(path: str) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the digests of the user's files and of the package's. Comments, layout and `get_config` do not count."""
    own: dict[str, str] = {}
    packaged: dict[str, str] = {}
    if path.startswith("__main__:"):  # A notebook has no file, and a script also holds the calls that run it.
        return {path.partition(":")[2]: digest(_definition(pkgutil.resolve_name(path), set()))}, packaged
    for name, file in code_files(path).items():
        (packaged if is_packaged(file) else own)[name] = digest(_syntax_json(_statements(file)))
    return own, packaged


def _statements(file: Path) -> list[ast.stmt]:
    try:
        return list(filter(_is_compared, ast.parse(file.read_bytes(), file).body))
    except (OSError, SyntaxError) as error:
        raise InputError(f"cannot read {file}: {error}") from error


def _imports(file: Path, name: str) -> Iterator[str]:
    """Yields every name that may be a module which the file imports, inside its functions too."""
    for node in (node for statement in _statements(file) for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*name.split("/")[: -node.level], *filter(None, [node.module])]
            yield from (".".join([*base, alias.name]) for alias in node.names)


def _module_files(module: str, own: str) -> Iterator[tuple[str, Path]]:
    """Yields the files that importing the module would run, without running any."""
    top, *inner = module.split(".")
    if (
        not top.isidentifier()
        or top in ("__main__", *sys.stdlib_module_names)
        or (top == "boundary_jax" and not module.startswith(_REWARDS))
    ):
        return
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    if spec is None:
        return
    paths = spec.submodule_search_locations or [spec.origin or ""]
    for root in (Path(path).parent for path in paths):
        if top in (own, "boundary_jax") or _LIBRARIES.isdisjoint(root.parts):
            stems = ["/".join([top, *inner[:depth]]) for depth in range(top == "boundary_jax", len(inner) + 1)]
            names = [f"{stem}{ending}" for stem in stems for ending in ("/__init__.py", ".py")]
            yield from ((name, root / name) for name in names if (root / name).is_file())


def _is_compared(statement: ast.stmt) -> bool:
    """Returns whether a statement is fingerprinted. `get_config` is not, since the settings are compared instead."""
    is_config = isinstance(statement, ast.FunctionDef) and statement.name == "get_config"
    return not (is_config or (isinstance(statement, ast.If) and ast.unparse(statement.test) == _MAIN_GUARD))


def _syntax_json(node: Any) -> Any:
    """Returns a syntax tree as JSON, without docstrings or the empty fields that versions of Python differ in."""
    if isinstance(node, list):
        return [_syntax_json(n) for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
    if isinstance(node, ast.AST):
        return [type(node).__name__, {k: _syntax_json(v) for k, v in ast.iter_fields(node) if v not in (None, [])}]
    return repr(node)


def _definition(value: Any, seen: set[int]) -> Any:
    """Returns as JSON the bytecode of what `__main__` defines, with the constants and definitions that it names."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, set | frozenset):
        return sorted((_definition(item, seen) for item in value), key=repr)
    if isinstance(value, tuple | list | dict):
        return [_definition(item, seen) for item in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, CodeType):
        names = vars(sys.modules["__main__"])
        named = [names.get(step.argval) for step in dis.get_instructions(value) if step.opname == "LOAD_GLOBAL"]
        return [value.co_code.hex(), _definition([value.co_names, value.co_consts, named], seen)]
    inner: Any = value.fget if isinstance(value, property) else value
    value = inspect.unwrap(inner)
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or "builtins"
    if module != "__main__":
        return source_digests(f"{module}:")[0] if any(_module_files(module, own="")) else None
    if id(value) in seen:
        return None
    seen.add(id(value))
    if inspect.isfunction(value):
        return _definition([value.__code__, value.__defaults__, value.__kwdefaults__], seen)
    if inspect.isclass(value):
        members = {k: v for k, v in vars(value).items() if inspect.isfunction(v) or not k.startswith("__")}
        return _definition([value.__bases__, members], seen)
    return _definition(type(value), seen)
