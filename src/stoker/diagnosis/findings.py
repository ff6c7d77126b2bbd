"""Turns measurements into findings, each with its evidence and its remedy."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from stoker.diagnosis import remedies
from stoker.diagnosis.anatomy import Anatomy
from stoker.diagnosis.comparing import Verdict
from stoker.diagnosis.loaders import (
    fetches_single_rows,
    has_worker_processes,
    is_iterable,
    is_sequential,
    reads_a_table,
)
from stoker.diagnosis.timing import Timing
from stoker.diagnosis.user_lines import Line, definition
from stoker.loader.loader import DataLoader
from stoker.runtime.settings import size_text

_MIN_SHARE = 0.2  # the share of the time from which a kind of work is named
_LONG_LIST = 100_000
_SEE_EXPLAIN = "print(loader.explain())  # says what keeps this Dataset from a faster path"
_LATER_EPOCHS = (
    ". Stoker can keep the results of calls that come again, if they fit in memory. It mostly "
    "starts in the second epoch, so expect that gain from the third on, and not in the first"
)


@dataclass(frozen=True)
class Finding:
    """One cause of slowness, with the evidence for it and code that remedies it.

    `verdict` says how the remedy's batches compared with the user's: "identical", "same rows" (with
    other random draws), or "sketch" if that was not shown. Only the first two have a `gain`, the
    ratio of the whole loaders' rates with and without it.
    """

    code: str
    file: str | None
    line: int | None
    evidence: str
    remedy: str
    gain: float | None = None
    measured: str | None = None  # what was compared for the gain
    verdict: Verdict = "sketch"
    alternatives: tuple[str, ...] = ()  # to try in turn, if the remedy does not give the same rows
    compared: str | None = None  # how much of the data the verdict rests on
    gains_later: bool = False  # whether the remedy keeps results, which a short trial cannot show

    def at(self, line: Line | None) -> "Finding":
        """Returns the finding located at this line, unless it has a location already."""
        if self.file or line is None:
            return self
        return replace(self, file=line.file, line=line.number)


def finding(code: str, line: Line | None, evidence: str, remedy: str) -> Finding:
    return Finding(code, None, None, evidence, remedy).at(line)


def from_timing(loader: Any, timing: Timing, anatomy: Anatomy | None) -> Iterator[Finding]:
    """Yields the findings that show when the loader runs unchanged."""
    if timing.repeats:
        yield _repeated_stream(loader, anatomy)
    if timing.disk_bytes > 1e6 and timing.cpu_share < 0.5:
        yield _disk_bound(loader, timing, anatomy)
    if has_worker_processes(loader) and (long_list := _long_list(loader.dataset)):
        dataset, name = long_list
        yield _worker_memory(dataset, name, timing)


def from_anatomy(loader: Any, anatomy: Anatomy) -> Iterator[Finding]:
    """Yields the findings that show in the loader's profile and calls."""
    if reads_a_table(loader):
        return
    # Stoker's loader has done what it can for this dataset already, and says why in `explain`.
    is_stokers = isinstance(loader, DataLoader)
    remedy = _SEE_EXPLAIN if is_stokers else remedies.changed_import(loader)
    yield from _tensor_from_list(anatomy, remedy)
    if is_iterable(loader):
        yield from _per_row_parsing(loader, anatomy)
        return
    yield from _per_sample_load(loader, anatomy, remedy)
    yield from _per_sample_tokenizing(loader, anatomy, remedy)
    yield from _h5py_row_reads(loader, anatomy, remedy)
    yield from _per_sample_transform(anatomy, remedy)
    yield from _frame_row_reads(anatomy, remedy)


def redundant_decode(loader: Any, alone: float, shared: float, anatomy: Anatomy | None) -> Finding:
    """Returns the finding that each worker reads the whole stream to keep only its share.

    `alone` and `shared` are the bytes read for a row by a lone worker and by one of all.
    """
    evidence = (
        f"one of {loader.num_workers} workers reads {shared:,.0f} bytes for each sample that it "
        f"keeps, and a lone one {alone:,.0f}"
    )
    return _unsplit_stream("redundant-decode", evidence, loader, anatomy)


def not_input_bound(step_seconds: float, batch_seconds: float) -> Finding:
    evidence = f"a step takes {1e3 * step_seconds:.3g} ms, and a batch {1e3 * batch_seconds:.3g} ms"
    remedy = "# Leave the loader as it is, and profile the step."
    return finding("not-input-bound", None, evidence, remedy)


