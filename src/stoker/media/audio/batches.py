"""Decodes a batch of sounds. Plain WAV files and kept sounds take no Python for each."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints, offsets_of
from stoker.batch import buffers
from stoker.batch.box import Box
from stoker.batch.field import Field
from stoker.batch.values import Ragged, Values, objects
from stoker.errors import BadItem
from stoker.kernels.audio import CHANNELS, FRAMES, RATE, START, WIDTH
from stoker.media.audio import samples
from stoker.media.each_item import CHANGED
from stoker.media.encoded import EncodedItems, KeyedItems, among, blaming
from stoker.media.item_cache import KeptItems
from stoker.media.medium import Medium
from stoker.runtime.threads import parallel_map

_COLUMNS = 4  # that describe a sound here, where all have one rate
_HEAD = 512  # bytes, within which the samples of nearly any WAV file start


class Sounds:
    """An `ItemBatch`. Each sound is kept, or lies in place in a WAV file, or must be decoded.

    `_sounds` describes them for `kernels.audio`. `START` is the address of a kept one, the
    offset in its file of one in place, and means nothing for the others.
    """

    def __init__(
        self,
        medium: Medium,
        items: EncodedItems,
        field: Field,
        kept: KeptItems | None,
        resamples: bool,
    ) -> None:
        self._medium, self._items, self._field, self._kept = medium, items, field, kept
        self._is_mono = len(field.shape) == 1
        self._keyed = KeyedItems(items)
        self._kept_keys = self._keyed.keys_for(medium.recipe())
        self._sounds = (
            kept.find(self._kept_keys, _COLUMNS) if kept else np.zeros((len(items), _COLUMNS), int)
        )
        self._is_kept = self._sounds[:, START] != 0
        self._is_in_place = np.zeros(len(items), bool)
        self._is_measured = self._is_kept.copy()
        if len(missing := np.flatnonzero(~self._is_kept)):
            self._read_plain_headers(missing, resamples)

    def shapes(self) -> Ints:
        self._measure(np.arange(len(self._items)))
        return self._sounds[:, FRAMES if self._is_mono else CHANNELS : FRAMES + 1].copy()

    def read(self, numbers: Ints, box: Box) -> Values:
        time = box.axes[-1] if len(box.axes) == len(self._field.shape) else None
        is_stretch = isinstance(time, range) and time.step == 1 and box.axes[:-1] in ((), (None,))
        if not is_stretch:
            self._items.download(numbers[~self._is_kept[numbers]])
        self._measure(numbers)
        sounds, starts = self._sounds[numbers], np.zeros(len(numbers), np.int64)
        if is_stretch and isinstance(time, range):
            starts += time.start + (0 if box.origins is None else box.origins[:, -1])
            for position in np.flatnonzero(starts + len(time) > sounds[:, FRAMES]).tolist():
                raise BadItem(CHANGED, int(numbers[position]))
            sounds[:, FRAMES] = len(time)
        sounds[:, START] += starts * sounds[:, WIDTH] * sounds[:, CHANNELS]
        offsets = offsets_of(sounds[:, FRAMES] * (1 if self._is_mono else sounds[:, CHANNELS]))
        self._check_sizes(numbers, offsets)
        # Whole sounds give each batch another size, for which only scratch memory is used again.
        size = 4 * int(offsets[-1])
        memory = buffers.empty((size,), np.dtype(np.uint8)) if is_stretch else buffers.scratch(size)
        out = memory.view(np.float32)
        targets = address(out) + 4 * offsets[:-1]

        is_kept, is_in_place = self._is_kept[numbers], self._is_in_place[numbers]
        if is_kept.any():
            kernels.audio.to_floats(sounds[is_kept], targets[is_kept], self._is_mono)
        if is_in_place.any():
            self._read_in_place(numbers[is_in_place], sounds[is_in_place], targets[is_in_place])

        def decode(rows: Ints) -> None:
            stretches = np.stack([starts[rows], starts[rows] + sounds[rows, FRAMES]], 1).tolist()
            with blaming(number := int(numbers[rows[0]])):
                decoded = self._decode(number, [slice(*each) for each in stretches])
                for row, found in zip(rows.tolist(), decoded, strict=True):
                    if len(found) != sounds[row, FRAMES]:
                        raise BadItem(CHANGED)
                    samples.to_floats(found, out[offsets[row] :], self._is_mono)

        rest = np.flatnonzero(~(is_kept | is_in_place))
        parallel_map(decode, [rest[same] for same in self._keyed.positions_by_item(numbers[rest])])
        values = self._as_rows(out, offsets)
        return values if is_stretch else box.cut(values)

    def _read_plain_headers(self, numbers: Ints, resamples: bool) -> None:
        items, found = self._items.take(numbers), np.zeros((len(numbers), RATE + 1), np.int64)
        with among(numbers):
            sizes = items.sizes(self._keyed.versions[numbers])
            heads = items.read_ranges(np.zeros_like(sizes), np.minimum(sizes, _HEAD))
        kernels.audio.read_headers(heads.values, heads.offsets, sizes, found)
        rates, wanted = found[:, RATE], self._field.rate or 0
        self._is_in_place[numbers] = (rates == wanted) & (found[:, START] > 0)
        # A rate that is not allowed is left to the medium, which says so.
        is_usual = (rates >= samples.LEAST_RATE) & (rates <= samples.MOST_RATE)
        is_known = (rates == wanted) | (resamples & is_usual)
        found, numbers = found[is_known], numbers[is_known]
        found[:, FRAMES] = samples.resampled_length(found[:, FRAMES], found[:, RATE], wanted)
        self._sounds[numbers], self._is_measured[numbers] = found[:, :_COLUMNS], True

    def _measure(self, numbers: Ints) -> None:
        """Read the headers that only a library can, and check the channels of all."""

        def measure(number: int) -> None:
            with blaming(number):
                shape = self._medium.read_header(self._keyed.item(number)).shape
            self._sounds[number, CHANNELS : FRAMES + 1] = (1, *shape)[-2:]

        parallel_map(measure, numbers[~self._is_measured[numbers]].tolist())
        self._is_measured[numbers] = True
        if not self._is_mono:
            for number in numbers[self._sounds[numbers, CHANNELS] != self._field.shape[0]].tolist():
                message = (
                    f"it has {self._sounds[number, CHANNELS]} channels, but the first sound has "
                    f"{self._field.shape[0]}. Pass mono=True to stoker.open or .decode."
                )
                raise BadItem(message, number)

    def _check_sizes(self, numbers: Ints, offsets: Ints) -> None:
        """Refuse an absurd length before the batch's memory is taken."""
        for row in np.flatnonzero(np.diff(offsets) > 1 << 27).tolist():
            with blaming(number := int(numbers[row])):
                self._keyed.item(number).check_growth(
                    4 * int(offsets[row + 1] - offsets[row]), "crop it"
                )

    def _read_in_place(self, numbers: Ints, sounds: Ints, targets: Ints) -> None:
        sizes = sounds[:, WIDTH : FRAMES + 1].prod(axis=1)
        with among(numbers):
            data = self._items.take(numbers).read_ranges(ints(sounds[:, START]), sizes)
        sounds[:, START] = address(data.values) + data.offsets[:-1]
        kernels.audio.to_floats(sounds, targets, self._is_mono)
        is_whole = sounds[:, FRAMES] == self._sounds[numbers, FRAMES]
        self._keep(numbers[is_whole], sounds[is_whole])

    def _keep(self, numbers: Ints, sounds: Ints) -> None:
        """Offer copies of whole sounds in memory to the cache."""
        if self._kept and len(numbers):
            sizes = sounds[:, WIDTH : FRAMES + 1].prod(axis=1)
            rooms = self._kept.claim(sizes)
            if len(fit := np.flatnonzero(rooms)):
                kernels.io.copy.copy_ranges(sounds[fit, START], sizes[fit], rooms[fit])
                records = np.column_stack([rooms[fit], sounds[fit, WIDTH:]])
                self._kept.publish(self._kept_keys[numbers[fit]], records)

    def _decode(self, number: int, stretches: list[slice]) -> Iterator[Array]:
        """Yield stretches of a sound. A first pass decodes no more than those, even to keep it."""
        item, kept = self._keyed.item(number), self._kept
        channels, frames = self._sounds[number, CHANNELS:]
        whole = None
        if slice(0, frames) in stretches:
            whole = self._medium.decode(item, ())
        elif kept and not kept.is_first_pass and kept.would_keep(4 * int(channels * frames)):
            with suppress(BadItem):  # damage elsewhere in the file does not concern the stretches
                whole = self._medium.decode(item, ())
        if whole is not None:
            whole = np.ascontiguousarray(whole)
            self._keep(ints([number]), samples.described(whole)[None])
        for stretch in stretches:
            yield self._medium.decode(item, (stretch,)) if whole is None else whole[stretch]

    def _as_rows(self, out: Array, offsets: Ints) -> Values:
        lengths, leading = np.diff(offsets), tuple(size or 0 for size in self._field.shape[:-1])
        if (lengths == lengths[0]).all():
            return out.reshape(len(lengths), *leading, lengths[0] // (leading or (1,))[0])
        rows = Ragged(out, offsets)
        if self._is_mono:
            return rows
        return objects(row.reshape(*leading, len(row) // leading[0]) for row in rows.tolist())
