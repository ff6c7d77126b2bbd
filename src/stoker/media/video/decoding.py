"""Videos as a medium."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import psutil

from stoker.arrays import Array, distinct, ints
from stoker.codecs.foreign import HEAD
from stoker.errors import BadItem
from stoker.media.item import Item
from stoker.media.medium import Header, Medium, Slices
from stoker.media.video import containers
from stoker.media.video.frame_index import FrameIndex, video_streams
from stoker.media.video.seeking import decode_frames


@dataclass(frozen=True)
class VideoDecoder(Medium):
    """Decodes videos to uint8 [frames, 3, height, width], as they are played."""

    name = "video"
    extensions = ".mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .wmv .flv .ogv .mts .m2ts .3gp"
    is_minor = has_frames = True

    @classmethod
    def recognizes(cls, item: Item) -> bool:
        if not containers.is_one(item.read(0, HEAD).tobytes()):
            return False
        with suppress(BadItem), containers.opened(item) as container:
            return bool(video_streams(container)) or not container.streams.audio
        return True

    def read_header(self, item: Item) -> Header:
        index = item.parsed(FrameIndex.of)
        return Header(np.dtype(np.uint8), (len(index.times), 3, *index.shown_size), (0, 2, 3))

    def decode(self, item: Item, box: Slices) -> Array:
        return self.decode_boxes(item, [box])[0]

    def decode_boxes(self, item: Item, boxes: list[Slices]) -> list[Array]:
        index, header = item.parsed(FrameIndex.of), self.read_header(item)
        runs = [range(header.shape[0])[box[0] if box else slice(None)] for box in boxes]
        numbers = distinct(ints([number for run in runs for number in run]))
        if all(len(run) == 1 for run in runs):  # as for a clip, whose frames need no copy here
            found = {n: index.as_shown(pixels) for n, pixels in decode_frames(item, index, numbers)}
            pairs = zip(runs, boxes, strict=True)
            return [found[run[0]][None][:, *box[1:]] for run, box in pairs]
        size = header.nbytes // header.shape[0] * len(numbers)
        item.check_growth(size, "take its frames with .clip or rows=0")
        if size > psutil.virtual_memory().total // 2:
            raise BadItem(f"its frames would take {size:,} bytes. Take some with .clip or rows=0.")
        frames = np.empty((len(numbers), *header.shape[1:]), np.uint8)
        for number, pixels in decode_frames(item, index, numbers):
            frames[np.searchsorted(numbers, number)] = index.as_shown(pixels)
        firsts = np.searchsorted(numbers, [run.start for run in runs]).tolist()
        triples = zip(firsts, runs, boxes, strict=True)
        return [frames[first : first + len(run), *box[1:]] for first, run, box in triples]

    def describe(self, item: Item) -> dict[str, str | float]:
        index = item.parsed(FrameIndex.of)
        return {
            "sizes": "{1}x{0}".format(*index.shown_size),
            "codecs": index.codec,
            "rates": f"{len(index.times) / index.seconds if index.seconds else 0:.4g} fps",
            "frames": len(index.times),
            "seconds": index.seconds,
        }
