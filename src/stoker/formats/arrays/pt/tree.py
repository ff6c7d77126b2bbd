"""Names the values in the nested dicts, lists and tuples that `torch.save` was given."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from stoker.errors import DataError, NoFastPath
from stoker.formats.arrays.pt.numpy_values import PickledArray
from stoker.formats.arrays.pt.pickles import Number, Tensor

_MOST_FIELDS = 100_000
DEEPEST = 32

_KeepsWhole = Callable[[str, Any], bool]


def leaves(saved: Any, path: str, keeps_whole: _KeepsWhole | None = None) -> dict[str, Any]:
    """Flatten into values with names such as "a/0/b". Containers may be kept whole, as leaves."""
    found: dict[str, Any] = {}

    def walk(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        yield keys
        name, inner = "/".join(keys) or "data", _children(value)
        if inner is None or (keys and keeps_whole and keeps_whole(name, value)):
            if name in found:
                raise DataError("two values have this name. Save them under others.", path, name)
            found[name] = value
        else:
            for key, child in inner:
                yield from walk(child, (*keys, str(key)))

    # A pickle can name one list many times over, and so stand for far more than its size.
    for count, keys in enumerate(walk(saved, ())):
        if count > _MOST_FIELDS or len(keys) > DEEPEST:
            message = f"over {_MOST_FIELDS:,} values, or nested over {DEEPEST} deep."
            raise DataError(f"the file has {message} Save them as tensors.", path)
    return found


def leaves_and_columns(saved: Any, path: str, named: Collection[str]) -> dict[str, Any]:
    """As `leaves`, but a list with an item for each row stays whole, unless an item is `named`."""
    values = leaves(saved, path, lambda _, value: _is_list(value)).values()
    lengths = [shape[0] for value in values if (shape := _shape(value))]
    # Labels tell the number of rows too. A list of tensors may as well hold views of all rows.
    lengths += [len(value) for value in values if _is_list(value) and not _shape(value[0])]

    def is_column(name: str, value: Any) -> bool:
        is_taken_apart = any(re.match(rf"{re.escape(name)}/\d", field) for field in named)
        return _is_list(value) and [len(value)] == lengths[:1] and not is_taken_apart

    return leaves(saved, path, is_column)


def is_list_of_samples(saved: Any) -> bool:
    """Whether it is a list of dicts or tuples with the same keys."""
    if type(saved) is not list or not saved or isinstance(saved[0], list):
        return False
    keys = [{key for key, _ in _children(sample) or ()} for sample in saved]
    return bool(keys[0]) and keys.count(keys[0]) == len(keys)


def is_container(value: Any) -> bool:
    return _children(value) is not None


def _is_list(value: Any) -> bool:
    """PyTorch's collate function gives text as a tuple. Other tuples are records or shapes."""
    is_texts = type(value) is tuple and all(isinstance(item, str) for item in value)
    return (type(value) is list or is_texts) and bool(value)


def _shape(value: Any) -> tuple[int, ...]:
    return getattr(value.array if isinstance(value, PickledArray) else value, "shape", ())


def _children(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.items()
    if type(value) in (list, tuple, torch.Size):
        return enumerate(value)
    if isinstance(value, tuple) and not isinstance(value, Tensor | Number):
        raise NoFastPath
    return None
