"""Load what a setting names as `file.py:name` or `module:name`."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rlpack.errors import SettingError


def load_named(setting: str, name: str, module_name: str) -> tuple[ModuleType, Any]:
    """Import the user's code, and return its module and the named callable.

    Args:
        setting: `key=value`, for messages.
        name: `file.py:name` or `module:name`.
        module_name: What a file is imported as.

    Raises:
        SettingError: The code cannot be loaded, or lacks the name.
    """
    source, _, attribute = name.rpartition(":")
    if not source:
        raise SettingError(f"{setting} is not a built-in name, file.py:name or module:name")
    try:
        module = _import(source, module_name)
    except (Exception, SystemExit) as error:
        raise SettingError(f"{setting}: loading {source} raised {error!r}") from error
    named = getattr(module, attribute, None)
    if not callable(named):
        raise SettingError(f"{setting}: {source} has no function or class {attribute}")
    return module, named


def _import(source: str, module_name: str) -> ModuleType:
    if not source.endswith(".py"):
        _allow_imports_from(Path())
        return importlib.import_module(source)
    path = Path(source).expanduser().absolute()
    _allow_imports_from(path.parent)
    spec: Any = importlib.util.spec_from_file_location(module_name, path)
    module = importlib.util.module_from_spec(spec)
    # Pickle must find the module, for code that uses a process pool.
    sys.modules[module_name] = module
    spec.loader.exec_module(module)
    return module


def _allow_imports_from(folder: Path) -> None:
    entry = str(folder.resolve())
    if entry not in sys.path:
        sys.path.append(entry)
