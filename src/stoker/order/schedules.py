"""Schedules, which supply the batches of indices of one epoch and track how far it has got.

`ComputedSchedule` computes them from a known order, and `SamplerSchedule` iterates over a sampler.
They share one interface. `restart` and `note_requested` tell a schedule when PyTorch's loader would
have called the sampler, so that random generators are used at the same moments as there.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, repeat, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.arrays import Ints
from stoker.order import orders
from stoker.order.sampler import ResumePoint
from stoker.order.seeds import SamplerSeeds, to_text
from stoker.order.share import BatchShare, Share


@dataclass(frozen=True)
class IndexBatches:
    """The indices of some consecutive batches.

    With `cuts`, where each batch starts and the last ends, `rows` is one array, and `positions` has
    each row's position in the epoch. Without, `rows` is a list of whatever a sampler yielded, and
    `positions` has only the position of the first row.
    """

    rows: Any
    positions: Ints
    cuts: list[int] | None = None


@dataclass(frozen=True)
class Samplers:
    """The two samplers of a loader, which may be the same object.

    `outer` is the one that the loader iterates over, usually a batch sampler. `rows` is the one
    that yields single rows.
    """

    outer: Any
    rows: Any

    @property
    def generator(self) -> torch.Generator | None:
        """The row sampler's own generator, if it has one."""
        generator = getattr(self.rows, "generator", None)
        return generator if isinstance(generator, torch.Generator) else None

    @property
    def stateful(self) -> Any:
        """The sampler that can save and load its state, or None."""
        return stateful(self.outer, self.rows)


class _Snapshot(NamedTuple):
    """A sampler's position and state after it has yielded `batches` batches."""

    batches: int
    position: int
    state: Any


class ComputedSchedule:
    """Computes batches from a known order, without iterating over a sampler.

    The order is made when the first batch is taken, which is when a sampler would shuffle.
    """

    known_ahead = True  # whether it may be read further ahead than PyTorch would

    def __init__(
        self, share: Share, make_order: Callable[[], orders.Order], resume: ResumePoint
    ) -> None:
        self.share, self._make_order, self._resume = share, make_order, resume
        self.length: int | None = share.steps
        self._next = 0
        # Makes the draw that the sampler would on running out, from this generator or its own.
        self.final_shuffle: Callable[[torch.Generator | None], object] | None = None

    @cached_property
    def order(self) -> orders.Order:
        return self._make_order()

    def restart(self) -> None:
        """Does nothing, since the samplers that it replaces use no shared generator in `iter`."""

    def take(self, count: int) -> IndexBatches | None:
        """Returns the next `count` batches, or those that are left, or None at the end."""
        order, first = self.order, self._next
        self._next += count
        if not len(positions := self.share.positions(first, count)):
            return None
        return IndexBatches(order(positions), positions, self.share.cuts(first, count))

    def note_requested(self, count: int) -> None:
        """Notes that PyTorch's loader would by now have asked its sampler for `count` batches."""
        if self.final_shuffle and count > (self.share.stop - self.share.start) // self.share.size:
            draw, self.final_shuffle = self.final_shuffle, None
            draw(None)

    def progress(self, delivered: int) -> dict[str, Any]:
        """Returns the entries of a saved state that locate the end of `delivered` batches."""
        return {"batch": self._resume.batch + delivered, "position": self.share.after(delivered)}

    def rows(self, delivered: int) -> int:
        """Returns the number of rows in the first `delivered` batches."""
        return self.share.rows_in(delivered)

    def pick_replacements(self, draws: Any) -> Ints | None:
        """Returns a row of this epoch for each number in [0, 1), to stand in for a bad row."""
        if isinstance(self.share, BatchShare):  # a row of another batch may be too long
            return None
        return self.order((draws * self.share.stop).astype(np.int64))


