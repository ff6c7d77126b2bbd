"""Decodes some frames of a video, from their keyframes if that gives those of a full decode."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, groups, ints
from stoker.errors import BadItem
from stoker.media.item import Item, damaged
from stoker.media.video import containers
from stoker.media.video.frame_index import FrameIndex, ToRgb, checksum, stream_of
from stoker.runtime.threads import check_stopped

Frames = Iterator[tuple[int, Array]]  # numbers and [height, width, 3] pixels


def decode_frames(item: Item, index: FrameIndex, numbers: Ints) -> Frames:
    """Yield each of some ascending frames once, in any order.

    A seek may land late, or on what is only said to be a keyframe. Frames that are then missing are
    tried again with more care, and at last from the start, which is always right.
    """
    left = set(numbers.tolist())
    can_seek = len(index.keyframes) and len(numbers) < len(index.times)
    for is_careful in (False, True) if can_seek else ():
        with suppress(BadItem):  # whether the file is at fault shows from its start
            for number, pixels in _by_seeking(item, index, ints(sorted(left)), is_careful):
                if number in left:
                    left.remove(number)
                    yield number, pixels
        if not left:
            return
    for number, pixels in _from_start(item, index, ints(sorted(left))):
        left.discard(number)
        yield number, pixels
    if left:
        raise damaged(f"frame {min(left):,} of {len(index.times):,} is missing")


def _by_seeking(item: Item, index: FrameIndex, numbers: Ints, is_careful: bool) -> Frames:
    """A careful try begins a keyframe earlier, and takes none of the shortcuts."""
    to_rgb = ToRgb(index.size)
    keyframes = np.searchsorted(index.keyframes, index.times[numbers], "right") - 1 - is_careful
    # Not for HEVC, where a frame of this kind may still be needed by a higher temporal layer.
    skips = index.codec == "h264" and not is_careful
    with containers.opened(item, probes=index.was_decoded or is_careful) as container:
        stream = stream_of(container)
        for keyframe, picks in groups(np.maximum(keyframes, 0)):
            wanted = _by_time(index, numbers[picks])
            start = int(index.keyframes[keyframe])
            if keyframe:
                container.seek(start, stream=stream)
            if index.was_decoded:
                frames = _up_to(container.decode(stream), max(wanted))
            else:
                packets = _packets(container, stream, start, set(wanted), skips)
                frames = _checked(stream, packets, start, trusts_start=not keyframe)
            # A B-frame comes out before the frame that it is made from is found to be damaged.
            for frame in [frame for frame in frames if frame.pts in wanted]:
                number, pixels = wanted[frame.pts], to_rgb(frame)
                if not index.was_decoded or checksum(pixels) == index.checksums[number]:
                    yield number, pixels


def _from_start(item: Item, index: FrameIndex, numbers: Ints) -> Frames:
    to_rgb = ToRgb(index.size)
    with containers.opened(item) as container:
        stream = stream_of(container)
        if index.was_decoded:  # its times need not be distinct, so frames are counted
            chosen = set(numbers.tolist())
            for number, frame in enumerate(islice(container.decode(stream), max(chosen) + 1)):
                check_stopped()
                if number in chosen:
                    yield number, to_rgb(frame)
            return
        wanted, start = _by_time(index, numbers), int(index.keyframes[0])
        packets = _packets(container, stream, start, set(wanted), skips=False)
        for frame in _checked(stream, packets, start, trusts_start=True):
            if frame.pts in wanted:
                yield wanted[frame.pts], to_rgb(frame)


def _by_time(index: FrameIndex, numbers: Ints) -> dict[int, int]:
    return dict(zip(index.times[numbers].tolist(), numbers.tolist(), strict=True))


def _up_to(frames: Iterator[Any], last: int) -> Iterator[Any]:
    for frame in frames:
        check_stopped()
        yield frame
        if frame.pts is None or frame.pts >= last:
            return


def _packets(
    container: Any, stream: Any, start: int, unsent: set[int], skips: bool
) -> Iterator[Any]:
    """Yield packets from the time `start` until none is `unsent`, and None to drain the decoder.

    With `skips`, the decoder passes over frames that are neither wanted nor referred to.
    """
    has_started = False
    for packet in container.demux(stream):
        check_stopped()
        if not packet.size or packet.pts is None:
            continue
        if has_started := has_started or packet.pts == start:
            if skips:
                stream.codec_context.skip_frame = "DEFAULT" if packet.pts in unsent else "NONREF"
            yield packet
            unsent.discard(packet.pts)
        if not unsent or (not has_started and packet.is_keyframe and packet.pts > start):
            break
    yield None


def _checked(stream: Any, packets: Iterator[Any], start: int, trusts_start: bool) -> Iterator[Any]:
    """Decode from the time `start`, and raise unless the decoder too finds a keyframe there."""
    latest = None
    for packet in packets:
        for frame in stream.codec_context.decode(packet):
            if frame.pts is None or frame.pts < start:
                continue
            if latest is None and not (trusts_start or (frame.pts == start and frame.key_frame)):
                raise damaged("a keyframe is none")
            if frame.is_corrupt or (latest is not None and frame.pts <= latest):
                raise damaged(f"the frame at {frame.time:.2f} s has errors, or is out of order")
            latest = frame.pts
            yield frame
