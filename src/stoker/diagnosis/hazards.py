"""Finds the ways in which a remedy could change the data without its first batches showing it."""

import copy
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils import data

from stoker.diagnosis.loaders import is_iterable, reads_a_table
from stoker.loader.loader import DataLoader
from stoker.usercode import local_generators
from stoker.usercode.reach import names_reached_by


def has_own_iter(loader: Any) -> bool:
    """Whether the loader is of a subclass whose `__iter__` a new loader would not run."""
    return type(loader).__iter__ not in (data.DataLoader.__iter__, DataLoader.__iter__)


def keeps_generators(loader: Any) -> bool:
    """Whether worker processes would get copies of a random generator that Stoker does not seed."""
    collate_fn = None if reads_a_table(loader) else loader.collate_fn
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
