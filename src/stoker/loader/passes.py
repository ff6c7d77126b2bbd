"""The iterator of a loader: starts the right kind of pass, counts its batches, and stops it."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice
from time import perf_counter
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch.utils.data import IterableDataset

from stoker.batch import generators
from stoker.batch.keys import key_of
from stoker.loader import device, frameworks, routing
from stoker.loader.bookmark import Progress
from stoker.loader.engine import Engine
from stoker.loader.foreign import ForeignPass, fetch_batch
from stoker.loader.jobs import Failure, Recipe
from stoker.loader.mending import Mender
from stoker.loader.schedules import (
    TORCH_SAMPLERS,
    Computed,
    Pulled,
    own_generator,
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


class Pass(Iterator[Any]):
    """Nothing that works for it refers back to it, so dropping it stops all that work."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self._loader, self._stack = loader, ExitStack()
        self._stop = weakref.finalize(self, self._stack.close)
        self._batches: Iterator[Any] | None = None
        self._broken = False
        self._last = perf_counter()
        self._rows = 0
        self.successor: Pass | None = None
        # With a seed or a state the first batch fixes the epoch, since Lightning sets it late.
        if loader._seed is None and loader._bookmark.saved is None:
            self._start()
            loader._meter.waiting += perf_counter() - self._last
            self._last = perf_counter()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a loader's iterator cannot be pickled: use state_dict()")

    def __next__(self) -> Any:
        if self.successor is not None:
            return next(self.successor)
        if self._broken:
            raise RuntimeError("this iterator was interrupted. Call iter(loader) for a new one.")
        began, meter = perf_counter(), self._loader._meter
        try:
            batch = next(self._batches or self._start())
        except StopIteration:
            self._end()
            raise
        except BaseException:
            self._broken = True
            self.close()
            raise
        progress, clock = self._progress, self._loader._bookmark.clock
        progress.handed += 1
        if clock.current is not progress:
            clock.current, clock.epoch = progress, clock.epoch + (clock.epoch == progress.epoch)
        rows = progress.handed * (self._loader.batch_size or 1)
        if (schedule := progress.schedule) is not None:
            schedule.pulled(progress.handed + self._depth)
            rows = schedule.rows(progress.handed)
        now = perf_counter()
        meter.batches, meter.rows, self._rows = (
            meter.batches + 1,
            meter.rows + rows - self._rows,
            rows,
        )
        meter.working, meter.waiting, self._last = (
            meter.working + began - self._last,
            meter.waiting + now - began,
            now,
        )
        if isinstance(batch, Failure):
            try:
                raise batch.error
            finally:
                del batch, self  # the traceback must not keep this iterator's threads alive
        return batch

    def close(self) -> None:
        self._batches = iter(())
        self._stop()

    def _end(self) -> None:
        progress = self._progress
        if not progress.ended and progress.schedule is not None:
            progress.schedule.pulled(progress.handed + 1 + self._depth)
        progress.ended = True
        self.close()

    def _start(self) -> Iterator[Any]:
        loader = self._loader
        self._progress = progress = loader._bookmark.begin(loader)
        workers = loader._workers()
        self._depth = workers.depth
        if loader.timeout and not loader.num_workers:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        if not isinstance(loader.dataset, IterableDataset):
            progress.schedule = _schedule(loader, progress)
            progress.length = progress.schedule.length
        elif loader.num_batches is not None:
            progress.length = loader.num_batches - progress.place.batch
        target = None if loader.device is None else torch.device(loader.device)
        recipe, scalings = routing.recipe_for(loader)[0], None
        if recipe is not None and target is not None and target.type != "cpu":
            recipe, scalings = device.deferring(recipe)
        pin = device.can_pin() and (
            loader.pin_memory or (target is not None and target.type == "cuda")
        )
        if loader.pin_memory and not pin:
            warnings.warn(
                "'pin_memory' argument is set as true but no accelerator is found, then "
                "device pinned memory won't be used.",
                stacklevel=4,
            )
        if recipe is None:
            batches = _foreign(loader, progress, workers, self._stack, pin)
        else:
            batches = _ours(loader, progress, workers, self._stack, pin, recipe)
        if (
            progress.schedule is not None
            and workers.count
            and not isinstance(progress.schedule, Pulled)
        ):
            progress.schedule.pulled(self._depth)
        if target is not None:
            batches = device.moved(batches, target, scalings)
        if loader._accelerated:
            batches = self._stack.enter_context(
                closing(frameworks.for_accelerate(batches, loader, _remainder(progress)))
            )
        self._batches = batches
        return batches


