"""The rows of one pass: computed where the order is known, else pulled from a sampler."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, repeat, takewhile
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from stoker.arrays import Ints
from stoker.loader.dice import Dice, to_text
from stoker.order import orders
from stoker.order.sampler import OrderSampler, Place
from stoker.order.share import Share, Tail

TORCH_SAMPLERS = (
    SequentialSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    DistributedSampler,
)


@dataclass(frozen=True)
class Draw:
    """Batches of `size` rows end to end; or with no size, a list of what a sampler gave."""

    rows: Any
    positions: Ints
    size: int | None = None


class Computed:
    """A schedule whose order is known. As with a sampler, it is drawn at the first batch."""

    far = True  # whether it may be read further ahead than PyTorch would

    def __init__(self, share: Share, make_order: Callable[[], orders.Order], place: Place) -> None:
        self.share, self._make_order, self._place = share, make_order, place
        self.length: int | None = share.steps
        self._next = 0
        # What the sampler would draw on running out, from a given generator or else its own.
        self.last_draw: Callable[[torch.Generator | None], object] | None = None

    @cached_property
    def order(self) -> orders.Order:
        return self._make_order()

    def restart(self) -> None:
        pass

    def take(self, count: int) -> Draw | None:
        order, positions = self.order, self.share.positions(self._next, count)
        self._next += count
        return Draw(order(positions), positions, self.share.size) if len(positions) else None

    def pulled(self, count: int) -> None:
        """PyTorch's loader would by now have asked its sampler for so many batches."""
        if self.last_draw and count > (self.share.stop - self.share.start) // self.share.size:
            draw, self.last_draw = self.last_draw, None
            draw(None)

    def place(self, handed: int) -> dict[str, Any]:
        return {"batch": self._place.batch + handed, "position": self.share.after(handed)}

    def rows(self, handed: int) -> int:
        return min(handed * self.share.size, self.share.rows)

    def spares(self, draws: Any) -> Ints | None:
        """Rows of this epoch, one for each uniform number."""
        return self.order((draws * self.share.stop).astype(np.int64))


class Pulled:
    """A schedule that iterates over a sampler, at the moments when PyTorch would."""

    last_draw = None

    def __init__(self, indices: Any, sampler: Any, dice: Dice, place: Place, resumed: bool) -> None:
        """`indices` is the batch sampler or the sampler, and `sampler` the one of single rows."""
        self._indices, self._dice, self._place = indices, dice, place
        self._generator = own_generator(sampler)
        stock = type(sampler) in TORCH_SAMPLERS and _is_plainly_batched(indices, sampler)
        self.far = stock and not (type(sampler) is RandomSampler and self._generator)
        self.stateful = stateful(indices, sampler)
        self._skip = place.batch if resumed and self.stateful is None else 0
        self._iterator: Iterator[Any] | None = None
        self._begun = False
        self._replays = dice.order is not None
        self._private = dice.private_generator()
        self._drawn: dict[int, torch.Tensor] = {}  # its state after each batch in flight
        self._draws_as_it_goes = dice.sampler is not None
        self._position = place.position
        # For each batch in flight: its number, the position after it, and the sampler's state.
        self._marks = deque([(0, place.position, self._snapshot())])
        try:
            self.length: int | None = len(indices) - place.batch
        except (TypeError, NotImplementedError, OverflowError):
            self.length = None

    def restart(self) -> None:
        """PyTorch calls `iter` on the sampler once, or twice with workers."""
        if self._replays:
            return
        self._private, self._dice.order = self._dice.private_generator(), None
        with self._private, self._dice.sampling(self._generator):
            self._iterator = self._begin()
        self._begun = self._dice.order is not None  # it draws in `__iter__`, and that is noted

    def take(self, count: int) -> Draw | None:
        with self._private, nullcontext() if self._begun else self._dice.sampling(self._generator):
            self._begun = True
            if self._iterator is None:
                self._iterator = self._begin()
            deque(islice(self._iterator, self._skip), 0)
            self._skip = 0
            found, start = [], self._position
            for index in islice(self._iterator, count):
                found.append(index)
                sized = isinstance(index, list | tuple) or bool(getattr(index, "ndim", 0))
                self._position += len(index) if sized else 1
                self._marks.append((self._marks[-1][0] + 1, self._position, self._snapshot()))
                self._note_draws(self._marks[-1][0])
        return Draw(found, np.array([start])) if found else None

    def pulled(self, count: int) -> None:
        pass

    def finish(self) -> None:
        """Let a sampler that has state run to its end, where it gets ready for the next epoch."""
        if self.stateful is not None and self._iterator is not None:
            with self._private:
                self._iterator = iter([*islice(self._iterator, 1 << 16)])

    def place(self, handed: int) -> dict[str, Any]:
        _, position, state = self._mark(handed)
        place: dict[str, Any] = {"batch": self._place.batch + handed, "position": position}
        if self._draws_as_it_goes:
            drawn = to_text(self._drawn[handed]) if handed in self._drawn else self._dice.sampler
            place["sampler_draws"] = drawn
        return place if self.stateful is None else place | {"sampler": state}

    def rows(self, handed: int) -> int:
        return self._mark(handed)[1] - self._place.position

    def spares(self, draws: Any) -> Ints | None:
        return None

    def _begin(self) -> Iterator[Any]:
        """Only `next` may be called on it: `iter` restarts a sampler that is its own iterator."""
        iterator, end = iter(self._indices), object()
        return takewhile(lambda index: index is not end, map(next, repeat(iterator), repeat(end)))

    def _mark(self, handed: int) -> tuple[int, int, Any]:
        """The mark after so many batches. Earlier ones are forgotten."""
        while len(self._marks) > 1 and self._marks[0][0] < handed:
            self._drawn.pop(self._marks.popleft()[0], None)
        return self._marks[0]

    def _note_draws(self, number: int) -> None:
        """A sampler with a state does not replay its batches, and so not their draws either.

        One that shuffles at its start needs the seeded generator again. One that draws for later
        batches too needs the generator as it was.
        """
        if self.stateful is not None and self._dice.seed is not None:
            self._drawn[number] = state = torch.get_rng_state()
            self._draws_as_it_goes |= not torch.equal(state, self._drawn.get(number - 1, state))

    def _snapshot(self) -> Any:
        return None if self.stateful is None else copy.deepcopy(self.stateful.state_dict())


