"""From what was seen to findings, each with its remedy as code."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch.utils import data

from stoker.diagnosis.anatomy import Anatomy, is_iterable
from stoker.diagnosis.places import Line, definition
from stoker.diagnosis.timing import Timing
from stoker.errors import DataError
from stoker.formats import registry
from stoker.loader import routing
from stoker.loader.known import as_table
from stoker.loader.loader import DataLoader
from stoker.steps.transform.known import NotKnown
from stoker.storage.settings import size_text

_MATTERS = 0.2  # the share of the time from which a kind of work is named
_LONG_LIST = 100_000
_MORE_STEPS = "  # add what else your Dataset does with .map(...)"


@dataclass(frozen=True)
class Finding:
    """`gain` is the measured ratio of rates with and without the remedy, and None if untried."""

    code: str
    file: str | None
    line: int | None
    evidence: str
    remedy: str
    gain: float | None = None
    measured: str | None = None  # what was compared for the gain

    def at(self, line: Line | None) -> "Finding":
        return (
            self if self.file or line is None else replace(self, file=line.file, line=line.number)
        )


def finding(code: str, line: Line | None, evidence: str, remedy: str) -> Finding:
    return Finding(code, None, None, evidence, remedy).at(line)


def is_ours(loader: Any) -> bool:
    """Whether Stoker's own engine reads the data."""
    return isinstance(loader, DataLoader) and routing.recipe_for(loader)[0] is not None


def rebuilt(
    loader: Any, dataset: str = "loader.dataset", kind: str = "stoker.DataLoader", **changes: Any
) -> str:
    """Code that makes a loader like this one."""
    options: dict[str, Any] = {"batch_size": loader.batch_size}
    if dataset != "loader.dataset":
        options = {
            "batch_size": loader.batch_size or 1,
            "shuffle": not isinstance(loader.sampler, data.SequentialSampler),
        }
    elif type(loader.sampler) is data.RandomSampler:
        options["shuffle"] = True
    elif loader.batch_size is None and loader.batch_sampler is not None:
        options = {"batch_sampler": _Code("loader.batch_sampler")}
    elif not is_iterable(loader) and type(loader.sampler) is not data.SequentialSampler:
        options["sampler"] = _Code("loader.sampler")
    if loader.drop_last:
        options["drop_last"] = True
    if dataset == "loader.dataset":
        if not getattr(loader.collate_fn, "__module__", "").startswith(("torch.", "stoker.")):
            options["collate_fn"] = _Code("loader.collate_fn")
        if loader.worker_init_fn:
            options["worker_init_fn"] = _Code("loader.worker_init_fn")
    arguments = ", ".join(
        [
            dataset,
            *(
                f"{name}={value!r}"
                for name, value in (options | changes).items()
                if value is not ...
            ),
        ]
    )
    return f"loader = {kind}({arguments})"


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def from_anatomy(loader: Any, anatomy: Anatomy) -> Iterator[Finding]:
    shares, lines, rows = anatomy.shares, anatomy.lines, max(anatomy.watched_rows, 1)
    if anatomy.listed and shares["tensor"] > _MATTERS / 2:
        evidence = (
            f"a tensor is made of a list of arrays, value by value: {shares['tensor']:.0%} of "
            "the time"
        )
        yield finding(
            "tensor-from-list",
            anatomy.listed,
            evidence,
            "tensor = torch.from_numpy(np.stack(arrays))",
        )
    if is_ours(loader):
        return
    opens = sum(anatomy.opened.values()) / rows
    if opens > 0.5 and shares["load"] > _MATTERS:
        evidence = (
            f"{opens:.2g} files are opened for each sample, and loading them takes "
            f"{shares['load']:.0%} of the time"
        )
        remedy = _known_remedy(loader) or _table_remedy(
            loader, _opening(list(anatomy.opened), anatomy)
        )
        yield finding("per-sample-load", lines.get("load"), evidence, remedy)
    calls = sum(read.calls for read in anatomy.reads.values()) / rows
    if calls > 0.5 and shares["h5py"] > _MATTERS:
        remedy = _table_remedy(
            loader, _opening(list({path: None for path, _ in anatomy.reads}), anatomy)
        )
        evidence = (
            f"calls of h5py, {calls:.2g} for each sample, take {shares['h5py']:.0%} of the time"
        )
        yield finding("h5py-row-reads", lines.get("h5py"), evidence, remedy)
        (_, name), worst = max(anatomy.reads.items(), key=lambda pair: pair[1].decoded)
        if (factor := worst.decoded / max(worst.delivered, 1)) >= 4 and not isinstance(
            loader.sampler, data.SequentialSampler
        ):
            each = size_text(worst.decoded / worst.calls), size_text(worst.delivered / worst.calls)
            evidence = (
                f"a read of {name!r} touches compressed chunks of {each[0]} for {each[1]}, a "
                f"factor of {factor:,.0f}"
            )
            yield finding("chunk-waste", worst.line, evidence, remedy)
    if shares["transform"] > _MATTERS:
        remedy = _known_remedy(loader) or (
            "table = stoker.open({'x': images, 'y': labels}).transform('x', transform)\n"
            + rebuilt(loader, "table.as_tuple('x', 'y')")
        )
        evidence = f"transforms run on one sample at a time: {shares['transform']:.0%} of the time"
        yield finding("per-sample-transform", lines.get("transform"), evidence, remedy)


