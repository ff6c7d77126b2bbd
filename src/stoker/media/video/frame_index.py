"""Finds which frames a video has, and where decoding can start for each.

A header's count and rate are wrong under edit lists and variable rates, so frames are numbered by
their times. Those come from the packets where each is known to be one frame, else from decoding.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.errors import BadItem
from stoker.media.item import Item, damaged
from stoker.media.video import containers
from stoker.media.video.packets import plain_packets
from stoker.runtime.threads import check_stopped
from stoker.storage import file_indexes
from stoker.storage.file_indexes import FileIndex

_VERSION = 1


@dataclass(frozen=True)
class FrameIndex:
    """`times` are those of the frames in the order of playback, and `keyframes` are times too.

    An index that was made by decoding has `checksums`, since its times may differ after a seek.
    `size` is that of a decoded frame, and `matrix` says how it is turned for display.
    """

    times: Ints
    keyframes: Ints
    checksums: Ints
    size: tuple[int, int]
    matrix: tuple[int, int, int, int]
    codec: str
    seconds: float

    @staticmethod
    def of(item: Item) -> "FrameIndex":
        if item.path is None:
            [numbers], notes = _scan(item)
        else:
            recipe = (_VERSION, containers.import_av().__version__)
            [numbers], notes = file_indexes.saved(item.file, "frames", lambda: _scan(item), recipe)
        times, keyframes, checksums = np.split(numbers, np.cumsum(notes["counts"]))
        size, matrix = tuple(notes["size"]), tuple(notes["matrix"])
        return FrameIndex(
            times, keyframes, checksums, size, matrix, notes["codec"], notes["seconds"]
        )

    @property
    def was_decoded(self) -> bool:
        return bool(len(self.checksums))

    @property
    def nbytes(self) -> int:
        return self.times.nbytes + self.keyframes.nbytes + self.checksums.nbytes

    @property
    def shown_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.matrix[1] else self.size

    def as_shown(self, pixels: Array) -> Array:
        """Turn a decoded [height, width, 3] into an upright [3, height, width], as a view."""
        a, b, c, d = self.matrix  # a pixel at (x, y) is shown at (ax + cy, bx + dy)
        if b:
            return pixels.transpose(2, 1, 0)[:, ::b, ::c]
        return pixels.transpose(2, 0, 1)[:, ::d, ::a]


class ToRgb:
    """Converts frames by their own colour tags, and to one `size` if a stream changes it.

    PyAV's shared converter has threads, and so hangs in a fork of a process that has used it.
    """

    def __init__(self, size: tuple[int, int]) -> None:
        self._size = size
        self._converter = containers.import_av().video.reformatter.VideoReformatter()

    def __call__(self, frame: Any) -> Array:
        height, width = self._size
        try:
            converted = self._converter.reformat(frame, width, height, "rgb24", threads=1)
        except containers.import_av().FFmpegError as error:
            message = f"PyAV cannot convert its colours ({frame.format.name}: {error.strerror})."
            raise BadItem(f"{message} Encode it again, in BT.709.") from error
        return converted.to_ndarray()  # type: ignore[no-any-return]


def checksum(pixels: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(pixels).data)


def video_streams(container: Any) -> list[Any]:
    """The cover of an album is stored as a video too."""
    cover = containers.import_av().stream.Disposition.attached_pic
    return [stream for stream in container.streams.video if not stream.disposition & cover]


def stream_of(container: Any) -> Any:
    if not (streams := video_streams(container)):
        raise BadItem("it has no video. For its sound, pass format='audio' or a rate=.")
    return containers.only(container, streams[0])


def _scan(item: Item) -> FileIndex:
    containers.check_whole(item)
    payload = containers.payload_of(item)
    with item.open() as file:
        source = containers.BlankingStream(file)
        with containers.opened(item, probes=False, stream=source) as container:
            stream = stream_of(container) if video_streams(container) else None
            if stream and (packets := plain_packets(item, container, stream, source, payload)):
                keyframes = np.sort(packets.times[packets.is_keyframe != 0])
                return _index(stream, packets.first_frame, packets.shown_times, keyframes, ints([]))
    return _by_decoding(item)


def _by_decoding(item: Item) -> FileIndex:
    with containers.opened(item) as container:
        stream = stream_of(container)
        first, found = None, list[tuple[int, bool, int]]()
        for frame in container.decode(stream):
            check_stopped()
            if first is None:
                first, to_rgb = frame, ToRgb((frame.height, frame.width))
            if frame.is_corrupt:
                raise damaged(f"frame {len(found):,} has errors")
            found.append((frame.pts or 0, frame.key_frame, checksum(to_rgb(frame))))
        if first is None:
            raise damaged("none of its frames can be decoded")
        times, is_key, checksums = ints(found).T
        can_seek = (np.diff(times) > 0).all()
        return _index(stream, first, times, times[(is_key != 0) & can_seek], checksums)


def _index(stream: Any, first: Any, times: Ints, keyframes: Ints, checksums: Ints) -> FileIndex:
    span = float(int(times.max() - times.min()) * (stream.time_base or 0))
    notes = {
        "counts": [len(times), len(keyframes)],
        "size": [first.height, first.width],
        "matrix": _matrix_of(first),
        "codec": stream.codec_context.codec.canonical_name,
        "seconds": span * len(times) / max(len(times) - 1, 1),
    }
    return FileIndex([np.concatenate([times, keyframes, checksums])], notes)


def _matrix_of(frame: Any) -> list[int]:
    """Return the signs of a display matrix: a turn by the nearest right angle, or a flip."""
    if (stored := frame.side_data.get("DISPLAYMATRIX")) is None:
        return [1, 0, 0, 1]
    a, b, _, c, d = np.frombuffer(bytes(stored), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return [0, -1 if b < 0 else 1, -1 if c < 0 else 1, 0]
    return [-1 if a < 0 else 1, 0, 0, -1 if d < 0 else 1]
