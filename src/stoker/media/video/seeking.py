"""Decodes some frames of a video, from their keyframes if that provably gives the right ones."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, groups
from stoker.errors import BadItem
from stoker.media.item import Item, damaged
from stoker.media.video import containers
from stoker.media.video.frame_index import FrameIndex, ToRgb, checksum, stream_of
from stoker.runtime.threads import check_stopped

Frames = Iterator[tuple[int, Array]]  # numbers and [height, width, 3] pixels


def decode_frames(item: Item, index: FrameIndex, numbers: Ints) -> Frames:
    """Yield each of some ascending frames once, in any order.

    A seek may land late, or on what is only said to be a keyframe. Frames that are then missing are
    tried from the keyframe before, and at last by counting from the start, which is always right.
    """
    left = set(numbers.tolist())
    can_seek = len(index.keyframes) and len(numbers) < len(index.times)
    for back in (0, 1) if can_seek else ():
        # Whether the file is at fault shows when it is decoded from its start.
        with suppress(BadItem):
            for number, pixels in _by_seeking(item, index, np.array(sorted(left)), back):
                if number in left:
                    left.remove(number)
                    yield number, pixels
        if not left:
            return
    yield from _by_counting(item, index, left)


def _by_seeking(item: Item, index: FrameIndex, numbers: Ints, back: int) -> Frames:
    to_rgb, has_checksums = ToRgb(index.size), bool(len(index.checksums))
    keyframes = np.searchsorted(index.keyframes, index.times[numbers], "right") - 1 - back
    with containers.opened(item, probes=has_checksums or back > 0) as container:
        stream = stream_of(container)
        for keyframe, picks in groups(np.maximum(keyframes, 0)):
            wanted = {int(index.times[number]): number for number in numbers[picks].tolist()}
            start = int(index.keyframes[keyframe])
            if keyframe:
                container.seek(start, stream=stream)
            if has_checksums:
                frames = _up_to(container.decode(stream), max(wanted))
            else:
                # In HEVC, a frame of this kind may still be needed by a higher temporal layer.
                skips = index.codec == "h264" and not back
                frames = _from_keyframe(container, stream, start, set(wanted), skips, not keyframe)
            for frame in frames:
                if (number := wanted.get(frame.pts)) is not None:
                    pixels = to_rgb(frame)
                    if not has_checksums or checksum(pixels) == index.checksums[number]:
                        yield number, pixels


def _up_to(frames: Iterator[Any], last: int) -> Iterator[Any]:
    for frame in frames:
        check_stopped()
        yield frame
        if frame.pts is None or frame.pts >= last:
            return


def _from_keyframe(
    container: Any, stream: Any, start: int, wanted: set[int], skips: bool, is_sound: bool
) -> Iterator[Any]:
    """Yield frames from the keyframe at `start` on, once the decoder agrees that it is one."""
    latest = start - 1
    for packet in _packets(container, stream, start, wanted):
        if skips and packet is not None:  # frames that are neither wanted nor referred to
            stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        for frame in stream.codec_context.decode(packet):
            if frame.pts is None or frame.pts < start:
                continue
            is_sound = is_sound or (frame.pts == start and frame.key_frame)
            if frame.is_corrupt or not is_sound or frame.pts <= latest:
                return
            latest = frame.pts
            yield frame


def _packets(container: Any, stream: Any, start: int, wanted: set[int]) -> Iterator[Any]:
    """Yield the packets from `start` to the last wanted one, and then None to drain the decoder."""
    unsent, has_started = set(wanted), False
    for packet in container.demux(stream):
        check_stopped()
        if not packet.size or packet.pts is None:
            break
        if has_started := has_started or packet.pts == start:
            yield packet
            unsent.discard(packet.pts)
        if not unsent or (not has_started and packet.is_keyframe and packet.pts > start):
            break
    yield None


def _by_counting(item: Item, index: FrameIndex, numbers: set[int]) -> Frames:
    to_rgb, last, count = ToRgb(index.size), max(numbers), 0
    with containers.opened(item) as container:
        for frame in container.decode(stream_of(container)):
            check_stopped()
            if frame.is_corrupt or (frame.pts or 0) != index.times[count]:
                raise damaged(f"frame {count:,} is missing or has errors")
            if count in numbers:
                yield count, to_rgb(frame)
            if (count := count + 1) > last:
                return
    raise damaged(f"it ends after {count:,} of its {len(index.times):,} frames")
