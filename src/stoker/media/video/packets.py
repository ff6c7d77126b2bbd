"""Tells from a video's packets whether each is one frame, and each keyframe stands alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Ints, ints
from stoker.media.item import Item
from stoker.media.video.containers import BlankingStream

_TIMED_CONTAINERS = ("mov", "matroska")  # these store when each packet is shown
_A_FRAME_A_PACKET = ("h264", "hevc", "av1", "vp9", "mpeg4", "mjpeg", "prores", "ffv1")
_PLACEHOLDER_BYTES = 16  # in MPEG-4, so small a packet may stand for no frame
_HEAD = 1024  # bytes of a keyframe, within which its parameter sets lie


@dataclass(frozen=True)
class Packets:
    """A stream's packets in the order of decoding, and the first frame that they give.

    A hidden packet is outside the edit list: it is decoded, but its frame is not shown.
    """

    first_frame: Any
    times: Ints
    is_keyframe: Ints
    is_hidden: Ints

    @property
    def shown_times(self) -> Ints:
        return np.sort(self.times[self.is_hidden == 0])


def plain_packets(
    item: Item, container: Any, stream: Any, source: BlankingStream, payload: list[range]
) -> Packets | None:
    """List the packets, or return None if only decoding them all shows which frames they give.

    Once the first frame is decoded, the `payload` of an MP4 file is no longer read.
    """
    decoder = stream.codec_context
    codec = decoder.codec.canonical_name
    if (
        container.format.name.split(",")[0] not in _TIMED_CONTAINERS
        or codec not in _A_FRAME_A_PACKET
    ):
        return None
    frames, rows, heads, is_decoding = [], [], [], True
    for packet in filter(lambda each: each.size, container.demux(stream)):
        if packet.pts is None or (codec == "mpeg4" and packet.size <= _PLACEHOLDER_BYTES):
            return None
        rows.append((packet.pts, packet.is_keyframe, packet.is_discard, packet.pos or 0))
        if packet.is_keyframe and not payload:
            heads.append(bytes(memoryview(packet)[:_HEAD]))
        if is_decoding:
            frames += packet.decode()
            if not packet.is_discard:
                frames += decoder.decode(None)
                is_decoding, source.blank = False, payload
    if not frames:
        return None
    times, is_keyframe, is_hidden, offsets = ints(rows).T
    if payload:  # a parser may have taken the flags from the zeros
        is_keyframe = ints([entry.is_keyframe for entry in stream.index_entries])
    found = Packets(frames[0], times, is_keyframe, is_hidden)
    if not _are_in_order(found, decoder.has_b_frames):
        return None
    if codec in ("h264", "hevc"):
        heads = _heads_at(item, offsets[is_keyframe != 0]) if payload else heads
        if any(_changes_parameters(head, codec, decoder.extradata or b"") for head in heads):
            return None
    return found


def _are_in_order(packets: Packets, has_b_frames: bool) -> bool:
    times, shown = packets.times, packets.shown_times
    if not len(packets.is_keyframe) == len(np.unique(times)) == len(times):
        return False
    # A raw stream that was copied into a container has its B-frames timed in the order of decoding.
    is_mistimed = has_b_frames and (np.diff(times) > 0).all()
    is_cut = not packets.is_keyframe[0] or not len(shown) or shown[0] < times[0]
    return not is_mistimed and not is_cut


def _heads_at(item: Item, offsets: Ints) -> list[bytes]:
    size = min(_HEAD, item.size)
    starts = np.clip(offsets, 0, item.size - size)
    pairs = zip(item.read_runs(starts, size), (offsets - starts).tolist(), strict=True)
    return [run[skipped:].tobytes() for run, skipped in pairs]


def _changes_parameters(head: bytes, codec: str, header: bytes) -> bool:
    """Whether a keyframe brings parameter sets other than the header's, as joined videos do.

    A decoder keeps those for later keyframes, and so a seek would give other pixels.
    """
    at = 0
    while at + 4 < len(head):  # each unit has its size, in four bytes, and then its type
        size, first = int.from_bytes(head[at : at + 4], "big"), head[at + 4]
        is_set = first & 31 in (7, 8) if codec == "h264" else first >> 1 & 63 in (32, 33, 34)
        if is_set and head[at + 4 : at + 4 + size].rstrip(b"\0") not in header:
            return True
        at += 4 + size
    return False