Schedule = Computed | Pulled


def stateful(*things: Any) -> Any:
    """The first that can save and load a state, or None."""
    for thing in things:
        if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
            return thing
    return None


def own_generator(sampler: Any) -> torch.Generator | None:
    generator = getattr(sampler, "generator", None)
    return generator if isinstance(generator, torch.Generator) else None


def is_permutation(sampler: Any) -> bool:
    """Whether it is a `RandomSampler` that gives each row once."""
    return (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    )


def schedule_for(
    indices: Any, sampler: Any, epoch: int, dice: Dice, place: Place, resumed: bool
) -> Schedule:
    if not _is_plainly_batched(indices, sampler):
        return Pulled(indices, sampler, dice, place, resumed)
    size, drop = (1, False) if indices is sampler else (indices.batch_size, indices.drop_last)
    own_order = isinstance(sampler, OrderSampler)
    if own_order and sampler.batch_size == size and sampler.drop_last == drop:
        return Computed(sampler.share(epoch, place), lambda: sampler.order(epoch, place), place)
    if type(sampler) is DistributedSampler:
        return _distributed(sampler, size, drop, place)
    if type(sampler) is not SequentialSampler and not (is_permutation(sampler) and len(sampler)):
        return Pulled(indices, sampler, dice, place, resumed)
    length, generator = len(sampler), own_generator(sampler)
    share = Share(place.position, length, size, tail="drop" if drop else "exact")
    if type(sampler) is SequentialSampler:
        return Computed(share, lambda: orders.sequential, place)
    schedule = Computed(share, lambda: dice.permutation(length, generator).numpy().take, place)
    if generator is not None:  # RandomSampler shuffles once more when it runs out
        schedule.last_draw = lambda copy: torch.randperm(length, generator=copy or generator)
    return schedule


def _is_plainly_batched(indices: Any, sampler: Any) -> bool:
    return indices is sampler or type(indices) is BatchSampler


def _distributed(sampler: Any, size: int, drop: bool, place: Place) -> Computed:
    """Its order is the same for any number of ranks, so a position carries over to another."""
    length, rank, world = len(sampler.dataset), sampler.rank, sampler.num_replicas
    rest = max(length - place.position, 0)
    each = rest // world if sampler.drop_last else -(-rest // world)
    stop = place.position + each * world
    tail: Tail = "drop" if drop else "equal"
    share = Share(place.position, stop, size, rank, world, tail, strided=True)

    def make_order() -> orders.Order:
        if not sampler.shuffle:
            return lambda positions: positions % length
        generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
        rows = torch.randperm(length, generator=generator).numpy()
        return lambda positions: rows[positions % length]

    return Computed(share, make_order, place)
