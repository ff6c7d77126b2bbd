"""Gives operations the numbers that torchvision would draw from torch's generator, row by row.

Each number of such a call takes one 32-bit word. The words are made in advance on a copy of the
generator, which is then moved on by as many as were used.

The difficulty is where each row starts, since the rows before it may take any number of words: a
crop is tried until it fits. So the operations first run on outlines, which have a size and no
pixels, from all the positions at which a row is likely to start. That tells where it would end.
"""

from collections.abc import Sequence

import numpy as np
import torch

from stoker.arrays import Array, Ints, distinct, ints, offsets_of
from stoker.errors import NoFastPath
from stoker.media.image.canvas import Canvas
from stoker.media.image.draws import Draws, Numbers
from stoker.media.image.operations.operation import Operation
from stoker.media.image.surface import Outline

Call = tuple[Operation, Canvas]  # an operation, and the image of each row that it is applied to

_LEAST_WORDS = 1024  # that are made at a time
_NEARBY = np.arange(-16, 17)  # how far from its expected start a row is tried
_ROWS_AHEAD = 64  # after about so many, the rows have drifted further than that


def run_on_torchs_generator(calls: Sequence[Call]) -> None:
    """Run operations with the draws that they would get if each row made all its calls in turn."""
    words = TorchWords()
    starts = _find_starts(calls, words)
    draws = Draws(words, starts[:-1].copy())
    for operation, canvas in calls:
        operation.run(canvas, draws)
    if (draws.positions != starts[1:]).any():
        raise NoFastPath("a transform has drawn other numbers for an image than for its outline")
    torch.empty(int(starts[-1]), dtype=torch.int32).random_()  # moves the generator on


class TorchWords:
    """The words that torch's global generator will give next. Reading them does not move it."""

    can_jump = False

    def __init__(self) -> None:
        if torch.get_default_dtype() != torch.float32 or torch.empty(0).device.type != "cpu":
            raise NoFastPath("torch draws other than float32 on the CPU by default")
        self._generator = torch.default_generator.clone_state()
        self._words: Array = np.empty(0, np.uint32)
        self._floats: dict[tuple[float, float], Array] = {}

    def below(self, positions: Ints, limits: int | Ints) -> Ints:
        return ints(self._words_at(positions) % limits)

    def is_below(self, positions: Ints, chances: Numbers) -> Array:
        fractions = (self._words_at(positions) & 0xFFFFFF) * 2.0**-24
        # Only then does it matter whether a transform compares with < or <=, and in what precision.
        if (fractions == np.float32(chances)).any():
            raise NoFastPath("a draw equals a transform's p")
        return fractions < chances  # type: ignore[no-any-return]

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
            floats = torch.empty(2 * last + _LEAST_WORDS)
            floats.uniform_(low, high, generator=self._generator.clone_state())
            self._floats[low, high] = floats.numpy()
        return self._floats[low, high][positions]


def _find_starts(calls: Sequence[Call], words: TorchWords) -> Ints:
    """Return the position of each row's first word, and then the one after the last row's last."""
    rows = np.arange(len(calls[0][1].sizes))
    counts = _ends(calls, words, rows, rows) - rows  # from anywhere, since it is only a first guess
    if counts.min() == counts.max():
        starts = offsets_of(counts)
        if (_ends(calls, words, rows, starts[:-1]) == starts[1:]).all():
            return starts
    return _follow_rows(calls, words, float(counts.mean()))


def _follow_rows(calls: Sequence[Call], words: TorchWords, mean_count: float) -> Ints:
    """Find the starts one after another. Each time that one was not tried, try many more."""
    count = len(calls[0][1].sizes)
    # If the rows have the same sizes, the first can stand for all.
    are_alike = all((canvas.sizes == canvas.sizes[0]).all() for _, canvas in calls)
    rows = np.zeros(count, np.int64) if are_alike else np.arange(count)
    starts = [0]
    ends: dict[int, int] = {}  # by start * count + row
    for number, row in enumerate(rows.tolist()):
        if starts[-1] * count + row not in ends:
            ahead = rows[number : None if are_alike else number + _ROWS_AHEAD, None]
            expected = starts[-1] + ints(mean_count * np.arange(len(ahead)))[:, None]
            tries = distinct(np.maximum(expected + _NEARBY, starts[-1]) * count + ahead)
            found = _ends(calls, words, tries % count, tries // count)
            ends = dict(zip(tries.tolist(), found.tolist(), strict=True))
        starts.append(ends[starts[-1] * count + row])
    return ints(starts)


def _ends(calls: Sequence[Call], words: TorchWords, rows: Ints, starts: Ints) -> Ints:
    """Return where each of `rows` would end, if it began at its position in `starts`."""
    draws = Draws(words, starts.copy())
    for operation, canvas in calls:
        operation.run(Outline(canvas.form, canvas.sizes[rows]), draws)
    return draws.positions
