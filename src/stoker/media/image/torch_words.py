"""Gives operations the numbers that torchvision would draw from torch's generator, row by row.

Each number of such a call takes one 32-bit word. The words are made in advance on a copy of the
generator, which is then moved on by as many as were used.

The difficulty is where each row starts, since the rows before it may take any number of words: a
crop is tried until it fits. So the operations first run on outlines, which have a size and no
pixels, from all the positions at which a row is likely to start. That tells where it would end.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from stoker.arrays import Array, Ints, distinct, ints, offsets_of
from stoker.errors import NoFastPath
from stoker.media.image.canvas import Canvas
from stoker.media.image.draws import Draws, Numbers
from stoker.media.image.operations.operation import Operation
from stoker.media.image.pixels import ImageSource
from stoker.media.image.surface import Outline

_LEAST_WORDS = 1024  # that are made at a time
_NEARBY = np.arange(-16, 17)  # how far from its expected start a row is tried
_ROWS_AHEAD = 64  # after about so many, the rows have drifted further than that


class Call(NamedTuple):
    """An operation, and the image of each row that it is applied to. `rows` is None for all."""

    operation: Operation
    images: ImageSource
    rows: Ints | None = None


def run_on_torchs_generator(
    calls: Sequence[Call], generator: torch.Generator = torch.default_generator
) -> list[Canvas]:
    """Run operations with the draws that they would get if each row made all its calls in turn."""
    words = TorchWords(generator)
    for starts in _likely_starts(calls, words):
        draws = Draws(words, starts[:-1].copy())
        canvases = [Canvas(call.images, exact=True) for call in calls]
        for call, canvas in zip(calls, canvases, strict=True):
            call.operation.run(canvas, draws if call.rows is None else draws[call.rows])
        if (draws.positions == starts[1:]).all():  # each row ends where the next one starts
            torch.empty(int(starts[-1]), dtype=torch.int32).random_(generator=generator)
            return canvases
    raise NoFastPath("a transform has drawn other numbers for an image than for its outline")


class TorchWords:
    """The words that a generator of torch's will give next. Reading them does not move it.

    They are made into numbers as torch does when its defaults are float32 and the CPU.
    """

    can_jump = False

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator.clone_state()
        self._words: Array = np.empty(0, np.uint32)
        self._floats: dict[tuple[float, float], Array] = {}

    def below(self, positions: Ints, limits: int | Ints) -> Ints:
        return ints(self._words_at(positions) % limits)

    def is_below(self, positions: Ints, chances: Numbers) -> Array:
        fractions = (self._words_at(positions) & 0xFFFFFF) * 2.0**-24
        # Only then does it matter whether a transform compares with < or <=, and in what precision.
        if (fractions == np.float32(chances)).any():
            raise NoFastPath("a draw equals a transform's p")
        return fractions < chances

    def uniform(self, positions: Ints, low: Numbers, high: Numbers) -> Array:
        if np.ndim(low) == np.ndim(high) == 0:
            return self._floats_at(positions, float(low), float(high)).astype(np.float64)
        lows, highs = np.broadcast_arrays(low, high)
        values = np.empty(len(positions))
        for limits in set(zip(lows.tolist(), highs.tolist(), strict=True)):
            alike = (lows == limits[0]) & (highs == limits[1])
            values[alike] = self._floats_at(positions[alike], *limits)
        return values

    def log_uniform(self, positions: Ints, low: float, high: float) -> Array:
        return torch.from_numpy(self._floats_at(positions, low, high)).exp().double().numpy()

    def _words_at(self, positions: Ints) -> Array:
        if (last := int(positions.max(initial=0))) >= len(self._words):
            pairs = torch.empty(last + _LEAST_WORDS // 2, dtype=torch.int64)
            pairs.random_(-(2**63), None, generator=self._generator.clone_state())
            self._words = pairs.numpy().view(np.uint32).reshape(-1, 2)[:, ::-1].ravel()
        return self._words[positions]

    def _floats_at(self, positions: Ints, low: float, high: float) -> Array:
        """torch itself scales the words to the limits, since its builds round differently."""
        if (last := int(positions.max(initial=0))) >= len(self._floats.get((low, high), ())):
            floats = torch.empty(2 * last + _LEAST_WORDS, dtype=torch.float32)
            floats.uniform_(low, high, generator=self._generator.clone_state())
            self._floats[low, high] = floats.numpy()
        return self._floats[low, high][positions]


def _likely_starts(calls: Sequence[Call], words: TorchWords) -> Iterator[Ints]:
    """Yield where the rows start and the last one ends: first a cheap guess, then the truth."""
    count = max(len(c.images.sizes) if c.rows is None else int(c.rows.max()) + 1 for c in calls)
    sizes = [_sizes_by_row(call, count) for call in calls]

    def ends_of(rows: Ints, starts: Ints) -> Ints:
        draws = Draws(words, starts.copy())
        for call, each in zip(calls, sizes, strict=True):
            if call.rows is None:
                call.operation.run(Outline(call.images.form, each[rows]), draws)
            elif len(chosen := np.flatnonzero(each[rows, 0] >= 0)):
                call.operation.run(Outline(call.images.form, each[rows[chosen]]), draws[chosen])
        return draws.positions

    rows = np.arange(count)
    counts = ends_of(rows, rows) - rows  # from anywhere, since it is only a guess
    if counts.min() == counts.max():
        yield offsets_of(counts)
    are_alike = all((each == each[0]).all() for each in sizes)
    yield _follow_rows(ends_of, len(rows), are_alike, float(counts.mean()))


def _sizes_by_row(call: Call, count: int) -> Ints:
    """Return the size of each row's image, with -1 for a row that does not make the call."""
    if call.rows is None:
        return call.images.sizes
    sizes = np.full((count, 2), -1)
    sizes[call.rows] = call.images.sizes
    return sizes


def _follow_rows(
    ends_of: Callable[[Ints, Ints], Ints], count: int, are_alike: bool, mean_words: float
) -> Ints:
    """Find the starts one after another. Each time that one was not tried, try many more.

    If the rows `are_alike` in their sizes, the first stands for all.
    """
    rows = np.zeros(count, np.int64) if are_alike else np.arange(count)
    starts = [0]
    ends: dict[int, int] = {}  # by start * count + row
    for number, row in enumerate(rows.tolist()):
        if starts[-1] * count + row not in ends:
            ahead = rows[number : None if are_alike else number + _ROWS_AHEAD, None]
            expected = starts[-1] + ints(mean_words * np.arange(len(ahead)))[:, None]
            tries = distinct(np.maximum(expected + _NEARBY, starts[-1]) * count + ahead)
            found = ends_of(tries % count, tries // count)
            ends = dict(zip(tries.tolist(), found.tolist(), strict=True))
        starts.append(ends[starts[-1] * count + row])
    return ints(starts)
