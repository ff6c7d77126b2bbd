"""Reads a profile of a loader: the share of each stage, each kind of work and each line."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from stoker.diagnosis import places
from stoker.diagnosis.places import Line
from stoker.runtime import threads

_STAGES = ("fetching", "transforms", "collate", "hand-over")
_MOST_LINES = 6
_HOT_SHARE = 0.03  # the share of the time from which a line is listed

# These patterns are searched for in a frame's label: its file, a NUL and its function.
_FETCH = r"(fetch.py\0fetch|jobs.py\0results)$"
_KINDS = {
    "transform": r"torchvision.transforms|albumentations|kornia|stoker.steps.(map|transform)",
    "h5py": r"h5py.*\0__getitem__",
    "load": (
        r"serialization.py\0load|npyio.*\0(load|__getitem__)|h5py.*files.py|"
        r"PIL.Image\w*.py\0(open|load)|>\0(open|.*Reader.read)$"
    ),
    "tensor": r">\0.*\b(as_)?tensor$",
}


@dataclass(frozen=True)
class Profile:
    """Where a loader's time goes. All numbers are shares of the profiled time."""

    stages: dict[str, float]
    kinds: dict[str, float]
    lines: dict[str, Line]  # the user's line behind each kind of work
    hottest: list[tuple[Line, float]]


class _StackFrame(NamedTuple):
    file: str
    function: str
    number: int

    @property
    def label(self) -> str:
        return f"{self.file}\0{self.function}"


class _Sample(NamedTuple):
    stage: str
    kind: str | None
    line: Line | None
    seconds: float


def summary(records: list[tuple[list[str], float]], collate: str) -> Profile:
    """Sums up pyinstrument's records of a call of `timed`. `collate` names the `collate_fn`."""
    samples = []
    for stack, seconds in records:
        if frames := _loaders_frames(stack):
            kind = _kind(frames)
            line = places.innermost([(frame.file, frame.number) for frame in frames])
            samples.append(_Sample(_stage(frames, kind, collate), kind, line, seconds))
    total = sum(sample.seconds for sample in samples) or math.inf

    stages = {name: sum(s.seconds for s in samples if s.stage == name) / total for name in _STAGES}
    kinds = {name: sum(s.seconds for s in samples if s.kind == name) / total for name in _KINDS}
    lines = {}
    for kind in _KINDS:
        ranked = _ranked_lines([sample for sample in samples if sample.kind == kind])
        if line := next((line for line, _ in ranked if line), None):
            lines[kind] = line
    ranked = _ranked_lines(samples)[:_MOST_LINES]
    hottest = [
        (line, spent / total) for line, spent in ranked if line and spent > _HOT_SHARE * total
    ]
    return Profile(stages, kinds, lines, hottest)


def _ranked_lines(samples: list[_Sample]) -> list[tuple[Line | None, float]]:
    """Lines with their seconds, the costliest first."""
    seconds: dict[Line | None, float] = defaultdict(float)
    for sample in samples:
        seconds[sample.line] += sample.seconds
    return sorted(seconds.items(), key=lambda pair: pair[1], reverse=True)


def _loaders_frames(stack: list[str]) -> list[_StackFrame]:
    """The frames below `timed`, and none if the time went into measuring or importing."""
    frames = [_parse(text) for text in stack]
    ours = [n for n, frame in enumerate(frames) if frame.file.endswith("timing.py")]
    below = frames[ours[-1] + 1 :] if ours else []
    return [] if _matches("psutil|importlib", below) else below


def _parse(text: str) -> _StackFrame:
    """Parses one frame of a pyinstrument record.

    pyinstrument writes a function, its file and first line, then attributes, such as a line.
    """
    identity, *attributes = text.split("\x01")
    function, file, first = [*identity.split("\x00"), "", "0"][:3]
    number = next((each[1:] for each in attributes if each.startswith("l")), first)
    return _StackFrame(file, function, int(number) if number.isdigit() else 0)


def _matches(pattern: str, frames: list[_StackFrame]) -> bool:
    return any(re.search(pattern, frame.label) for frame in frames)


def _kind(frames: list[_StackFrame]) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if _matches(pattern, frames)), None)


def _stage(frames: list[_StackFrame], kind: str | None, collate: str) -> str:
    called = _called_by_fetch(frames)
    if called in (collate, "collate", "default_collate") and called != "__getitem__":
        return "collate"
    if kind == "transform":
        return "transforms"
    if _matches(_FETCH, frames) or _matches(re.escape(threads.__file__), frames):
        return "fetching"
    return "hand-over"


def _called_by_fetch(frames: list[_StackFrame]) -> str:
    """The function that the outermost fetch of a batch is in the middle of calling."""
    for outer, inner in pairwise(frames):
        if re.search(_FETCH, outer.label):
            return inner.function
    return ""