def stream_remedy(loader: Any, anatomy: Anatomy | None) -> str:
    paths = [path for path in anatomy.opened if registry.by_extension(path)] if anatomy else []
    if not paths:
        return (
            "# In __iter__, take only this worker's files:\ninfo = "
            "torch.utils.data.get_worker_info()\nfiles = files[info.id :: info.num_workers] "
            "if info else files"
        )
    return f"stream = stoker.stream({_source(paths)!r}){_MORE_STEPS}\n" + rebuilt(
        loader, "stream", shuffle=...
    )


def from_timing(loader: Any, timing: Timing, anatomy: Anatomy | None) -> Iterator[Finding]:
    dataset, workers = loader.dataset, loader.num_workers
    if timing.repeats:
        evidence = (
            f"all {workers} workers gave the same batches, so each sample comes {workers} times "
            "an epoch"
        )
        yield finding(
            "repeated-stream",
            definition(dataset, "__iter__"),
            evidence,
            stream_remedy(loader, anatomy),
        )
    if timing.disk_bytes > 1e6 and timing.cpu_share < 0.5:
        evidence = (
            f"{size_text(timing.disk_bytes)} came from the disk, and loading was running "
            f"{timing.cpu_share:.0%} of the time"
        )
        remedy = "# Keep more reads in flight, or copy the data to a faster disk.\n"
        remedy += rebuilt(loader, num_workers=max(8, 2 * workers), worker_method="thread")
        yield finding(
            "disk-bound",
            anatomy.hottest[0][0] if anatomy and anatomy.hottest else None,
            evidence,
            remedy,
        )
    while (
        workers and getattr(loader, "worker_method", "process") == "process" and dataset is not None
    ):
        for name, value in getattr(dataset, "__dict__", {}).items():
            if isinstance(value, list | dict) and len(value) >= _LONG_LIST and name != "indices":
                size = len(value) * (8 + sum(map(sys.getsizeof, islice(value, 100))) / 100)
                evidence = (
                    f"{type(dataset).__name__}.{name} is {len(value):,} Python objects (an "
                    f"estimated {size_text(size)} "
                    "or more), and each worker copies those that it touches. Workers held "
                    f"{size_text(timing.worker_bytes)} of their own after this short run"
                )
                remedy = (
                    f"self.{name} = np.array(self.{name})  # one array for each part, if items "
                    "have parts"
                )
                yield finding("worker-memory", definition(dataset, "__init__"), evidence, remedy)
                return
        dataset = getattr(dataset, "dataset", None)


def _known_remedy(loader: Any) -> str | None:
    try:
        as_table(loader.dataset)
    except NotKnown:
        return None
    return rebuilt(loader)


def _table_remedy(loader: Any, opening: str) -> str:
    return f"table = {opening}{_MORE_STEPS}\n{rebuilt(loader, 'table')}"


def _source(paths: list[str]) -> str:
    """A glob for files like these."""
    folder = os.path.commonpath([os.path.dirname(path) for path in paths])
    depth = os.path.relpath(paths[0], folder).count(os.sep)
    name = os.path.basename(paths[0])
    stem, extension = os.path.splitext(name)
    extension = (
        os.path.splitext(stem)[1] + extension if extension in registry.COMPRESSED else extension
    )
    return os.path.join(folder, *["*"] * depth, f"*{extension}")


def _opening(paths: list[str], anatomy: Anatomy) -> str:
    """The call of `stoker.open` for what was read."""
    extension = os.path.splitext(
        max(paths, key=lambda path: os.path.exists(path) and os.path.getsize(path))
    )[1]
    paths = [path for path in paths if path.endswith(extension)]
    arguments = [repr(paths[0] if len(paths) == 1 else _source(paths))]
    reads = {name: read for (path, name), read in anatomy.reads.items() if path in paths}
    whole = len(paths) > anatomy.watched_rows / 2
    if reads:
        length = max(reads.values(), key=lambda read: read.delivered).length
        arguments.append(
            repr([name for name, read in reads.items() if whole or read.length == length])
        )
    try:
        form = registry.of_file(paths[0]).name
    except DataError:
        return f"stoker.open({arguments[0]}, dtype='uint8', rows='file')"
    arguments += ["rows='file'"] * (whole and form in ("hdf5", "npy", "npz"))
    arguments += ["ragged=['image']"] * (form == "image")
    return f"stoker.open({', '.join(arguments)})"