def unexplained_time(
    loader: Any, hottest: list[tuple[Line, float]], stages: dict[str, float]
) -> Finding:
    """Returns the finding that says where the time goes, for want of a known cause."""
    shares = [(f"{os.path.basename(line.file)}:{line.number}", share) for line, share in hottest]
    remedy = "# Make these lines cheaper, or do once, before training, what is not random in them."
    if sum(share for _, share in hottest) <= _MIN_SHARE:
        total = sum(stages.values())
        shares += [(name, seconds / total) for name, seconds in stages.items() if seconds]
        remedy = "# Little of it is in your own lines. Try larger batches, or more cores."
    if isinstance(loader, DataLoader):
        remedy += "\nprint(loader.explain())  # after an epoch, says what was made quicker"
    places = ", ".join(f"{place} ({share:.0%})" for place, share in shares)
    evidence = f"no known cause was found, and the time goes to {places}"
    if not shares:
        evidence = "loading could be quicker, but no profile of it was taken"
        remedy = "# Give the doctor more `seconds`."
    return finding("unexplained-time", hottest[0][0] if hottest else None, evidence, remedy)


def _repeated_stream(loader: Any, anatomy: Anatomy | None) -> Finding:
    workers = loader.num_workers
    evidence = (
        f"all {workers} workers give the same rows, so each sample comes {workers} times an epoch"
    )
    return _unsplit_stream("repeated-stream", evidence, loader, anatomy)


def _unsplit_stream(code: str, evidence: str, loader: Any, anatomy: Anatomy | None) -> Finding:
    opened = anatomy.calls.opened if anatomy else ()
    remedy, *others = remedies.for_stream(loader, opened, is_unsplit=True)
    found = finding(code, definition(loader.dataset, "__iter__"), evidence, remedy)
    return replace(found, alternatives=tuple(others))


def _per_row_parsing(loader: Any, anatomy: Anatomy) -> Iterator[Finding]:
    if (share := anatomy.profile.kinds["parse"]) > _MIN_SHARE:
        evidence = f"decompressing and parsing, a line at a time, take {share:.0%} of the time"
        ways = remedies.for_stream(loader, anatomy.calls.opened, is_unsplit=False)
        remedy, *others = ways or ["# stoker.stream(files) decodes and parses on all cores."]
        line = anatomy.profile.lines.get("parse")
        yield replace(
            finding("per-row-parsing", line, evidence, remedy), alternatives=tuple(others)
        )


def _disk_bound(loader: Any, timing: Timing, anatomy: Anatomy | None) -> Finding:
    evidence = (
        f"{size_text(timing.disk_bytes)} came from the disk, "
        f"and loading was running {timing.cpu_share:.0%} of the time"
    )
    remedy = "# Keep more reads in flight, or copy the data to a faster disk.\n"
    remedy += remedies.with_workers(loader, max(8, 2 * loader.num_workers), threads=True)
    hottest = anatomy.profile.hottest if anatomy else []
    return finding("disk-bound", hottest[0][0] if hottest else None, evidence, remedy)


def _long_list(dataset: Any) -> tuple[Any, str] | None:
    """Finds a long list or dict in the dataset or one that it wraps. Returns its owner and name."""
    while dataset is not None:
        for name, value in getattr(dataset, "__dict__", {}).items():
            if isinstance(value, list | dict) and len(value) >= _LONG_LIST and name != "indices":
                return dataset, name
        dataset = getattr(dataset, "dataset", None)
    return None


def _worker_memory(dataset: Any, name: str, timing: Timing) -> Finding:
    items = vars(dataset)[name]
    # An item takes a pointer and its object, whose size is estimated from the first hundred.
    item_bytes = 8 + sum(map(sys.getsizeof, islice(items, 100))) / 100
    evidence = (
        f"{type(dataset).__name__}.{name} is {len(items):,} Python objects "
        f"(an estimated {size_text(len(items) * item_bytes)} or more), "
        "and each worker copies those that it touches. "
        f"Workers held {size_text(timing.worker_bytes)} of their own after this short run"
    )
    remedy = (
        f"# In __init__, with an array for each part of an item: self.{name} = np.array({name})"
    )
    return finding("worker-memory", definition(dataset, "__init__"), evidence, remedy)