def _schedule(loader: "DataLoader[Any]", progress: Progress) -> Computed | Pulled:
    sampler, place = loader._heart, progress.place
    if (
        loader._seed is not None
        and type(sampler) in TORCH_SAMPLERS
        and own_generator(sampler) is None
    ):
        progress.dice.order = int(key_of("sampler", loader._seed, progress.epoch))
    indices = sampler if loader.batch_sampler is None else loader.batch_sampler
    schedule = schedule_for(
        indices, sampler, progress.epoch, progress.dice, place, progress.resumed
    )
    if (
        isinstance(sampler, OrderSampler)
        and sampler.num_batches
        and isinstance(schedule, Computed)
        and place.batch
    ):
        # If the ranks have changed, this epoch has another length, and the next starts after it.
        progress.start = sampler.start(progress.epoch)
        schedule.order = sampler.order(progress.epoch, place)
        sampler.shift += schedule.share.stop - (sampler.start(1) - sampler.start(0))
    return schedule


def _key(loader: "DataLoader[Any]", progress: Progress) -> Any:
    """Positions are global where the order is computed. A sampler's are each rank's own."""
    rank = (
        find_rank(loader.rank, loader.world_size)[0] if isinstance(progress.schedule, Pulled) else 0
    )
    if loader._seed is not None:
        return key_of("rows", loader._seed, progress.epoch, rank)
    return key_of(
        "rows", progress.dice.base or 0, progress.epoch if loader.persistent_workers else 0, rank
    )


def _ours(
    loader: "DataLoader[Any]",
    progress: Progress,
    workers: Workers,
    stack: ExitStack,
    pin: bool,
    recipe: Recipe,
) -> Iterator[Any]:
    schedule, bookmark = progress.schedule, loader._bookmark
    if schedule is not None:
        schedule.restart()
    if loader._seed is None and progress.dice.base is None:
        progress.dice.base = generators.draw_seed(loader.generator)
        if schedule is not None and workers.count:
            schedule.restart()
    if loader.persistent_workers:
        bookmark.base = progress.dice.base
    key = _key(loader, progress)
    workers = replace(workers, seed=int(key))
    if schedule is None:
        return stream_batches(loader, progress, recipe, workers, stack, pin, key)
    engine = Engine(stack.enter_context(Crew(loader.threads)), workers, stack, pin, loader._told)
    known = not hasattr(loader.dataset, "_step")
    size = getattr(loader.batch_sampler, "batch_size", None)
    table_pass = TablePass(
        *(engine, recipe, schedule, key, size if isinstance(size, int) and size > 0 else 1),
        by_block=getattr(loader._heart, "shuffle", None) == "block",
        mends=loader.on_error == "replace",
        fallback=partial(fetch_batch, loader) if known else None,
    )
    return table_pass.batches() if workers.count else _lazily(table_pass)


def _lazily(table_pass: TablePass) -> Iterator[Any]:
    """Without workers, PyTorch first calls the sampler at the first batch."""
    yield from table_pass.batches()


def _foreign(
    loader: "DataLoader[Any]", progress: Progress, workers: Workers, stack: ExitStack, pin: bool
) -> Iterator[Any]:
    generator, key = loader.generator, None if loader._seed is None else _key(loader, progress)
    if key is not None or progress.dice.base is not None:
        generator = torch.Generator().manual_seed(int(_key(loader, progress)))
    else:  # PyTorch's loader draws it, and a resumed pass need only know not to
        progress.dice.base = 0
        loader._bookmark.base = 0 if loader.persistent_workers else None
    foreign = ForeignPass(loader, workers, stack, generator, pin, key)
    if progress.schedule is not None:
        mender = (
            Mender(progress.schedule.spares, loader._told) if loader.on_error == "replace" else None
        )
        return foreign.mapped(progress.schedule, mender)
    resumes_itself = stateful(loader.dataset) is not None and not workers.count
    return islice(
        foreign.iterable(loader._told), 0 if resumes_itself else progress.place.batch, None
    )


def _remainder(progress: Progress) -> int:
    """The rows of the last global batch, if it is padded."""
    if not isinstance(progress.schedule, Computed) or progress.schedule.share.tail != "equal":
        return -1
    share = progress.schedule.share
    return (share.stop - share.start) % (share.size * share.world)
