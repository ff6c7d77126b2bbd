"""Finds the ways in which a remedy could change the data without its first batches showing it."""

import ast
import copy
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils import data

from stoker.diagnosis.loaders import is_iterable, is_ours
from stoker.loader.loader import DataLoader
from stoker.usercode import local_generators
from stoker.usercode.reach import names_reached_by
from stoker.usercode.source import source_of

# Calls that neither drop files from a list nor number them.
_KEEP_ALL_FILES = {"get_worker_info", "list", "tuple", "sorted", "copy", "shuffle"}


def has_own_iter(loader: Any) -> bool:
    """Whether the loader is of a subclass whose `__iter__` a new loader would not run."""
    return type(loader).__iter__ not in (data.DataLoader.__iter__, DataLoader.__iter__)


def keeps_generators(loader: Any) -> bool:
    """Whether worker processes would get copies of a random generator that Stoker does not seed."""
    collate_fn = None if is_ours(loader) else loader.collate_fn
    return bool(local_generators.reached_by(loader.dataset, collate_fn))


def may_seed_its_workers(loader: Any) -> bool:
    if loader.worker_init_fn is not None:
        return True
    return "get_worker_info" in names_reached_by(loader.dataset, loader.collate_fn)


def processes_would_repeat_draws(loader: Any) -> bool:
    """Whether copies of the dataset's generators would draw alike, on workers or in each epoch.

    A `worker_init_fn` often seeds only the global generators. So two workers load the same rows in
    two epochs, and each generator that this moves on must end up in four states.
    """
    if not keeps_generators(loader):
        return False
    if not may_seed_its_workers(loader):
        return True
    trial = data.DataLoader(
        loader.dataset,
        num_workers=2,
        worker_init_fn=loader.worker_init_fn,
        collate_fn=partial(_next_draws, loader.collate_fn),
        generator=torch.Generator().manual_seed(0),
        **_one_batch_twice(loader),
    )
    unused = _draws_of(loader.dataset, loader.collate_fn)
    found = [draws - unused for _ in range(2) for draws in islice(trial, 2)]
    return not all(found) or len(set().union(*found)) < sum(map(len, found))


def _one_batch_twice(loader: Any) -> dict[str, Any]:
    """The options by which each of two workers loads the first batch."""
    if is_iterable(loader):
        return {"batch_size": loader.batch_size}
    if loader.batch_sampler:
        return {"batch_sampler": [next(iter(loader.batch_sampler))] * 2}
    return {"batch_size": None, "sampler": [next(iter(loader.sampler))] * 2}


def _next_draws(collate_fn: Any, samples: Any) -> set[int]:
    collate_fn(samples)
    return _draws_of(getattr(data.get_worker_info(), "dataset", None), collate_fn)


def _draws_of(*code: Any) -> set[int]:
    """The draw that each generator which the code can reach would make next."""
    copies = map(copy.deepcopy, local_generators.reached_by(*code))
    return set(map(local_generators.next_draw, copies))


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
