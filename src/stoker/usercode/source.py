"""Finds a function's syntax tree, and proves that it is the source of the code that runs."""

import __future__

import ast
import functools
import linecache
import types
import warnings
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeGuard

from stoker.usercode.bytecode import codes_in
from stoker.usercode.libraries import is_library, module_of

Definition = ast.FunctionDef | ast.Lambda
# The libraries whose functions are read too, since users' classes extend or wrap theirs.
_FOLLOWED = (
    "torch.utils.data.dataset",
    "torchvision.datasets.",
    "torchvision.transforms.transforms",
    "torchvision.transforms.v2._container",
)


@dataclass(frozen=True)
class SourceCode:
    """A function's `code`, its `definition`, and the `text` of its whole file or notebook cell."""

    code: types.CodeType
    definition: Definition
    text: str


def source_of(function: object) -> SourceCode | None:
    """Return the source of a function of the user's, or None if it is missing or was edited."""
    if type(function) is not types.FunctionType:
        return None
    if is_library(module := module_of(function)) and not module.startswith(_FOLLOWED):
        return None
    return _source_of_code(function.__code__, function.__code__.co_filename)


def compile_in_place_of(source: SourceCode, definition: Definition, extra: str) -> types.CodeType:
    """Compile a changed copy of a definition, which may also use the free variable `extra`.

    It is put into a function and a class like those around the original, so that closures,
    `super()` and private names keep their meaning.
    """
    code = source.code
    *outer, _ = code.co_qualname.split(".")
    classes = [a for a, b in pairwise([*outer, ""]) if "<" not in a and b != "<locals>"]
    name = classes[-1] if classes else "_"  # a class of this name renames nothing
    free = [each for each in (*code.co_freevars, extra) if each != "__class__"]
    declaration = "pass" if name in free else f"global {name}"
    tree: Any = ast.parse(f"def _({', '.join(free)}):\n {declaration}\n class {name}: pass")
    is_lambda = isinstance(definition, ast.Lambda)
    tree.body[0].body[1].body = [ast.Expr(definition) if is_lambda else definition]  # type: ignore[arg-type]
    compiled = _compile(ast.fix_missing_locations(tree), code.co_filename, _future_flags(code))
    _module, _function, _class, new, *_ = codes_in(compiled)
    return new.replace(co_qualname=code.co_qualname)


@functools.lru_cache(256)
def _source_of_code(code: types.CodeType, filename: str) -> SourceCode | None:
    """`filename` is part of the key, since code from different files can be equal."""
    text = "".join(linecache.getlines(filename))
    try:
        functions, codes = _parse(text, filename, _future_flags(code))
    except (SyntaxError, ValueError, RecursionError):
        return None
    except SystemError:  # from Python 3.11, if another thread parses at the same time
        return None
    definitions = [node for node in functions if _may_define(node, code)]
    if code not in codes or len(definitions) != 1:  # lambdas on one line cannot be told apart
        return None
    return SourceCode(code, definitions[0], text)


@functools.lru_cache(16)
def _parse(text: str, filename: str, flags: int) -> tuple[list[Definition], set[types.CodeType]]:
    """Return the definitions of all functions in a file, and their code."""
    tree = _new_tree(text)
    functions = [node for node in ast.walk(tree) if isinstance(node, Definition)]
    return functions, set(codes_in(_compile(tree, filename, flags)))


def _new_tree(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # they were given when the file was imported
        return ast.parse(text)


def _compile(tree: ast.Module, filename: str, flags: int) -> types.CodeType:
    with warnings.catch_warnings(action="ignore"):
        code: types.CodeType = compile(tree, filename, "exec", flags, dont_inherit=True)
    return code


def _future_flags(code: types.CodeType) -> int:
    """In a notebook, an earlier cell may have made the import."""
    return code.co_flags & __future__.annotations.compiler_flag


def _may_define(node: ast.AST, code: types.CodeType) -> TypeGuard[Definition]:
    if isinstance(node, ast.Lambda):
        return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
    if isinstance(node, ast.FunctionDef):
        first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return (code.co_name, code.co_firstlineno) == (node.name, first_line)
    return False
