"""Walks the bytecode of functions, and hides how it differs between versions of Python."""

import builtins
import dis
import functools
import re
import types
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal

MISSING: Any = object()  # the value of a variable that has none yet

Scope = Literal["global", "closure", "local", "computed"]

# Instructions that some versions spell in another way. From 3.13, one may stand for two.
_SPELLINGS = {
    "EXTENDED_ARG": [],
    "LOAD_METHOD": ["LOAD_ATTR"],
    "LOAD_SMALL_INT": ["LOAD_CONST"],
    "RETURN_CONST": ["LOAD_CONST"],
    "LOAD_FAST_BORROW": ["LOAD_FAST"],
    "LOAD_FAST_CHECK": ["LOAD_FAST"],
    "LOAD_FAST_LOAD_FAST": ["LOAD_FAST", "LOAD_FAST"],
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ["LOAD_FAST", "LOAD_FAST"],
    "STORE_FAST_LOAD_FAST": ["STORE_FAST", "LOAD_FAST"],
}
_MAKES_NO_VALUE = re.compile(
    r"(POP|JUMP|RETURN|RAISE|DELETE|STORE(?!_FAST_LOAD))\w*|NOP|NOT_TAKEN|RESUME|RERAISE"
)


@dataclass(frozen=True)
class Instruction:
    """An `operation` such as "LOAD_ATTR", and the name or constant that is its `argument`."""

    operation: str
    argument: Any
    is_jump_target: bool


@dataclass(frozen=True)
class Load:
    """A variable that code loads and the attributes that it then takes, as in `np.linalg.norm`.

    In `f(x).shape`, the attribute is taken from a computed value, which has no name.
    """

    scope: Scope
    name: str
    attributes: tuple[str, ...] = ()


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def names_in(code: types.CodeType) -> list[str]:
    """Return the globals, attributes and imports that code names."""
    return [name for inner in codes_in(code) for name in inner.co_names]


def instructions_in(code: types.CodeType) -> Iterator[Instruction]:
    """Yield the instructions of a function, and then those of the code inside it.

    An operator that works in place, such as `+=`, has the operation "IN_PLACE_OP".
    """
    for inner in codes_in(code):
        for found in dis.get_instructions(inner):
            operations = _SPELLINGS.get(found.opname, [found.opname])
            if found.opname == "BINARY_OP" and found.argrepr.endswith("="):
                operations = ["IN_PLACE_OP"]
            arguments = found.argval if len(operations) > 1 else [found.argval]
            for operation, argument in zip(operations, arguments, strict=False):
                yield Instruction(operation, argument, found.is_jump_target)


@functools.lru_cache(4096)
def loads_in(code: types.CodeType) -> tuple[Load, ...]:
    """Return every variable and attribute that code loads."""
    loads: list[Load] = []
    follows_load = False
    for instruction in instructions_in(code):
        scope = _scope_of(instruction, code)
        if scope is not None:
            loads.append(Load(scope, instruction.argument))
        elif instruction.operation == "LOAD_ATTR":
            # In `(a if c else b).name`, the attribute is not only that of `b`.
            if not follows_load or instruction.is_jump_target:
                loads.append(Load("computed", ""))
            loads[-1] = replace(loads[-1], attributes=(*loads[-1].attributes, instruction.argument))
        follows_load = scope is not None or instruction.operation == "LOAD_ATTR"
    return tuple(dict.fromkeys(loads))


def _scope_of(instruction: Instruction, code: types.CodeType) -> Scope | None:
    if re.fullmatch(r"LOAD_\w*(GLOBALS?|NAME)", instruction.operation):
        return "global"
    if re.fullmatch(r"LOAD_\w*DEREF", instruction.operation):
        return "closure" if instruction.argument in code.co_freevars else "local"
    return "local" if instruction.operation == "LOAD_FAST" else None


def outer_loads(function: types.FunctionType) -> list[Load]:
    """Return the loads of a function's globals, builtins and closure."""
    return [load for load in loads_in(function.__code__) if load.scope in ("global", "closure")]


def value_of(load: Load, function: types.FunctionType) -> Any:
    """Return what the variable of one of a function's `outer_loads` holds now, or `MISSING`."""
    if load.scope == "global":
        return function.__globals__.get(load.name, vars(builtins).get(load.name, MISSING))
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    with suppress(ValueError):
        return cells[load.name].cell_contents
    return MISSING


def through_modules(value: Any, attributes: tuple[str, ...]) -> Any:
    """Take attributes for as long as they are a module's, so `np.pi.real` gives `np.pi`."""
    for name in attributes:
        if type(value) is not types.ModuleType:
            break
        value = vars(value).get(name, MISSING)
    return value


