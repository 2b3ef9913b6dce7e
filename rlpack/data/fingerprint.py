"""A digest of a user's code, which comments, layout and the Python version do not change."""

import ast
import functools
import hashlib
import importlib.machinery
import importlib.util
import inspect
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

BUILT_IN = "built-in"
DIGEST_CHARACTERS = 16
RLPACK_FOLDER = Path(__file__).resolve().parents[1]
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
INSTALL_FOLDERS = {"site-packages", "dist-packages"}
# Fields of a syntax tree that say nothing about what the code does.
IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores"}


def fingerprint(function: Callable[..., Any], loaded_from: Any = None) -> str:
    """Digest a function's file, and the user's own modules that the file imports.

    Imports are found in the source, so those inside functions count too.

    Args:
        function: Any callable.
        loaded_from: The module in which the user named it, which may only wrap or import it.

    Returns:
        The digest, or `BUILT_IN` for a function of rlpack's.
    """
    named = loaded_from or inspect.getmodule(next(_layers(function)))
    named_file = _source_file(getattr(named, "__file__", None))
    if named_file and named_file.is_relative_to(RLPACK_FOLDER):
        return BUILT_IN

    # No paths: the same code may lie elsewhere on another machine.
    outlines = _outlines(function, named).values()
    parts = [getattr(function, "__qualname__", ""), *sorted(outlines)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:DIGEST_CHARACTERS]


def users_files(function: Callable[..., Any], named_in: Any) -> set[Path]:
    """The files that `fingerprint` digests."""
    return set(_outlines(function, named_in))


def _outlines(function: Callable[..., Any], named_in: Any) -> dict[Path, str]:
    modules = [inspect.getmodule(layer) for layer in _layers(function)]
    pending = []
    for module in [named_in, *modules]:
        file = _source_file(getattr(module, "__file__", None))
        if module and file and (module is named_in or _is_users(file)):
            pending.append((file, module.__package__ or ""))

    outlines = {}
    while pending:
        file, package = pending.pop()
        if file in outlines:
            continue
        try:
            tree = ast.parse(file.read_bytes())
        except SyntaxError:  # imported only in a branch that is never taken
            outlines[file] = ascii(file.read_bytes())
            continue
        outlines[file] = _outline(tree)
        for name in _imported_names(tree, package):
            pending.extend(_users_modules(name))
    return outlines


def _layers(function: Any) -> Iterator[Any]:
    """Yield the function, and each function that it wraps."""
    while function is not None:
        if isinstance(function, functools.partial):
            function = function.func
            continue
        yield function
        function = getattr(function, "__wrapped__", None)


def _source_file(name: str | None) -> Path | None:
    if name and name.endswith(".py") and Path(name).is_file():
        return Path(name).resolve()
    return None


def _is_users(file: Path) -> bool:
    if file.is_relative_to(RLPACK_FOLDER) or file.is_relative_to(STANDARD_LIBRARY):
        return False
    return INSTALL_FOLDERS.isdisjoint(file.parts)


def _imported_names(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield the full name of everything imported that may be a module."""
    package_depth = len(package.split(".")) if package else 0
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom() if node.level <= package_depth:
                relative = "." * node.level + (node.module or "")
                parent = importlib.util.resolve_name(relative, package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module"),
                args=[ast.Constant(value=str(name))],
            ):
                yield name


def _users_modules(name: str) -> Iterator[tuple[Path, str]]:
    """Yield the file and package of each of the user's modules that importing `name` would run."""
    top, *inner = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):  # such as __main__, which has no spec
        return
    full_name = top
    while spec is not None:
        folders = spec.submodule_search_locations
        file = _source_file(spec.origin)
        if file and not _is_users(file):
            return
        if file:
            yield file, full_name if folders else full_name.rpartition(".")[0]
        if not inner or not folders:
            return
        part = inner.pop(0)
        full_name = f"{full_name}.{part}"
        # Unlike importlib.util.find_spec, this does not import the parent.
        spec = importlib.machinery.PathFinder.find_spec(part, list(folders))


def _outline(node: Any) -> str:
    """Spell a syntax tree. `ast.dump` would differ by the empty fields that each Python adds."""
    if isinstance(node, list):
        return ",".join(_outline(item) for item in node if not _is_docstring(item))
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # some Pythons put empty strings between the parts
        parts = [_outline(part) for part in node.values]
        return "f" + "".join(f"({part})" for part in parts if part != ascii(""))
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = []
    for name, value in sorted(ast.iter_fields(node)):
        if name not in IGNORED_FIELDS and value is not None and value != []:
            fields.append(f"{name}=[{_outline(value)}]")
    return f"{type(node).__name__}({''.join(fields)})"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
