"""Reads a profile of a loader: the share of each stage, each kind of work and each line."""

import math
import os
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, get_args

import psutil

from stoker.diagnosis import timing, user_lines
from stoker.diagnosis.kinds_of_work import BUILT_IN, KEPT_KINDS, FunctionId, functions_by_work
from stoker.diagnosis.user_lines import Line
from stoker.runtime import threads
from stoker.usercode.known_calls import Work

_STAGES = ("fetching", "transforms", "collate", "hand-over")
_MOST_LINES = 6
_HOT_SHARE = 0.03  # the share of the time from which a line is listed

_NOT_LOADING = ("<frozen importlib", os.path.dirname(psutil.__file__))
_KINDS = (*KEPT_KINDS, *get_args(Work))  # where they are nested, the first one counts

Known = dict[str, set[FunctionId]]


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
    identity: FunctionId


class _Sample(NamedTuple):
    stage: str
    kind: str | None
    line: Line | None
    seconds: float


def summary(records: list[tuple[list[str], float]], collate: str) -> Profile:
    """Sums up pyinstrument's records of a call of `timed`. `collate` names the `collate_fn`."""
    samples, known = [], functions_by_work()
    for stack, seconds in records:
        if frames := _loaders_frames(stack):
            kind = _kind(frames, known, get_args(Work))
            stage = _stage(frames, kind, collate, known)
            if stage != "collate":  # a batch never comes again, so nothing of it is kept
                kind = _kind(frames, known, KEPT_KINDS) or kind
            line = user_lines.innermost([(frame.file, frame.number) for frame in frames])
            samples.append(_Sample(stage, kind, line, seconds))
    total = sum(sample.seconds for sample in samples) or math.inf

    stages = {name: sum(s.seconds for s in samples if s.stage == name) / total for name in _STAGES}
    kinds = {name: sum(s.seconds for s in samples if s.kind == name) / total for name in _KINDS}
    lines = {}
    for kind in _KINDS:
        ranked = _ranked(_by_line([sample for sample in samples if sample.kind == kind]))
        if line := next((line for line, _ in ranked if line), None):
            lines[kind] = line
    return Profile(stages, kinds, lines, hottest(_by_line(samples)))


def hottest(seconds: dict[Line | None, float]) -> list[tuple[Line, float]]:
    """The costliest lines, with their shares of all the seconds."""
    total, ranked = sum(seconds.values()), _ranked(seconds)[:_MOST_LINES]
    return [(line, spent / total) for line, spent in ranked if line and spent > _HOT_SHARE * total]


def _by_line(samples: list[_Sample]) -> dict[Line | None, float]:
    seconds: dict[Line | None, float] = defaultdict(float)
    for sample in samples:
        seconds[sample.line] += sample.seconds
    return seconds


def _ranked(seconds: dict[Line | None, float]) -> list[tuple[Line | None, float]]:
    return sorted(seconds.items(), key=lambda pair: pair[1], reverse=True)


def _loaders_frames(stack: list[str]) -> list[_StackFrame]:
    """The frames below `timed`, and none if the time went into measuring or importing."""
    frames = [_parse(text) for text in stack]
    ours = [n for n, frame in enumerate(frames) if frame.file == timing.__file__]
    below = frames[ours[-1] + 1 :] if ours else []
    return [] if any(frame.file.startswith(_NOT_LOADING) for frame in below) else below


def _parse(text: str) -> _StackFrame:
    """Parses one frame of a pyinstrument record.

    pyinstrument writes a function, its file and first line, then attributes, such as a line.
    """
    identity, *attributes = text.split("\x01")
    function, file, first = [*identity.split("\x00"), "", "0"][:3]
    number = next((each[1:] for each in attributes if each.startswith("l")), first)
    function_id: FunctionId = (
        file,
        function.rpartition(".")[2] if file == BUILT_IN else _int(first),
    )
    return _StackFrame(file, function, _int(number), function_id)


def _int(text: str) -> int:
    return int(text) if text.isdigit() else 0


def _kind(frames: list[_StackFrame], known: Known, kinds: tuple[str, ...]) -> str | None:
    identities = {frame.identity for frame in frames}
    return next((kind for kind in kinds if identities & known[kind]), None)


def _stage(frames: list[_StackFrame], kind: str | None, collate: str, known: Known) -> str:
    # The function that the outermost fetch of a batch is in the middle of calling.
    calls = (
        inner.function for outer, inner in pairwise(frames) if outer.identity in known["fetch"]
    )
    called = next(calls, "")
    if called in (collate, "collate", "default_collate") and called != "__getitem__":
        return "collate"
    if kind == "transform":
        return "transforms"
    if any(frame.identity in known["fetch"] or frame.file == threads.__file__ for frame in frames):
        return "fetching"
    return "hand-over"
