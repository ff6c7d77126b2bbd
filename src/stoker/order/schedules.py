"""The rows of one epoch: computed where the order is known, else pulled from a sampler.

Both kinds of schedule have one interface. `take` gives the next batches of indices. `restart` and
`pulled` tell it when PyTorch's loader would have called the sampler, so that generators are drawn
from at the same moments. `place` gives the part of a saved state that says how far the user is.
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
from stoker.order.share import RankShare


@dataclass(frozen=True)
class IndexBatches:
    """Batches of `size` rows end to end; or with no size, a list of what a sampler gave."""

    rows: Any
    positions: Ints
    size: int | None = None


@dataclass(frozen=True)
class Samplers:
    """`outer` is what the loader iterates over, and `rows` gives single rows. They may be one."""

    outer: Any
    rows: Any

    @property
    def generator(self) -> torch.Generator | None:
        """The sampler's own, if it has one."""
        generator = getattr(self.rows, "generator", None)
        return generator if isinstance(generator, torch.Generator) else None

    @property
    def stateful(self) -> Any:
        return stateful(self.outer, self.rows)


class _Mark(NamedTuple):
    """Where a sampler stood after so many batches."""

    batches: int
    position: int
    state: Any


class ComputedSchedule:
    """A schedule whose order is known. As with a sampler, it is drawn at the first batch."""

    known_ahead = True  # whether it may be read further ahead than PyTorch would

    def __init__(
        self, share: RankShare, make_order: Callable[[], orders.Order], place: ResumePoint
    ) -> None:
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

    def take(self, count: int) -> IndexBatches | None:
        order, positions = self.order, self.share.positions(self._next, count)
        self._next += count
        return (
            IndexBatches(order(positions), positions, self.share.size) if len(positions) else None
        )

    def pulled(self, count: int) -> None:
        """PyTorch's loader would by now have asked its sampler for so many batches."""
        if self.last_draw and count > (self.share.stop - self.share.start) // self.share.size:
            draw, self.last_draw = self.last_draw, None
            draw(None)

    def place(self, delivered: int) -> dict[str, Any]:
        return {"batch": self._place.batch + delivered, "position": self.share.after(delivered)}

    def rows(self, delivered: int) -> int:
        return min(delivered * self.share.size, self.share.rows)

    def spares(self, draws: Any) -> Ints | None:
        """Rows of this epoch, one for each uniform number."""
        return self.order((draws * self.share.stop).astype(np.int64))


class SamplerSchedule:
    """A schedule that iterates over a sampler, at the moments when PyTorch would."""

    last_draw = None

    def __init__(
        self, samplers: Samplers, seeds: SamplerSeeds, place: ResumePoint, *, known_ahead: bool
    ) -> None:
        self._indices, self._seeds, self._place, self.known_ahead = (
            samplers.outer,
            seeds,
            place,
            known_ahead,
        )
        self._generator, self.stateful = samplers.generator, samplers.stateful
        self._skip = place.batch if self.stateful is None else 0
        self._iterator: Iterator[Any] | None = None
        self._begun = False  # whether the sampler's first draws have been made
        self._replays = seeds.order is not None  # whether those draws come from a saved state
        self._private = seeds.private_generator()
        self._drawn: dict[int, torch.Tensor] = {}  # its state after each batch in flight
        self._draws_as_it_goes = seeds.private_state is not None
        self._position = place.position
        # The sampler runs ahead of the user, so a mark is kept for each batch in flight.
        self._marks = deque([_Mark(0, place.position, self._snapshot())])
        try:
            self.length: int | None = len(samplers.outer) - place.batch
        except (TypeError, NotImplementedError, OverflowError):
            self.length = None

    def restart(self) -> None:
        """PyTorch calls `iter` on the sampler once, or twice with workers."""
        if self._replays:
            return
        self._private, self._seeds.order = self._seeds.private_generator(), None
        with self._private, self._seeds.first_draws(self._generator):
            self._iterator = self._begin()
        self._begun = self._seeds.order is not None  # it draws in `__iter__`, and that is noted

    def take(self, count: int) -> IndexBatches | None:
        with (
            self._private,
            nullcontext() if self._begun else self._seeds.first_draws(self._generator),
        ):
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
                number = self._marks[-1].batches + 1
                self._marks.append(_Mark(number, self._position, self._snapshot()))
                self._note_draws(number)
        return IndexBatches(found, np.array([start])) if found else None

    def pulled(self, count: int) -> None:
        pass

    def finish(self) -> None:
        """Let a sampler that has state run to its end, where it gets ready for the next epoch."""
        if self.stateful is not None and self._iterator is not None:
            with self._private:
                self._iterator = iter([*islice(self._iterator, 1 << 16)])

    def place(self, delivered: int) -> dict[str, Any]:
        _, position, state = self._mark(delivered)
        place: dict[str, Any] = {"batch": self._place.batch + delivered, "position": position}
        if self._draws_as_it_goes:
            drawn = (
                to_text(self._drawn[delivered])
                if delivered in self._drawn
                else self._seeds.private_state
            )
            place["sampler_draws"] = drawn
        return place if self.stateful is None else place | {"sampler": state}

    def rows(self, delivered: int) -> int:
        return self._mark(delivered).position - self._place.position

    def spares(self, draws: Any) -> Ints | None:
        return None

    def _begin(self) -> Iterator[Any]:
        """Only `next` may be called on it: `iter` restarts a sampler that is its own iterator."""
        iterator, end = iter(self._indices), object()
        return takewhile(lambda index: index is not end, map(next, repeat(iterator), repeat(end)))

    def _mark(self, delivered: int) -> _Mark:
        """The mark after so many batches. Earlier ones are forgotten."""
        while len(self._marks) > 1 and self._marks[0].batches < delivered:
            self._drawn.pop(self._marks.popleft().batches, None)
        return self._marks[0]

    def _note_draws(self, number: int) -> None:
        """A sampler with a state does not replay its batches, and so not their draws either.

        One that shuffles at its start needs the seeded generator again. One that draws for later
        batches too needs the generator as it was.
        """
        if self.stateful is not None and self._seeds.seed is not None:
            self._drawn[number] = state = torch.get_rng_state()
            self._draws_as_it_goes |= not torch.equal(state, self._drawn.get(number - 1, state))

    def _snapshot(self) -> Any:
        return None if self.stateful is None else copy.deepcopy(self.stateful.state_dict())


Schedule = ComputedSchedule | SamplerSchedule


def stateful(*things: Any) -> Any:
    """The first that can save and load a state, or None."""
    for thing in things:
        if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
            return thing
    return None
