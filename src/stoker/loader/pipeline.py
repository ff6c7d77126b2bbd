"""Builds an epoch: from a table, a stream or a plain Dataset, through pinning, to a device."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from stoker.batch import generators
from stoker.batch.collation import collate
from stoker.datasets.known.known_datasets import skips_bad_rows
from stoker.datasets.known.tensor_datasets import holds_only_tensors, snapshot
from stoker.loader import device, pinning, routing
from stoker.loader.bad_rows import BadRowReplacer
from stoker.loader.config import LoaderConfig
from stoker.loader.dataset_workers import DatasetWorker
from stoker.loader.datasets import DatasetEpoch, fetch_batch
from stoker.loader.engine import Engine
from stoker.loader.epoch import EpochState
from stoker.loader.fetching import fetcher_for
from stoker.loader.jobs import Recipe
from stoker.loader.live_datasets import LiveDataset
from stoker.loader.pinning import Pinner
from stoker.loader.streams import stream_batches
from stoker.loader.tables import TableEpoch
from stoker.loader.workers import Workers
from stoker.order.schedules import ComputedSchedule, stateful
from stoker.runtime.threads import ThreadPool
from stoker.table.chain import Chain


@dataclass(frozen=True)
class Pipeline:
    """Connects the stages of one epoch: reading, the user's code, pinning and the device copy.

    `stack` takes what must stop with the epoch. `kept` and `warned` outlive it.
    """

    epoch: EpochState
    stack: ExitStack
    kept: dict[Any, Any]
    warned: set[Any]

    def batches(self) -> Iterator[Any]:
        config = self.epoch.config
        target = None if config.device is None else torch.device(config.device)
        recipe, scalings = routing.route(_at_start(config)).recipe, None
        if recipe is not None and target is not None and target.type != "cpu":
            recipe, scalings = device.defer_scaling(recipe)
        pinner = _pinner(config, target, recipe)
        batches = (
            self._from_dataset(pinner) if recipe is None else self._from_engine(recipe, pinner)
        )
        if self.epoch.schedule is not None and config.num_workers:
            self.epoch.schedule.note_requested(config.batches_ahead)
        if target is None:
            return batches
        # A dataset's own state would count a batch that was taken ahead as handed out.
        return device.move_batches(
            batches, target, scalings, ahead=stateful(config.dataset) is None
        )

    def _workers(self) -> Workers:
        config = self.epoch.config
        return Workers(
            count=config.num_workers,
            method=config.worker_method,
            prefetch=config.prefetch_factor or 2,
            init=config.worker_init_fn,
            context=config.multiprocessing_context,
            timeout=config.timeout,
            kept=self.kept if config.persistent_workers else None,
        )

    def _from_engine(self, recipe: Recipe, pinner: Pinner | None) -> Iterator[Any]:
        """The batches of a table, a stream or a known dataset."""
        epoch, config, schedule = self.epoch, self.epoch.config, self.epoch.schedule
        as_in_pytorch = self._draw_as_pytorch_does()
        key, is_foreign = epoch.rows_key(), not isinstance(config.dataset, Chain)
        generator = (
            as_in_pytorch
            if is_foreign and as_in_pytorch
            else torch.Generator().manual_seed(epoch.workers_seed())
        )
        workers = replace(self._workers(), generator=generator)
        if schedule is None:
            start_engine = partial(
                _start_engine, config, replace(workers, kept=None), pinner, self.warned
            )
            return stream_batches(epoch, recipe, start_engine, self.stack, self.kept)
        size = getattr(config.batch_sampler, "batch_size", None)
        size = schedule.share.size if isinstance(schedule, ComputedSchedule) else size
        engine = _start_engine(config, workers, pinner, self.warned, self.stack)
        if is_foreign and recipe.python and workers.processes:
            engine.whole_jobs = worker = DatasetWorker(config, recipe)
            engine.workers = replace(workers, init=worker.start)
        table_epoch = TableEpoch(
            engine,
            recipe,
            schedule,
            key,
            batch_size=size if isinstance(size, int) and size > 0 else 1,
            by_block=getattr(config.row_sampler, "shuffle", None) == "block",
            replaces_bad_rows=config.on_error == "replace",
            fallback=partial(fetch_batch, config) if is_foreign else None,
            falls_back_on_bad_rows=is_foreign and skips_bad_rows(config.dataset),
            live=LiveDataset.watching(config, pinner) if is_foreign and not workers.count else None,
        )
        return table_epoch.batches() if workers.count else _lazily(table_epoch)

    def _draw_as_pytorch_does(self) -> torch.Generator | None:
        """Starts the sampler and draws the base seed in the same sequence as PyTorch's `iter()`.

        That starts the sampler, draws the seed, and with workers starts the sampler again. If the
        seed is drawn now, it returns a generator that will give it once more.
        """
        config, schedule, seeds = self.epoch.config, self.epoch.schedule, self.epoch.seeds
        if schedule is not None:
            schedule.restart()
        if config.seed is not None or seeds.base is not None:
            return None
        before = (config.generator or torch.default_generator).clone_state()
        seeds.base = generators.draw_seed(config.generator)
        if schedule is not None and config.num_workers:
            schedule.restart()
        return before

    def _from_dataset(self, pinner: Pinner | None) -> Iterator[Any]:
        """The batches of a dataset that must be read sample by sample."""
        epoch, config, schedule = self.epoch, self.epoch.config, self.epoch.schedule
        key = None if config.seed is None else epoch.rows_key()
        generator = config.generator
        if config.seed is not None or epoch.seeds.base is not None:
            generator = torch.Generator().manual_seed(epoch.workers_seed())
        else:  # PyTorch's loader draws the base seed, and a resumed epoch need only know not to
            epoch.seeds.base = 0
        workers = replace(self._workers(), pinner=pinner)
        reading = DatasetEpoch(
            config, workers, self.stack, generator, key, fetcher_for(config, self.kept)
        )
        if schedule is not None:
            replaces = config.on_error == "replace"
            return reading.mapped(
                schedule,
                BadRowReplacer(schedule.pick_replacements, self.warned) if replaces else None,
            )
        resumes_itself = stateful(config.dataset) is not None and not workers.processes
        return islice(
            reading.iterable(self.warned), 0 if resumes_itself else epoch.start.batch, None
        )


def _at_start(config: LoaderConfig) -> LoaderConfig:
    """What is read ahead comes from the dataset as it is at `iter()`, as for PyTorch's workers."""
    is_read_ahead = config.num_workers or not holds_only_tensors(config.dataset)
    return replace(config, dataset=snapshot(config.dataset)) if is_read_ahead else config


def _start_engine(
    config: LoaderConfig,
    workers: Workers,
    pinner: Pinner | None,
    warned: set[Any],
    stack: ExitStack,
) -> Engine:
    return Engine(stack.enter_context(ThreadPool(config.threads)), workers, stack, pinner, warned)


def _lazily(table_epoch: TableEpoch) -> Iterator[Any]:
    """Delays all work until the first batch, as PyTorch without workers delays its sampler."""
    yield from table_epoch.batches()


def _pinner(
    config: LoaderConfig, target: torch.device | None, recipe: Recipe | None
) -> Pinner | None:
    """Returns a `Pinner` if `pin_memory` or a CUDA device calls for one, and torch can pin."""
    to_gpu = target is not None and target.type == "cuda"
    if (config.pin_memory or to_gpu) and pinning.can_pin():
        index = target.index if target is not None and to_gpu else None
        fields = [recipe.step.schema.fields[name] for name in recipe.wanted] if recipe else []
        plain = config.collate_fn is collate and all(field.kind != "object" for field in fields)
        return Pinner(torch.accelerator.current_device_index() if index is None else index, plain)
    if config.pin_memory:
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator is found, then "
            "device pinned memory won't be used.",
            stacklevel=7,
        )
    return None