class SamplerSchedule:
    """Takes batches from a sampler, and calls it at the moments when PyTorch would.

    To resume, it skips the batches already delivered, unless the sampler restores its own state.
    """

    final_shuffle = None

    def __init__(
        self, samplers: Samplers, seeds: SamplerSeeds, resume: ResumePoint, *, known_ahead: bool
    ) -> None:
        self._indices, self._seeds, self._resume = samplers.outer, seeds, resume
        self.known_ahead = known_ahead
        self._generator, self.stateful = samplers.generator, samplers.stateful
        self._skip = resume.batch if self.stateful is None else 0
        self._iterator: Iterator[Any] | None = None
        self._begun = False  # whether the sampler's first draws have been made
        self._replays = seeds.order is not None  # whether those draws come from a saved state
        self._private_generator = seeds.private_generator()
        self._generator_states: dict[int, torch.Tensor] = {}  # for each batch in flight
        self._draws_as_it_goes = seeds.private_state is not None
        self._position = resume.position
        # The sampler runs ahead of the user, so a snapshot is kept for each batch in flight.
        self._snapshots = deque([_Snapshot(0, resume.position, self._copy_state())])
        try:
            self.length: int | None = len(samplers.outer) - resume.batch
        except (TypeError, NotImplementedError, OverflowError):
            self.length = None

    def restart(self) -> None:
        """Calls `iter` on the sampler, which PyTorch does once, or twice with workers."""
        if self._replays:
            return
        self._private_generator, self._seeds.order = self._seeds.private_generator(), None
        with self._private_generator, self._seeds.first_draws(self._generator):
            self._iterator = self._begin()
        self._begun = self._seeds.order is not None  # true if it drew in `__iter__`

    def take(self, count: int) -> IndexBatches | None:
        """Returns the sampler's next `count` items, or those that are left, or None at the end."""
        with (
            self._private_generator,
            nullcontext() if self._begun else self._seeds.first_draws(self._generator),
        ):
            self._begun = True
            if self._iterator is None:
                self._iterator = self._begin()
            deque(islice(self._iterator, self._skip), 0)
            self._skip = 0
            indices, start = [], self._position
            for index in islice(self._iterator, count):
                indices.append(index)
                sized = isinstance(index, list | tuple) or bool(getattr(index, "ndim", 0))
                self._position += len(index) if sized else 1
                number = self._snapshots[-1].batches + 1
                self._snapshots.append(_Snapshot(number, self._position, self._copy_state()))
                self._note_draws(number)
        return IndexBatches(indices, np.array([start])) if indices else None

    def note_requested(self, count: int) -> None:
        """Does nothing, since the sampler makes its own draws."""

    def finish(self) -> None:
        """Runs a stateful sampler to its end, where it gets ready for the next epoch."""
        if self.stateful is not None and self._iterator is not None:
            with self._private_generator:
                # The limit is for a sampler that never ends.
                self._iterator = iter([*islice(self._iterator, 1 << 16)])

    def progress(self, delivered: int) -> dict[str, Any]:
        """Returns the entries of a saved state that locate the end of `delivered` batches."""
        _, position, state = self._snapshot_after(delivered)
        entries: dict[str, Any] = {"batch": self._resume.batch + delivered, "position": position}
        if self._draws_as_it_goes:
            drawn = (
                to_text(self._generator_states[delivered])
                if delivered in self._generator_states
                else self._seeds.private_state
            )
            entries["sampler_draws"] = drawn
        return entries if self.stateful is None else entries | {"sampler": state}

    def rows(self, delivered: int) -> int:
        """Returns the number of rows in the first `delivered` batches."""
        return self._snapshot_after(delivered).position - self._resume.position

    def pick_replacements(self, draws: Any) -> Ints | None:
        """Returns None, since the rows that a sampler will yield are unknown."""
        return None

    def _begin(self) -> Iterator[Any]:
        """Starts the sampler, and wraps its iterator so that only `next` is ever called on it.

        `islice` calls `iter`, which would restart a sampler that is its own iterator.
        """
        iterator, end = iter(self._indices), object()
        return takewhile(lambda index: index is not end, map(next, repeat(iterator), repeat(end)))

    def _snapshot_after(self, delivered: int) -> _Snapshot:
        """Returns the snapshot after `delivered` batches, and discards the earlier ones."""
        while len(self._snapshots) > 1 and self._snapshots[0].batches < delivered:
            self._generator_states.pop(self._snapshots.popleft().batches, None)
        return self._snapshots[0]

    def _note_draws(self, number: int) -> None:
        """Records the state of the seeded generator after a batch of a stateful sampler.

        Such a sampler resumes without replaying its batches, and so without repeating their draws.
        If it shuffles only at its start, it needs the generator freshly seeded. If it draws for
        later batches too, it needs the generator as it was.
        """
        if self.stateful is not None and self._seeds.seed is not None:
            self._generator_states[number] = state = torch.get_rng_state()
            self._draws_as_it_goes |= not torch.equal(
                state, self._generator_states.get(number - 1, state)
            )

    def _copy_state(self) -> Any:
        return None if self.stateful is None else copy.deepcopy(self.stateful.state_dict())


Schedule = ComputedSchedule | SamplerSchedule


def stateful(*things: Any) -> Any:
    """Returns the first argument that has `state_dict` and `load_state_dict`, or None."""
    for thing in things:
        if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
            return thing
    return None
