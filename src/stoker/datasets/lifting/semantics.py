"""What operators, indexing and attributes mean when they are applied to all rows at once.

A step is made in bulk if there is a rule for it, row by row on real objects if it is known to be
pure, and otherwise the batch is refused. No step changes anything that outlives the batch.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import torch

from stoker.arrays import Ints
from stoker.datasets.lifting import array_rules, attributes, frames, purity, trace
from stoker.datasets.lifting.hdf5 import is_h5py
from stoker.datasets.lifting.images.calls import ImageCalls
from stoker.datasets.lifting.images.lifted import ImageBatch, LiftedImages
from stoker.datasets.lifting.readers import Readers
from stoker.datasets.lifting.varying import (
    CONTAINERS,
    Each,
    Stack,
    Varying,
    as_indices,
    is_immutable,
    resolved,
    rows_of,
    values_in,
    varies,
)
from stoker.errors import NoFastPath


@dataclass(frozen=True)
class UserCall:
    """The result of a step that is a call of the user's code, which the interpreter follows."""

    function: Any
    args: list[Any] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Method:
    """An attribute of a library's object or of a varying value, until it is called."""

    owner: Any
    name: str


class Semantics:
    """Carries out the steps of one batch of `count` rows, within a `with` block.

    With `positions`, the rows are only those of a batch whose others come from other datasets.
    """

    def __init__(self, count: int, readers: Readers, positions: Ints | None = None) -> None:
        self.count = count
        self.readers = readers
        self.images = ImageCalls(readers.plans, ImageBatch(readers.items, readers.ahead, positions))
        self.trace = trace.Trace()
        self.open_files: list[Any] = []  # the h5py files that the function has opened
        self.is_relaid = False  # whether some rows lie in memory otherwise than the user's would
        # Both are by `id`, and keep their objects alive, so that no id is used again.
        self._changeable: dict[int, object] = {}
        self._existing: dict[int, object] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self.open_files:
            file.close()
        self.images.close()

    def note_built(self, container: Any) -> Any:
        """Note a list or dict that the function has built, and so may change."""
        self._changeable[id(container)] = container
        return container

    def may_change(self, container: object) -> bool:
        return id(container) in self._changeable

    def freeze(self, container: object) -> None:
        """Refuse later changes to a container."""
        self._changeable.pop(id(container), None)

    def note_existing(self, value: Any) -> Any:
        """Note an object that the function has not made, so that the user's rows share it too."""
        self._existing[id(value)] = value
        return value

    def row_by_row(
        self, function: Callable[..., Any], *values: Any, trusts_first: bool = False
    ) -> Any:
        """Make a pure step on real objects, which must be inert.

        With `trusts_first`, the caller knows that the step runs no code of the first value's.
        """
        is_varying = any(map(varies, values))
        arguments = [list(rows_of(value, self.count if is_varying else 1)) for value in values]
        for value, rows in islice(zip(values, arguments, strict=True), int(trusts_first), None):
            if not purity.are_inert(rows if varies(value) else rows[:1]):
                raise NoFastPath(
                    f"it uses a {type(rows[0]).__name__}, which may run code of its own"
                )
        if not is_varying:
            self.trace.add(trace.ONCE_FOR_ALL_ROWS)
            return function(*values)
        on_arrays = any(isinstance(rows[0], np.ndarray | torch.Tensor) for rows in arguments)
        self.trace.add(trace.ROW_BY_ROW_ON_ARRAYS if on_arrays else trace.ROW_BY_ROW)
        return self._results(list(map(function, *arguments)), values)

    def _results(self, items: list[Any], arguments: tuple[Any, ...]) -> Each:
        """Wrap a step's result for each row, which may be or hold any of its arguments."""
        is_copy = False
        made = [argument for argument in arguments if id(argument) not in self._existing]
        for value in chain.from_iterable(map(values_in, made)):
            self.freeze(value)  # the rows have copies of it, which a change would not reach
            if isinstance(value, Each | Stack) and value.is_copy:
                is_copy = True
            elif isinstance(value, Stack) and value.row_shape:
                is_copy = is_copy or not all(map(_shares_nothing, items))
            elif not varies(value) and id(value) not in self._existing:
                # It was made once for all rows, where the user's code makes one for each.
                is_copy = is_copy or not is_immutable(value)
        return Each(items, is_copy)

    def require_users_layout(self, operation: str) -> None:
        """Refuse an operation whose last bits depend on a layout that may not be the user's."""
        if self.is_relaid and operation in purity.DEPEND_ON_LAYOUT:
            raise NoFastPath(f"it computes {operation} of rows that are not contiguous")

    def truth(self, value: Any) -> bool | Each:
        """Return a condition's value: one for each row if they differ."""
        kind = type(value)
        if kind in CONTAINERS or kind is bool or value is None:
            return bool(value)
        if not isinstance(value, Varying) and not purity.is_inert(value):
            has_test = hasattr(kind, "__bool__") or hasattr(kind, "__len__")
            if has_test and kind is not torch.nn.Sequential:
                raise NoFastPath(f"it tests a {kind.__name__}")
            return bool(value)
        found = self.row_by_row(bool, value)
        if not isinstance(found, Each):
            return bool(found)
        return found if len(set(found.items)) > 1 else bool(found.items[0])

    def binary(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        left, right = resolved(left), resolved(right)
        if function is operator.add and type(left) is type(right) and type(left) in (tuple, list):
            return left + right
        if (stack := array_rules.arithmetic(function, left, right)) is not None:
            return self.note_operation(stack)
        self.require_users_layout(function.__name__)
        return self.row_by_row(function, left, right)

    def note_operation(self, result: Stack) -> Stack:
        """Note a step that one of `array_rules` has made on a stack."""
        price = trace.NUMBER_ARITHMETIC if is_immutable(result) else trace.ARRAY_OPERATION
        self.trace.add(price, result.array.strides[1:])
        return result

    def item(self, owner: Any, key: Any) -> Any:
        """`owner[key]`."""
        owner, key = resolved(owner), resolved(key)
        is_existing = id(owner) in self._existing
        if type(owner) in CONTAINERS and not varies(key) and purity.is_inert(key):
            found = owner[key]
            return self.note_existing(found) if is_existing and type(key) is not slice else found
        if (frame := frames.as_frame_value(owner)) is not None:
            return self._item_of_frame(frame, key)
        if (found := self._item_in_bulk(owner, key)) is not None:
            return found
        if not isinstance(owner, Varying) and not purity.can_be_indexed(owner):
            return UserCall(attributes.special_method(owner, "__getitem__"), [key])
        if isinstance(owner, Each) and not set(map(type, owner.items)) <= {*CONTAINERS, str}:
            if not all(map(purity.can_be_indexed, owner.items)):
                raise NoFastPath(f"it indexes a {type(owner.items[0]).__name__}")
        is_fixed_sequence = type(owner) in (list, tuple) and (is_existing or not varies(owner))
        if is_fixed_sequence and (rows := as_indices(key)) is not None:
            self.trace.add(trace.NUMBER_ARITHMETIC)
            return self._results(list(map(owner.__getitem__, rows.tolist())), (owner,))
        return self.row_by_row(operator.getitem, owner, key, trusts_first=True)

    def _item_of_frame(self, frame: frames.FrameValue, key: Any) -> Any:
        self.readers.require("index tables")
        found = frame.item(key)
        has_rows = isinstance(found, frames.FrameRows | frames.FrameWindows)
        self.trace.add(trace.ROWS_OF_FRAME if has_rows else trace.CELLS_OF_FRAME)
        self.is_relaid = True
        return found

    def _item_in_bulk(self, owner: Any, key: Any) -> Any:
        """Return `owner[key]` if a rule for HDF5 or arrays applies, and else None."""
        if is_h5py(owner, "File", "Group") and type(key) is str:
            self.readers.require("index tables")
            self.trace.add(trace.HDF5_LOOKUP)
            return self.readers.hdf5.look_up(owner, key)
        if is_h5py(owner, "Dataset"):
            self.readers.require("index tables")
            return self.readers.hdf5.read(owner, key, self.trace, self.readers.ahead)
        if varies(key) and (gathered := array_rules.gathered(owner, key)) is not None:
            price = trace.NUMBERS_OF_ARRAY if is_immutable(gathered.stack) else trace.ROWS_OF_ARRAY
            self.trace.add(price, gathered.source_strides)
            self.is_relaid |= not gathered.was_contiguous
            return gathered.stack
        if isinstance(owner, Stack) and (stack := array_rules.sliced(owner, key)) is not None:
            return self.note_operation(stack)
        return None

    def attribute(self, owner: Any, name: str) -> Any:
        """`owner.name`."""
        owner = resolved(owner)
        if (frame := frames.as_frame_value(owner)) is not None:
            return Method(frame, name) if name in frames.METHODS else frame.attribute(name)
        if isinstance(owner, LiftedImages):
            return owner.mode() if name == "mode" else Method(owner, name)
        if is_h5py(owner, "Dataset") and name in ("shape", "dtype"):
            return getattr(owner, name)
        if isinstance(owner, Stack) and name == "T":
            return self.apply(name, operator.attrgetter(name), [owner], {})
        if _is_users_object(owner):
            found = attributes.look_up(owner, name)
            if isinstance(found, attributes.Property):
                return UserCall(found.getter, [owner])
            return self.note_existing(found)
        is_record = isinstance(owner, Each) and not purity.is_inert(owner.items[0])
        if name in purity.ATTRIBUTES and not is_record:
            return self.row_by_row(operator.attrgetter(name), owner)
        return Method(owner, name)

    def field_of_records(self, records: Any, name: str) -> Each:
        """`record.name`, where each row has a record such as a dataclass or a named tuple."""
        if not isinstance(records, Each):
            raise NoFastPath(f"it uses the attribute {name}")
        fields = [attributes.look_up(record, name) for record in records.items]
        if attributes.Property in set(map(type, fields)):
            raise NoFastPath(f"it uses the property {name} of each row's object")
        self.trace.add(trace.ROW_BY_ROW_ON_ARRAYS)
        return Each(fields, records.is_copy)

    def apply(
        self,
        name: str,
        function: Callable[..., Any],
        args: list[Any],
        keywords: dict[str, Any],
        trusts_first: bool = False,
    ) -> Any:
        """Call a pure function, which `array_rules` may know by its `name`."""
        args = list(map(resolved, args))
        options = [*args[1:], *keywords.values()]
        stack = args[0] if args else None
        if isinstance(stack, Stack) and not varies(options) and purity.are_inert(options):
            call = array_rules.RowCall(
                name, lambda row: function(row, *args[1:], **keywords), options
            )
            if (found := array_rules.converted(call, stack, self.is_relaid)) is not None:
                self.is_relaid |= not stack.array.flags.c_contiguous
                return self.note_operation(found)

        def call_with_keywords(*values: Any) -> Any:
            named = dict(zip(keywords, values[len(args) :], strict=True))
            return function(*values[: len(args)], **named)

        self.require_users_layout(name)
        per_row = call_with_keywords if keywords else function
        return self.row_by_row(per_row, *args, *keywords.values(), trusts_first=trusts_first)


def _is_users_object(value: object) -> bool:
    """Whether a value's attributes can be looked up, as can those of modules and classes."""
    if isinstance(value, Varying) or type(value) in CONTAINERS or is_h5py(value, "File"):
        return False
    return type(value) is type or not purity.is_inert(value)


def _shares_nothing(row: object) -> bool:
    if isinstance(row, np.ndarray):
        return row.base is None
    if isinstance(row, torch.Tensor):  # a stack's memory is NumPy's, which torch cannot resize
        return row.untyped_storage().resizable()
    return is_immutable(row)
