"""Reads a batch's files from `torch.save` or `np.save` in bulk.

The user's own call of `load` reads one file, and its result shows the structure and types. Another
file is read only if all of its bytes but those of its numbers are the same, so that the call would
have given the same again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array
from stoker.batch import buffers
from stoker.datasets.lifting.ahead import COPIED_BYTES, ReadsAhead, absolute
from stoker.datasets.lifting.varying import (
    CONTAINERS,
    MOST_ITEMS,
    Stack,
    is_zero_dimensional,
    kind_of,
    numbers_in,
)
from stoker.errors import DataError, NoFastPath
from stoker.formats.arrays import npy
from stoker.formats.arrays.pt import files as pt
from stoker.formats.options import Options
from stoker.sources.template import FileStructure, Template
from stoker.storage.files import File
from stoker.storage.paths import Paths

_MOST_EXAMPLES = 4
_OPEN_MICROSECONDS = 8
_OPTIONS = {"map_location", "weights_only", "allow_pickle"}


@dataclass(frozen=True)
class _Example:
    """The layout of a file, and what the user's call has loaded from it."""

    template: Template
    loaded: Any


@dataclass(frozen=True)
class _Read:
    stacks: Any
    file_size: int


@dataclass
class SavedFiles:
    """Remembers a few examples for each way of calling `load`."""

    _examples: dict[tuple[object, str], list[_Example]] = field(default_factory=dict)

    def read(
        self,
        load: Callable[..., Any],
        paths: list[str],
        keywords: dict[str, Any],
        ahead: ReadsAhead,
    ) -> Any:
        """Return `load(path, **keywords)` for all paths, as `Stack`s in the files' structure."""
        if not all(isinstance(path, str) for path in paths) or keywords.keys() - _OPTIONS:
            raise NoFastPath("it loads something other than a path, or with unusual options")
        key, names = (load, repr(keywords)), absolute(paths)
        examples = self._examples.setdefault(key, [])
        read = partial(_read_like_any, tuple(examples), names)
        if ahead.is_rehearsing:
            ahead.begin(key, [names], read)
        ahead.refuse_in_rehearsal()
        found = ahead.take(key, [names]) or read()
        if found is None and len(examples) < _MOST_EXAMPLES:
            template = _template_of(load, paths[0])
            if not any(template.equals(example.template) for example in examples):
                examples.append(_Example(template, load(paths[0], **keywords)))
                found = _read_like_any(examples[-1:], names)
        if found is None:
            raise NoFastPath("its files differ in shape or structure")
        ahead.count(len(paths) * (_OPEN_MICROSECONDS + found.file_size / COPIED_BYTES), len(paths))
        return found.stacks


def _template_of(load: Callable[..., Any], path: str) -> Template:
    """Find a file's layout without unpickling it. It may hold only plain arrays and numbers."""
    structure: FileStructure | None
    try:
        if load is torch.load:
            structure = pt.structure_of(File(path))
        else:
            structure = npy.parse(path, Options())[0].structure
    except DataError:
        structure = None
    if structure is None or (template := Template.of(structure)) is None:
        raise NoFastPath("its files hold more than C-ordered arrays and numbers")
    return template


def _read_like_any(examples: Sequence[_Example], paths: Paths) -> _Read | None:
    """Read the files in the structure of the first example that they are all like."""
    for example in examples:
        targets = _Targets(example.template, len(paths))
        stacks = targets.allocate(example.loaded, ())
        if example.template.read(paths, np.arange(len(paths)), targets.arrays).all():
            return _Read(stacks, example.template.structure.file.size)
    return None


@dataclass
class _Targets:
    """The arrays into which `count` files are read, by the template's names."""

    template: Template
    count: int
    arrays: dict[str, Array] = field(default_factory=dict)
    _storages: set[int] = field(default_factory=set)

    def allocate(self, value: Any, keys: tuple[str, ...]) -> Any:
        """Return a loaded value with an empty stack in place of each array and int."""
        if type(value) in CONTAINERS and (len(value) > MOST_ITEMS or len(keys) > 1):
            raise NoFastPath("its files hold long or deeply nested containers")
        if type(value) is dict:
            return {key: self.allocate(item, (*keys, str(key))) for key, item in value.items()}
        if type(value) in CONTAINERS:
            return type(value)(self.allocate(item, (*keys, str(n))) for n, item in enumerate(value))
        name = "/".join(keys) or "data"
        row = np.asarray(value) if type(value) is int else numbers_in(value)
        if row is None or self.template.shape_of(name) != row.shape or is_zero_dimensional(value):
            raise NoFastPath("its files hold more than C-ordered arrays and ints")
        if isinstance(value, torch.Tensor):
            if (start := value.untyped_storage().data_ptr()) in self._storages:
                raise NoFastPath("the tensors in its files share memory")
            self._storages.add(start)
        self.arrays[name] = buffers.empty((self.count, *row.shape), row.dtype)
        return Stack(self.arrays[name], kind_of(value))