def _tensor_from_list(anatomy: Anatomy, remedy: str) -> Iterator[Finding]:
    line, share = anatomy.calls.listed, anatomy.profile.kinds["tensor"]
    if line and share > _MIN_SHARE / 2:
        evidence = f"a tensor is made of a list of arrays, value by value: {share:.0%} of the time"
        remedy += "\n# Or, on that line: torch.from_numpy(np.stack(arrays))"
        yield finding("tensor-from-list", line, evidence, remedy)


def _per_sample_load(loader: Any, anatomy: Anatomy, remedy: str) -> Iterator[Finding]:
    calls, kinds = anatomy.calls, anatomy.profile.kinds
    share = kinds["reader"] + kinds["load"]
    per_row = calls.opened.total() / max(calls.rows, 1)
    if per_row > 0.5 and share > _MIN_SHARE:
        evidence = (
            f"{per_row:.2g} files are opened for each sample, "
            f"and loading them takes {share:.0%} of the time"
        )
    elif kinds["reader"] > _MIN_SHARE:  # one that is written in C opens its files unseen
        evidence = f"files are read for each sample: {kinds['reader']:.0%} of the time"
    else:
        return
    line = anatomy.profile.lines.get("reader" if kinds["reader"] > kinds["load"] else "load")
    found = finding("per-sample-load", line, evidence, remedy)
    yield _with_later_gain(loader, found) if kinds["reader"] else found


def _per_sample_tokenizing(loader: Any, anatomy: Anatomy, remedy: str) -> Iterator[Finding]:
    if (share := anatomy.profile.kinds["tokenizer"]) > _MIN_SHARE:
        evidence = f"texts are tokenized anew in every epoch: {share:.0%} of the time"
        line = anatomy.profile.lines.get("tokenizer")
        yield _with_later_gain(loader, finding("per-sample-tokenizing", line, evidence, remedy))


def _with_later_gain(loader: Any, found: Finding) -> Finding:
    if not fetches_single_rows(loader) or not getattr(loader, "optimize", True):
        return found
    return replace(found, evidence=found.evidence + _LATER_EPOCHS, gains_later=True)


def _h5py_row_reads(loader: Any, anatomy: Anatomy, remedy: str) -> Iterator[Finding]:
    """Yields findings for h5py reads of single rows, and for chunks that they decode in vain."""
    calls, share = anatomy.calls, anatomy.profile.kinds["h5py"]
    per_row = sum(read.calls for read in calls.reads.values()) / max(calls.rows, 1)
    if per_row <= 0.5 or share <= _MIN_SHARE:
        return
    evidence = f"calls of h5py, {per_row:.2g} for each sample, take {share:.0%} of the time"
    found = finding("h5py-row-reads", anatomy.profile.lines.get("h5py"), evidence, remedy)
    opens_its_files = calls.opened.total() > calls.rows / 2  # a kept chain starts at the opening
    yield _with_later_gain(loader, found) if opens_its_files else found

    (_, name), worst = max(calls.reads.items(), key=lambda pair: pair[1].decoded)
    factor = worst.decoded / max(worst.delivered, 1)
    if factor >= 4 and not is_sequential(loader):
        decoded = size_text(worst.decoded / worst.calls)
        delivered = size_text(worst.delivered / worst.calls)
        evidence = (
            f"a read of {name!r} touches compressed chunks of {decoded} for {delivered}, "
            f"a factor of {factor:,.0f}"
        )
        yield finding("chunk-waste", worst.line, evidence, remedy)


def _per_sample_transform(anatomy: Anatomy, remedy: str) -> Iterator[Finding]:
    line, share = anatomy.profile.lines.get("transform"), anatomy.profile.kinds["transform"]
    if share > _MIN_SHARE:
        evidence = f"transforms run on one sample at a time: {share:.0%} of the time"
        yield finding("per-sample-transform", line, evidence, remedy)


def _frame_row_reads(anatomy: Anatomy, remedy: str) -> Iterator[Finding]:
    if (share := anatomy.profile.kinds["frame"]) > _MIN_SHARE:
        evidence = f"a data frame is indexed for each sample: {share:.0%} of the time"
        yield finding("frame-row-reads", anatomy.profile.lines.get("frame"), evidence, remedy)
