"""Imports large and optional libraries when they are first needed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


@contextmanager
def few_collections() -> Iterator[None]:
    """Imports make no garbage, yet set off collections that each visit all of torch's objects."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def import_extra(module: str, extra: str, subject: str) -> ModuleType:
    """Import an optional library, or raise an error that says which extra `subject` needs."""
    try:
        with few_collections():
            return import_module(module)
    except ImportError as error:
        message = f"{subject} needs {module}. Install it with: pip install 'stoker[{extra}]'"
        raise ModuleNotFoundError(message, name=module) from error
