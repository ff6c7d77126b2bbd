"""Holds secrets so that pickles, and the YAML dumps that are made like them, do not.

A table ends up in checkpoints and logs, for instance as a hyperparameter. Yet a spawned worker can
get its table only by a pickle, and a copy in the same process must still read.
"""

import uuid
from multiprocessing.context import get_spawning_popen
from typing import Any

# What was pickled stays here, since its table may be gone by the time that the copy is made.
_pickled: dict[str, "Private"] = {}


class Private:
    """A dict that only this process and those it starts can see. Elsewhere it is `public`."""

    def __init__(self, values: dict[str, Any], public: dict[str, Any] | None = None) -> None:
        self.values = values
        self._public = public or {}
        self._name = uuid.uuid4().hex

    def __reduce__(self) -> tuple[Any, ...]:
        if self.values:
            _pickled[self._name] = self
        is_for_child = get_spawning_popen() is not None
        return _restore, (self._name, self._public, dict(self.values) if is_for_child else None)


def _restore(name: str, public: dict[str, Any], values: dict[str, Any] | None) -> Private:
    if values is None and name in _pickled:
        return _pickled[name]
    private = Private(dict(public) if values is None else values, public)
    private._name = name
    return private
