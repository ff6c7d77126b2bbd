"""Reads sounds through PyAV: AAC, the sound of a video, and what soundfile would get wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.errors import REPLACE_IT, BadItem
from stoker.media.item import Item, damaged
from stoker.media.video import containers


@dataclass(frozen=True)
class Track:
    """The first sound in a container.

    It is always decoded from its start. AAC fills bands with noise from a generator that runs
    through the whole file, so no seek gives the samples of a full decode.
    """

    rate: int
    channels: int
    frames: int

    @staticmethod
    def of(item: Item) -> "Track":
        containers.check_whole(item)
        return _counted(item, decodes=False) or _counted(item, decodes=True) or _refuse_empty()

    def read(self, item: Item, start: int, stop: int) -> Array:
        item.check_growth(4 * self.channels * (stop - start), "crop it, or save it as WAV")
        out, done = np.empty((stop - start, self.channels), np.float32), 0
        with containers.opened(item) as container:
            for frame in container.decode(_stream_of(container)):
                if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
                    raise BadItem(
                        f"its rate or channels change after {done:,} samples. {REPLACE_IT}"
                    )
                if done + frame.samples > start:
                    samples = _as_floats(frame)[max(start - done, 0) : stop - done]
                    out[max(done - start, 0) :][: len(samples)] = samples
                if (done := done + frame.samples) >= stop:
                    return out
        raise damaged(f"it ends after {done:,} of its {self.frames:,} samples")


def _stream_of(container: Any) -> Any:
    if not container.streams.audio:
        raise BadItem(f"it has no sound. {REPLACE_IT}")
    return containers.only(container, container.streams.audio[0])


def _counted(item: Item, decodes: bool) -> Track | None:
    """Count the samples. Unless it `decodes` all, it gives up if packets may differ in length."""
    with containers.opened(item) as container:
        stream = _stream_of(container)
        packets: Iterator[Any] = container.demux(stream)
        first, count = None, 0
        for packet in packets:
            for frame in packet.decode():
                first, count = first or frame, count + frame.samples
            if count and not decodes:
                break
        if first is None or (not decodes and stream.codec_context.name != "aac"):
            return None
        size = stream.codec_context.frame_size
        for packet in packets:
            if packet.has_sidedata("skip_samples") or (packet.size and not size):
                return None
            count += size if packet.size and not packet.is_discard else 0
        return Track(first.sample_rate, first.layout.nb_channels, count)


def _refuse_empty() -> Track:
    raise damaged("none of its sound can be decoded")


def _as_floats(frame: Any) -> Array:
    """Return [frames, channels], from -1 to 1."""
    array: Array = frame.to_ndarray()
    array = array.T if frame.format.is_planar else array.reshape(frame.samples, -1)
    if array.dtype.kind == "f":
        return array
    half = 2.0 ** (8 * array.itemsize - 1)
    return (array - half * (array.dtype.kind == "u")) / half
