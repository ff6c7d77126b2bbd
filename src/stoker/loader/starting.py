"""Sets up the right kind of pass: over a table, a stream or a foreign dataset."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from stoker.batch import generators
from stoker.batch.collation import collate
from stoker.batch.keys import key_of
from stoker.loader import device, frameworks, pinning, routing
from stoker.loader.bookmark import Progress
from stoker.loader.engine import Engine
from stoker.loader.foreign import ForeignPass, fetch_batch
from stoker.loader.jobs import Recipe
from stoker.loader.mending import Mender
from stoker.loader.pinning import Pinner
from stoker.loader.schedules import (
    TORCH_SAMPLERS,
    Computed,
    Pulled,
    Schedule,
    schedule_for,
    stateful,
)
from stoker.loader.streams import stream_batches
from stoker.loader.tables import TablePass
from stoker.loader.workers import Workers
from stoker.order.sampler import OrderSampler, find_rank
from stoker.storage.crew import Crew

if TYPE_CHECKING:
    from stoker.loader.loader import DataLoader


def start_batches(
    loader: "DataLoader[Any]", progress: Progress, workers: Workers, stack: ExitStack
) -> Iterator[Any]:
    """The batches of a pass. It fills in `progress`, and puts what must be stopped on `stack`."""
    if loader.timeout and not loader.num_workers:
        raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
    if not isinstance(loader.dataset, IterableDataset):
        progress.schedule = _schedule(loader, progress)
        progress.length = progress.schedule.length
    elif loader.num_batches is not None:
        progress.length = loader.num_batches - progress.place.batch

    target = None if loader.device is None else torch.device(loader.device)
    recipe, _ = routing.recipe_for(loader)
    scalings = None
    if recipe is not None and target is not None and target.type != "cpu":
        recipe, scalings = device.deferring(recipe)
    pinner = _pinner(loader, target, recipe)

    if recipe is None:
        batches = _foreign_batches(loader, progress, replace(workers, pinner=pinner), stack)
    else:
        batches = _own_batches(loader, progress, workers, stack, pinner, recipe)
    if progress.schedule is not None and workers.count:
        progress.schedule.pulled(workers.depth)
    if target is not None:
        # A dataset's own state would count a batch that was taken ahead as handed out.
        batches = device.moved(batches, target, scalings, ahead=stateful(loader.dataset) is None)
    if loader._accelerated:
        announced = frameworks.for_accelerate(batches, loader, progress.schedule)
        batches = stack.enter_context(closing(announced))
    return batches


def _schedule(loader: "DataLoader[Any]", progress: Progress) -> Schedule:
    sampler = loader._row_sampler
    epoch, place = progress.epoch, progress.place
    seed = None
    if loader._seed is not None and (progress.seeds_sampler or type(sampler) in TORCH_SAMPLERS):
        seed = int(key_of("sampler", loader._seed, epoch))
    indices = sampler if loader.batch_sampler is None else loader.batch_sampler
    progress.dice.seed = seed
    schedule = schedule_for(indices, sampler, epoch, progress.dice, place, progress.resumed)

    runs_on = isinstance(sampler, OrderSampler) and sampler.num_batches
    if runs_on and place.batch and isinstance(schedule, Computed):
        # If the ranks have changed, this epoch has another length, and the next starts after it.
        progress.start = sampler.start(epoch)
        schedule.order = sampler.order(epoch, place)
        sampler.shift += schedule.share.stop - (sampler.start(1) - sampler.start(0))
    return schedule


def _pinner(
    loader: "DataLoader[Any]", target: torch.device | None, recipe: Recipe | None
) -> Pinner | None:
    to_gpu = target is not None and target.type == "cuda"
    if (loader.pin_memory or to_gpu) and pinning.can_pin():
        index = target.index if target is not None and to_gpu else None
        fields = [recipe.step.schema.fields[name] for name in recipe.wanted] if recipe else []
        plain = loader.collate_fn is collate and all(field.kind != "object" for field in fields)
        return Pinner(torch.accelerator.current_device_index() if index is None else index, plain)
    if loader.pin_memory:
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator is found, then "
            "device pinned memory won't be used.",
            stacklevel=6,
        )
    return None


def _rows_key(loader: "DataLoader[Any]", progress: Progress) -> np.uint64:
    """The key from which each row of the pass gets its own, by its position."""
    rank = 0
    if isinstance(progress.schedule, Pulled):  # its positions are not global, but this rank's
        rank, _ = find_rank(loader.rank, loader.world_size)
    if loader._seed is not None:
        return key_of("rows", loader._seed, progress.epoch, rank)
    epoch = progress.epoch if loader.persistent_workers else 0
    return key_of("rows", progress.dice.base or 0, epoch, rank)


def _own_batches(
    loader: "DataLoader[Any]",
    progress: Progress,
    workers: Workers,
    stack: ExitStack,
    pinner: Pinner | None,
    recipe: Recipe,
) -> Iterator[Any]:
    schedule = progress.schedule
    if schedule is not None:
        schedule.restart()
    if loader._seed is None and progress.dice.base is None:
        progress.dice.base = generators.draw_seed(loader.generator)
        if schedule is not None and workers.count:
            schedule.restart()
    if loader.persistent_workers:
        loader._bookmark.base = progress.dice.base

    key = _rows_key(loader, progress)
    workers = replace(workers, seed=int(key))
    if schedule is None:
        return stream_batches(loader, progress, recipe, workers, stack, pinner, key)
    crew = stack.enter_context(Crew(loader.threads))
    size = getattr(loader.batch_sampler, "batch_size", None)
    is_table = hasattr(loader.dataset, "_step")
    table_pass = TablePass(
        Engine(crew, workers, stack, pinner, loader._told),
        recipe,
        schedule,
        key,
        batch_size=size if isinstance(size, int) and size > 0 else 1,
        by_block=getattr(loader._row_sampler, "shuffle", None) == "block",
        mends=loader.on_error == "replace",
        fallback=None if is_table else partial(fetch_batch, loader),
    )
    return table_pass.batches() if workers.count else _lazily(table_pass)


def _lazily(table_pass: TablePass) -> Iterator[Any]:
    """Without workers, PyTorch first calls the sampler at the first batch."""
    yield from table_pass.batches()


def _foreign_batches(
    loader: "DataLoader[Any]", progress: Progress, workers: Workers, stack: ExitStack
) -> Iterator[Any]:
    key, generator = None, loader.generator
    if loader._seed is not None:
        key = _rows_key(loader, progress)
        generator = torch.Generator().manual_seed(int(key))
    elif progress.dice.base is not None:
        generator = torch.Generator().manual_seed(int(_rows_key(loader, progress)))
    else:  # PyTorch's loader draws the base seed, and a resumed pass need only know not to
        progress.dice.base = 0
        loader._bookmark.base = 0 if loader.persistent_workers else None

    foreign = ForeignPass(loader, workers, stack, generator, key)
    if (schedule := progress.schedule) is not None:
        mender = Mender(schedule.spares, loader._told) if loader.on_error == "replace" else None
        return foreign.mapped(schedule, mender)
    resumes_itself = stateful(loader.dataset) is not None and not workers.processes
    skipped = 0 if resumes_itself else progress.place.batch
    return islice(foreign.iterable(loader._told), skipped, None)
