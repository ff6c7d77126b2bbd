"""Finds a function's syntax tree, and proves that it is the source of the code that runs."""

import __future__

import ast
import functools
import linecache
import types
import warnings
from dataclasses import dataclass

from stoker.usercode.bytecode import codes_in
from stoker.usercode.libraries import is_library

Definition = ast.FunctionDef | ast.Lambda
# The libraries whose functions are followed, since users' classes extend or wrap theirs.
_FOLLOWED = ("torchvision.datasets.", "torch.utils.data.dataset")


@dataclass(frozen=True)
class SourceCode:
    """The `text` of a whole file or notebook cell, and the `definition` of one function in it."""

    text: str
    definition: Definition


def source_of(function: object) -> SourceCode | None:
    """Return the source of a function of the user's, or None if it is missing or was edited."""
    if type(function) is not types.FunctionType:
        return None
    module = function.__globals__.get("__name__", "")
    return (
        _source(function.__code__, function.__code__.co_filename)
        if module.startswith(_FOLLOWED) or not is_library(module)
        else None
    )


def rewritten(
    function: types.FunctionType, transformer: ast.NodeTransformer
) -> types.CodeType | None:
    """Return a function's code after a change to its definition, or None if it has no source."""
    if (source := source_of(function)) is None:
        return None
    original, tree = function.__code__, parsed(source.text)
    transformer.visit(definitions_of(original, tree)[0])
    for code in codes_in(compiled(ast.fix_missing_locations(tree), original)):
        if (code.co_name, code.co_firstlineno) == (original.co_name, original.co_firstlineno):
            return code
    return None


@functools.lru_cache(256)
def _source(code: types.CodeType, filename: str) -> SourceCode | None:
    """`filename` is part of the key, since code from different files can be equal."""
    text = "".join(linecache.getlines(filename))
    try:
        tree = parsed(text)
        if code not in codes_in(compiled(tree, code)):
            return None
    except (
        SyntaxError,
        ValueError,
        SystemError,
        RecursionError,
    ):  # SystemError: 3.11, with threads
        return None
    found = definitions_of(code, tree)
    return SourceCode(text, found[0]) if len(found) == 1 else None


def parsed(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # they were given when the file was imported
        return ast.parse(text)


def compiled(tree: ast.Module, like: types.CodeType) -> types.CodeType:
    """Compile the whole file, so that closures, `super()` and private names keep their meaning."""
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        code: types.CodeType = compile(tree, like.co_filename, "exec", flags, dont_inherit=True)
    return code


def definitions_of(code: types.CodeType, tree: ast.Module) -> list[Definition]:
    """Return the definitions with this name and first line. Lambdas may share both."""
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, Definition)
        and getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", []), node][0].lineno == code.co_firstlineno
    ]
