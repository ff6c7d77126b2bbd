"""The schedule of any sampler, which it iterates over."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import cached_property
from itertools import chain, groupby, islice, repeat, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.arrays import Ints, offsets_of
from stoker.batch import generators, keys
from stoker.order.given_samplers import Samplers
from stoker.order.jobs import IndexJob, Job, RowJob, row_numbers
from stoker.order.position import Position
from stoker.order.seeds import SamplerSeeds, to_text
from stoker.order.torch_samplers import are_torchs


class _Snapshot(NamedTuple):
    """A sampler's position and state after it has yielded `batches` batches."""

    batches: int
    position: int
    state: Any
    last_index: Any = None


class _Sampled(NamedTuple):
    index: Any
    position: int


class SamplerSchedule:
    """Takes batches from a sampler, and calls it at the moments when PyTorch would.

    To resume, it skips the batches already delivered, unless the sampler restores its own state.
    """

    def __init__(
        self, samplers: Samplers, seeds: SamplerSeeds, start: Position, *, is_known_ahead: bool
    ) -> None:
        self.is_known_ahead = is_known_ahead
        size = getattr(samplers.outer, "batch_size", None)
        self.batch_size = size if isinstance(size, int) and size > 0 else 1
        self.length: int | None = None
        if are_torchs(samplers):  # PyTorch never asks for it, and the user's may draw or raise
            with suppress(OverflowError):  # a vast `num_samples` makes a sampler endless
                self.length = len(samplers.outer) - start.batch
        self.outdated_from: int | None = None  # as in `ComputedSchedule`
        self._sizes_due: list[int] = []  # of the batches requested since `outdated_from`
        self._requested = 0
        self._samplers, self._seeds, self._start = samplers, seeds, start
        self._generator, self._stateful = samplers.generator, samplers.stateful
        self._skip = start.batch if self._stateful is None else 0
        self._iterator: Iterator[Any] | None = None
        self._has_drawn = False  # whether the sampler's first draws have been made
        self._replays = seeds.order is not None  # whether those draws come from a saved state
        self._private_generator = seeds.private_generator()
        self._generator_states: dict[int, torch.Tensor] = {}  # for each batch in flight
        self._draws_as_it_goes = seeds.private_state is not None
        # The sampler runs ahead of the user, so a snapshot is kept for each batch in flight.
        self._snapshots = deque([_Snapshot(0, start.position, self._copy_state())])

    def restart(self) -> None:
        """Call `iter` on the sampler, which PyTorch does once, or twice with workers."""
        if self.outdated_from is not None:
            self._cut_again(self.outdated_from)
        if self._replays or self._requested:
            return
        self._private_generator, self._seeds.order = self._seeds.private_generator(), None
        with self._private_generator, self._seeds.first_draws(self._generator):
            self._iterator = self._begin()
        self._has_drawn = self._seeds.order is not None  # true if it drew in `__iter__`

    def advance_sampler(self, count: int) -> None:
        """Notice if batches have been read ahead with a size that has changed since."""
        outer = self._samplers.outer
        if self.is_known_ahead and self._samplers.batched and outer.batch_size != self.batch_size:
            self.batch_size, self.length = outer.batch_size, None
            if self._snapshots[-1].batches > self._requested and not outer.drop_last:
                self.is_known_ahead, self.outdated_from = False, self._requested
        if self.outdated_from is not None:
            self._sizes_due += [outer.batch_size] * (count - self._requested)
        self._requested = count

    def single_jobs(self, key: np.uint64 | None) -> Iterator[Job]:
        """Yield a job for each batch."""
        while taken := self._take(1):
            yield _index_job(taken[0], key)

    def joined_jobs(self, counts: Iterator[int], key: np.uint64 | None) -> Iterator[Job]:
        """Yield jobs of up to as many batches as `counts` say. An unusual index goes by itself."""
        batched = self._samplers.batched
        while taken := self._take(next(counts)):
            found = [(sampled, row_numbers(sampled.index, batched)) for sampled in taken]
            for are_rows, group in groupby(found, lambda pair: pair[1] is not None):
                sampled, arrays = zip(*group, strict=True)
                if not are_rows:
                    yield from (_index_job(each, key) for each in sampled)
                    continue
                cuts = offsets_of(list(map(len, arrays))).tolist()
                positions = sampled[0].position + np.arange(cuts[-1])
                row_keys = None if key is None else keys.derive(key, positions)
                yield RowJob(np.concatenate(arrays), cuts, row_keys, single=not batched)

    def ends_after(self, delivered: int) -> bool:
        """Whether no batch follows. At the length that it reports, a sampler is asked for one.

        That also runs it to its end, where it gets ready for the next epoch.
        """
        if are_torchs(self._samplers):
            return delivered == self.length
        if self._iterator is None or self._snapshots[-1].batches > delivered:
            return False
        if self._start.batch + delivered != self._reported_length:
            return False
        with self._private_generator:
            more = [*islice(self._iterator, 1)]
        self._iterator = chain(more, self._iterator)
        return not more

    @cached_property
    def _reported_length(self) -> int | None:
        with suppress(Exception), generators.preserve_rng_state():
            return len(self._samplers.outer)
        return None

    def progress(self, delivered: int) -> dict[str, Any]:
        """Return the fields of the `Position` that change from batch to batch."""
        _, position, state, _ = self._snapshot_after(delivered)
        found = {"batch": self._start.batch + delivered, "position": position, "sampler": state}
        if self._draws_as_it_goes:
            drawn = self._generator_states.get(delivered)
            found["sampler_draws"] = self._seeds.private_state if drawn is None else to_text(drawn)
        return found

    def rows(self, delivered: int) -> int:
        """Return the number of rows in the first `delivered` batches."""
        return self._snapshot_after(delivered).position - self._start.position

    def pick_replacements(self, draws: Any) -> Ints | None:
        """Return None, since the rows that a sampler will yield are unknown."""
        return None

    def _take(self, count: int) -> list[_Sampled]:
        """Return the sampler's next `count` items, or those that are left."""
        first_draws = nullcontext() if self._has_drawn else self._seeds.first_draws(self._generator)
        with self._private_generator, first_draws:
            self._has_drawn = True
            if self._iterator is None:
                self._iterator = self._begin()
            if self._skip:
                deque(islice(self._iterator, self._skip), 0)
                self._skip = 0
            taken = []
            for index in islice(self._iterator, count):
                batches, position, *_ = self._snapshots[-1]
                taken.append(_Sampled(index, position))
                is_sized = isinstance(index, list | tuple) or bool(getattr(index, "ndim", 0))
                position += len(index) if is_sized else 1
                self._snapshots.append(_Snapshot(batches + 1, position, self._copy_state(), index))
                self._note_draws(batches + 1)
        return taken

    def _cut_again(self, kept: int) -> None:
        """Take back the batches after the first `kept`, and cut their rows anew."""
        taken_back = []
        while self._snapshots[-1].batches > kept:
            taken_back.append(self._snapshots.pop().last_index)
        rows = chain.from_iterable(chain(reversed(taken_back), self._iterator or ()))
        outer, sizes = self._samplers.outer, iter(self._sizes_due)
        self._iterator = iter(lambda: list(islice(rows, next(sizes, outer.batch_size))), [])
        self.outdated_from = None

    def _begin(self) -> Iterator[Any]:
        """Start the sampler, and wrap its iterator so that only `next` is ever called on it.

        `islice` calls `iter`, which would restart a sampler that is its own iterator.
        """
        iterator, end = iter(self._samplers.outer), object()
        return takewhile(lambda index: index is not end, map(next, repeat(iterator), repeat(end)))

    def _snapshot_after(self, delivered: int) -> _Snapshot:
        """Return the snapshot after `delivered` batches, and discard the earlier ones."""
        while len(self._snapshots) > 1 and self._snapshots[0].batches < delivered:
            self._generator_states.pop(self._snapshots.popleft().batches, None)
        return self._snapshots[0]

    def _note_draws(self, batches: int) -> None:
        """Record the state of the seeded generator after a batch of a stateful sampler.

        Such a sampler resumes without replaying its batches, and so without repeating their draws.
        If it shuffles only at its start, it needs the generator freshly seeded. If it draws for
        later batches too, it needs the generator as it was.
        """
        if self._stateful is not None and self._seeds.seed is not None:
            self._generator_states[batches] = state = torch.get_rng_state()
            before = self._generator_states.get(batches - 1, state)
            self._draws_as_it_goes |= not torch.equal(state, before)

    def _copy_state(self) -> Any:
        return None if self._stateful is None else copy.deepcopy(self._stateful.state_dict())


def _index_job(sampled: _Sampled, key: np.uint64 | None) -> IndexJob:
    batch_key = None if key is None else keys.derive(key, np.array([sampled.position]))[0]
    return IndexJob(sampled.index, batch_key)
