"""Reads the pickle that `torch.save` writes as plain data. Nothing in it is imported or called."""

import pickletools
from typing import Any, NamedTuple

from stoker.errors import NoFastPath
from stoker.formats.arrays.pt import numpy_values

_STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_NUMBERS = {"BININT1": "u1", "BININT2": "<u2", "BININT": "<i4", "BINFLOAT": ">f8"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class Number(NamedTuple):
    """A number, with where and how the pickle stores it."""

    value: int | float
    offset: int
    dtype: str


class Tensor(NamedTuple):
    """Where a tensor's data is. `offset` and `strides` count items of the storage named `key`."""

    key: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Name(NamedTuple):
    """A global that the pickle refers to, as "module name". It is never imported."""

    text: str


def describe(data: bytes) -> Any:
    """The saved object, with a `Tensor` for each tensor and a `Number` for most numbers."""
    try:
        return _run(data)
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        MemoryError,
        RecursionError,
    ) as error:
        raise NoFastPath from error


def _run(data: bytes) -> Any:
    """Interpret the pickle opcodes that plain data and tensors need."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
        """So many items, or all since the last mark."""
        start = marks.pop() if count is None else range(len(stack))[-count]
        items, stack[start:] = stack[start:], []
        return items

    argument: Any
    for opcode, argument, at in pickletools.genops(data):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "BININT1" | "BININT2" | "BININT" | "BINFLOAT":
                # The value's bytes follow the one byte of its opcode.
                stack.append(Number(argument, (at or 0) + 1, _NUMBERS[name]))
            case (
                "BINUNICODE"
                | "SHORT_BINUNICODE"
                | "LONG1"
                | "BINBYTES"
                | "SHORT_BINBYTES"
                | "BYTEARRAY8"
            ):
                stack.append(argument)
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_CONSTANTS[name])
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if name == "EMPTY_LIST" else {})
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop(int(name[5]) if name[5:] else None)))
            case "APPEND" | "APPENDS":
                items = pop(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop(2 if name == "SETITEM" else None)
                stack[-1].update(zip(map(_plain, items[::2]), items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_Name(argument or " ".join(pop(2))))
            case "BINPERSID":
                stack[-1] = list(stack[-1])  # "storage", its class, its key, its device, its length
            case "REDUCE":
                stack.append(_call(*pop(2)))
            case "BUILD":
                [state] = pop(1)
                numpy_values.set_state(stack[-1], _plain_numbers(state))
            case "READONLY_BUFFER":
                pass
            case _:
                raise NoFastPath
    [result] = stack
    return result


def _plain(item: Any) -> Any:
    item = item.value if isinstance(item, Number) else item
    if not isinstance(item, str | int):
        raise NoFastPath
    return item


def _plain_numbers(item: Any) -> Any:
    """Replace each `Number` in nested tuples by its value."""
    if isinstance(item, Number):
        return item.value
    return tuple(map(_plain_numbers, item)) if type(item) is tuple else item


def _call(function: _Name, arguments: tuple[Any, ...]) -> Any:
    """Return what a call in the pickle would build, for the few functions that are known."""
    if function.text == "collections OrderedDict" and not arguments:
        return {}
    if function.text == "torch._utils _rebuild_parameter" and isinstance(arguments[0], Tensor):
        return arguments[0]
    # A further argument would hold the `conj` and `neg` flags, which change the values.
    if function.text == "torch._utils _rebuild_tensor_v2" and len(arguments) == 6:
        return _tensor(*arguments[:4])
    return numpy_values.call(function.text, _plain_numbers(arguments))


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any) -> Tensor:
    tag, kind, key, _, _ = storage
    dtype = _STORAGES[kind.text.removeprefix("torch ").removesuffix("Storage")]
    offset, shape, strides = _plain(offset), tuple(map(_plain, shape)), tuple(map(_plain, strides))
    in_range = all(0 <= number < 2**48 for number in (offset, *shape, *strides))
    if tag != "storage" or len(shape) != len(strides) or not in_range:
        raise NoFastPath
    return Tensor(_plain(key), dtype, offset, shape, strides)