def assigns_outer_variables(code: types.CodeType) -> bool:
    """Whether code assigns or deletes a variable that it declares `global` or `nonlocal`."""
    return any(
        each.operation in ("STORE_GLOBAL", "DELETE_GLOBAL")
        or (each.operation in ("STORE_DEREF", "DELETE_DEREF") and each.argument in code.co_freevars)
        for each in instructions_in(code)
    )


def operations_in(code: types.CodeType) -> set[str]:
    return {instruction.operation for instruction in instructions_in(code)}


def imports_in(code: types.CodeType) -> set[str]:
    return {each.argument for each in instructions_in(code) if each.operation == "IMPORT_NAME"}


def keywords_in(code: types.CodeType) -> set[str]:
    """Return the keywords of the calls in code, among other strings that stand in tuples."""
    tuples = [each for inner in codes_in(code) for each in inner.co_consts if type(each) is tuple]
    return {item for each in tuples for item in each if type(item) is str}


def literals_in(code: types.CodeType) -> set[str]:
    """Return the `repr` of each number, string and comparison that is written in code.

    Saved states hold a checksum of these, so all versions of Python must give what 3.11 does.
    That leaves out whatever 3.11 packs into a constant tuple.
    """
    values: list[Any] = []
    for inner in codes_in(code):
        for each in _as_in_311(inner):
            if (each.opname, each.argval) == ("STORE_NAME", "__firstlineno__"):
                values.pop()  # from 3.13, a class notes its line
            elif _is_constant(each) or each.opname == "COMPARE_OP":
                values += _unsliced(each.argval)
    return {repr(value) for value in values if type(value) in (int, float, str)}


def _unsliced(value: Any) -> list[Any]:
    """Take an index such as `1:5` or `:5, 0` apart, which is one constant from 3.14."""
    if type(value) is tuple and slice in map(type, value):
        return [part for each in value for part in _unsliced(each)]
    return [value.start, value.stop, value.step] if type(value) is slice else [value]


def _is_constant(instruction: dis.Instruction) -> bool:
    return _SPELLINGS.get(instruction.opname, [instruction.opname]) == ["LOAD_CONST"]


def _as_in_311(code: types.CodeType) -> list[dis.Instruction]:
    """Return the instructions of this code alone, without the constants that 3.14 has added."""
    found = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    if "BUILD_CONST_KEY_MAP" in dis.opmap:
        return found
    if code.co_name != "__annotate__":
        packed = {*_constant_keys(found), *_constants_assigned_together(found)}
        return [each for each in found if each.offset not in packed]
    # A function's annotations, after a check of the format. They were a tuple of names and values.
    found = found[[each.opname for each in found].index("RAISE_VARARGS") + 1 :]
    return [] if all(map(_is_constant, found[:-2])) else found


def _constant_keys(instructions: list[dis.Instruction]) -> Iterator[int]:
    """Yield the offsets of the keys of each dict that has several, if all of them are constants."""
    depth = 0
    depths: dict[int, int] = {}  # of the stack, at the targets of jumps
    makers: dict[int, dis.Instruction] = {}  # of the value that lies at each depth
    for each in instructions:
        depth = depths.get(each.offset, depth)
        if each.opcode in dis.hasjrel:
            depths[each.argval] = depth + dis.stack_effect(each.opcode, each.arg, jump=True)
        if each.opname == "BUILD_MAP" and each.argval > 1:
            keys = [makers.get(depth - 1 - 2 * number, each) for number in range(each.argval)]
            # In `"a" if c else "b"`, the first branch jumps to just behind the second.
            if all(_is_constant(key) and key.offset + 2 not in depths for key in keys):
                yield from (key.offset for key in keys)
        depth += dis.stack_effect(each.opcode, each.arg, jump=False)
        if not _MAKES_NO_VALUE.fullmatch(each.opname):
            makers[depth] = each


def _constants_assigned_together(instructions: list[dis.Instruction]) -> Iterator[int]:
    """Yield the offsets of the values in statements like `a, b = 0, 1`."""
    runs = [list(run) for _, run in groupby(instructions, _is_constant)]
    for before, run, after in zip(runs, runs[1:], runs[2:], strict=False):
        if len(run) > 1 and _is_constant(run[0]) and _MAKES_NO_VALUE.fullmatch(before[-1].opname):
            if after[0].opname.startswith(("SWAP", "STORE_FAST")):
                yield from (each.offset for each in run)


def attributes_set_to_argument(method: types.CodeType) -> list[str]:
    """Return each `name` for which a method has `self.name = x`, with its first argument `x`."""
    if len(method.co_varnames) < 2:
        return []
    owner, argument = method.co_varnames[:2]
    steps = [(each.operation, each.argument) for each in instructions_in(method)]
    return [
        name
        for first, second, (operation, name) in zip(steps, steps[1:], steps[2:], strict=False)
        if (first, second, operation)
        == (("LOAD_FAST", argument), ("LOAD_FAST", owner), "STORE_ATTR")
    ]
