"""What a `with` statement does in rewritten code."""

import operator
import warnings
from dataclasses import dataclass
from typing import Any

from stoker.datasets.keeping import handles
from stoker.datasets.keeping.chains import Chains
from stoker.datasets.keeping.deferred import real
from stoker.datasets.keeping.values import Value


def manager_for(manager: Any, chains: Chains) -> Any:
    """Return what to enter in the place of the user's context manager, which may be deferred."""
    if type(manager) is Value and manager.is_private and can_close(manager):
        return _Closing(manager)
    manager = real(manager)
    is_manager = all(hasattr(type(manager), name) for name in ("__enter__", "__exit__"))
    return _Settling(manager, chains) if is_manager else manager


def can_close(value: Value) -> bool:
    return value.base is None and handles.can_close(value.record.kind)


@dataclass(frozen=True, slots=True)
class _Closing:
    """A deferred handle, which is not opened just to be closed."""

    handle: Value

    def __enter__(self) -> Value:
        return self.handle

    def __exit__(self, *_: object) -> None:
        leave = operator.methodcaller("__exit__", None, None, None)
        if self.handle.is_handed:
            leave(self.handle.real())
        else:
            self.handle.close(leave)


@dataclass(frozen=True, slots=True)
class _Settling:
    """Any other context manager, which may change the libraries' settings, or the folder."""

    manager: Any
    chains: Chains

    def __enter__(self) -> Any:
        self.chains.settle()
        if type(self.manager) is warnings.catch_warnings and vars(self.manager).get("_record"):
            self.chains.records_warnings = True
        return self.manager.__enter__()

    def __exit__(self, *error: object) -> Any:
        try:
            self.chains.settle()
        finally:
            is_handled = self.manager.__exit__(*error)
        return is_handled
