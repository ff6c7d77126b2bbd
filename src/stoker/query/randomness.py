"""Finds the generators that a table's code keeps, and seeds them outside Stoker's loader."""

import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from stoker.batch import generators
from stoker.batch.generators import AnyGenerator
from stoker.batch.keys import key_of
from stoker.batch.values import Batch
from stoker.query import plan
from stoker.query.step import Request, Step
from stoker.usercode import local_generators

_generators_by_step: weakref.WeakKeyDictionary[Step, list[AnyGenerator]] = (
    weakref.WeakKeyDictionary()
)


def generators_of(step: Step, *others: Any) -> list[AnyGenerator]:
    """Return the generators that are kept by the user's code up to a step, or by `others`."""
    code = (each.user_code for each in step.walk() if each.user_code is not None)
    return local_generators.reached_by(*code, *others)


def read_outside_loader(step: Step, request: Request) -> Batch:
    """Answer a request that Stoker's loader has not seeded, as in PyTorch's workers or on ranks."""
    if not (step.schema.python and len(request.rows) and _is_one_of_several_processes()):
        return plan.read(step, request)
    if (found := _generators_by_step.get(step)) is None:
        found = _generators_by_step[step] = generators_of(step)
    if not found:
        return plan.read(step, request)
    # torch's generator tells workers and epochs apart, and the rows tell ranks apart.
    row = request.rows[0] if request.keys is None else request.keys[0] ^ np.uint64(request.rows[0])
    with local_generators.seeded(found, int(key_of(generators.draw_seed(), int(row)))):
        return plan.read(step, request)


def _is_one_of_several_processes() -> bool:
    is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_rank or get_worker_info() is not None
