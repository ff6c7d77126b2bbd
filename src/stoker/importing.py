"""Imports large and optional libraries when they are first needed."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def import_extra(module: str, extra: str, subject: str) -> ModuleType:
    """Import an optional library, or raise an error that says which extra `subject` needs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise _missing_extra(module, extra, subject) from error


def require_extra(module: str, extra: str, subject: str) -> None:
    """Raise as `import_extra` does, for a library that another process will import."""
    if find_spec(module) is None:
        raise _missing_extra(module, extra, subject)


def _missing_extra(module: str, extra: str, subject: str) -> ModuleNotFoundError:
    message = f"{subject} needs {module}. Install it with: pip install 'stoker[{extra}]'"
    return ModuleNotFoundError(message, name=module)


def lazy_submodules(package: str) -> Callable[[str], ModuleType]:
    """Make a package's `__getattr__`, which imports each of its modules on first use."""

    def load(name: str) -> ModuleType:
        if find_spec(f"{package}.{name}") is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_module(f"{package}.{name}")

    return load
