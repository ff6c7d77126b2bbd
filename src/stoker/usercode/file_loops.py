"""Reads the `__iter__` of a dataset, to see whether workers could each take some of its files."""

import ast
from typing import Any

from stoker.usercode.source import source_of

# Calls that neither drop files from a list nor number them.
_KEEP_ALL_FILES = {"get_worker_info", "list", "tuple", "sorted", "copy", "shuffle"}


def reads_each_file_alone(dataset: Any) -> bool:
    """Whether `__iter__` is a loop over all files that takes nothing from one to the next.

    Otherwise, giving each worker its own files changes the rows: think of labels from `enumerate`,
    or of a counter that skips held-out rows.
    """
    if (source := source_of(type(dataset).__iter__)) is None:
        return False
    match source.definition.body:
        case [*setup, ast.For(ast.Name(), files, body, [])]:
            before, inside = _nodes([*setup, files]), _nodes(body)
        case _:
            return False
    outer = {node.id for node in before if isinstance(node, ast.Name) and _is_assigned(node)}
    attributes = {node.attr for node in before if _is_of_self(node)}
    return not any(map(_may_pick_files, before)) and not any(
        _carries_over(node, outer, attributes) for node in inside
    )


def _nodes(trees: list[Any]) -> list[Any]:
    return [node for tree in trees for node in ast.walk(tree)]


def _is_assigned(node: Any) -> bool:
    return isinstance(node.ctx, ast.Store)


def _is_of_self(node: Any) -> bool:
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"


def _may_pick_files(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)):
            return name not in _KEEP_ALL_FILES
        case ast.Slice(_, upper, step):  # only a worker's share, as in `[worker::workers]`
            return upper is not None or step is None
    return isinstance(node, ast.Call | ast.comprehension)


def _carries_over(node: Any, outer: set[str], attributes: set[str]) -> bool:
    """`outer` are the variables set before the loop, and `attributes` those read there."""
    match node:
        case ast.Name(name) if _is_assigned(node):
            return name in outer
        case ast.Subscript(ast.Name(name)) if _is_assigned(node):
            return name in outer
        case ast.Call(ast.Attribute(ast.Name(name))):  # such as `seen.add(...)`
            return name in outer
        case ast.Attribute(_, name) if _is_of_self(node):
            return _is_assigned(node) or name in attributes
    return isinstance(node, ast.Return | ast.Break)
