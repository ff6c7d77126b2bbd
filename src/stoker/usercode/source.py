"""Finds a function's syntax tree, and proves that it is the source of the code that runs."""

import __future__

import ast
import functools
import linecache
import types
import warnings
from dataclasses import dataclass
from typing import TypeGuard

from stoker.usercode.bytecode import codes_in
from stoker.usercode.libraries import is_library, module_of

Definition = ast.FunctionDef | ast.Lambda
# The libraries whose functions are read too, since users' classes extend or wrap theirs.
_FOLLOWED = ("torchvision.datasets.", "torch.utils.data.dataset")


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


@functools.lru_cache(64)
def rewritten(source: SourceCode, transformer: type[ast.NodeTransformer]) -> types.CodeType:
    """Return a function's code after a change to a private copy of its definition."""
    tree = _new_tree(source.text)
    [definition] = [node for node in ast.walk(tree) if _may_define(node, source.code)]
    transformer().visit(definition)
    compiled = _compile(tree, source.code.co_filename, _future_flags(source.code))
    return next(code for code in codes_in(compiled) if _may_define(definition, code))


@functools.lru_cache(256)
def _source_of_code(code: types.CodeType, filename: str) -> SourceCode | None:
    """`filename` is part of the key, since code from different files can be equal."""
    text = "".join(linecache.getlines(filename))
    try:
        tree, codes = _parse(text, filename, _future_flags(code))
    except (SyntaxError, ValueError, RecursionError):
        return None
    except SystemError:  # from Python 3.11, if another thread parses at the same time
        return None
    definitions = [node for node in ast.walk(tree) if _may_define(node, code)]
    if code not in codes or len(definitions) != 1:  # lambdas on one line cannot be told apart
        return None
    return SourceCode(code, definitions[0], text)


@functools.lru_cache(16)
def _parse(text: str, filename: str, flags: int) -> tuple[ast.Module, set[types.CodeType]]:
    """Return the tree of a file, and the code of all functions in it."""
    tree = _new_tree(text)
    return tree, set(codes_in(_compile(tree, filename, flags)))


def _new_tree(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # they were given when the file was imported
        return ast.parse(text)


def _compile(tree: ast.Module, filename: str, flags: int) -> types.CodeType:
    """Compile the whole file, so that closures, `super()` and private names keep their meaning."""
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
