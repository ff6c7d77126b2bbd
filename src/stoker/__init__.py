"""Stoker keeps a PyTorch training loop fed, from the files that you already have."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "Column",
    "DataError",
    "DataLoader",
    "Stream",
    "Table",
    "TrainerMixin",
    "collate",
    "concat",
    "configure",
    "doctor",
    "mix",
    "open",
    "stream",
]

if _TYPE_CHECKING:
    from stoker.batch.collation import collate
    from stoker.diagnosis.doctor import doctor
    from stoker.errors import DataError
    from stoker.integrations.trainer import TrainerMixin
    from stoker.loader.loader import DataLoader
    from stoker.runtime.settings import configure
    from stoker.streams.mixing import mix
    from stoker.streams.stream import Stream, stream
    from stoker.table.column import Column
    from stoker.table.opening import open
    from stoker.table.table import Table, concat
else:
    # Most names need torch, which takes seconds to import, so each is imported on first use.
    _HOMES = {
        "Column": "table.column",
        "DataError": "errors",
        "DataLoader": "loader.loader",
        "Stream": "streams.stream",
        "collate": "batch.collation",
        "doctor": "diagnosis.doctor",
        "stream": "streams.stream",
        "Table": "table.table",
        "concat": "table.table",
        "configure": "runtime.settings",
        "mix": "streams.mixing",
        "TrainerMixin": "integrations.trainer",
        "open": "table.opening",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'stoker' has no attribute {name!r}")
        globals()[name] = value = getattr(_import_module(f"stoker.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
