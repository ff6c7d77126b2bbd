"""Describes a loader's data and order for `state_dict`, and checks a saved state against them."""

import os
import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from stoker.arrays import sections_of
from stoker.errors import unless_unreadable
from stoker.loader.config import LoaderConfig
from stoker.loader.state.file_marks import mark_files
from stoker.order.sampler import OrderSampler
from stoker.order.torch_samplers import name_of_order
from stoker.query.step import Step
from stoker.steps.mix.step import Mix
from stoker.steps.pack.step import Pack
from stoker.steps.stored import Stored
from stoker.steps.subset import Subset
from stoker.storage.files import File
from stoker.streams import flow
from stoker.streams.stream import Stream, plan_of
from stoker.table.chain import Chain, last_step
from stoker.usercode.bytecode import literals_in

_SAMPLE = 1024  # bytes each side of a file's middle that go into a checksum
_SHUFFLES = {False: "sequential", True: "shuffle", "block": "block"}


def describe_data(dataset: Any) -> dict[str, Any]:
    """Returns a fingerprint of the dataset, which stays the same when its files are moved."""
    sized = not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__")
    found: dict[str, Any] = {"rows": len(dataset) if sized else None, "contents": None}
    if isinstance(dataset, Stream):
        plan = plan_of(dataset)
        found |= {"contents": _files_of(plan), "steps": _steps_of(plan)}
        mixtures = [stage for stage in plan.all_stages() if isinstance(stage, flow.Mixture)]
        plans = [inner for mixture in mixtures for inner in mixture.plans] or [plan]
        paths = [path for each in plans for path in each.paths]
    elif isinstance(dataset, Chain):
        steps = list(last_step(dataset).walk())
        found["contents"] = _checksum(mark for step in steps for mark in _step_fingerprints(step))
        sources = dict.fromkeys(step.source for step in steps if isinstance(step, Stored))
        paths = list(dict.fromkeys(x for each in sources for x in each.segments.paths if x))
    else:
        return found
    return found | {name: _checksum(marks) for name, marks in mark_files(paths).items()}


def describe_order(config: LoaderConfig) -> dict[str, Any]:
    """Returns the options that must not change if a saved position is to mean the same rows."""
    found: dict[str, Any] = {"seed": config.seed, "num_batches": config.num_batches}
    if isinstance(sampler := config.row_sampler, OrderSampler):
        if grouping := sampler.grouping:  # the limits on a batch decide the whole order
            found |= {"batch_size": grouping.batch_size, "max_tokens": grouping.max_tokens}
            found["lengths"] = f"{grouping.checksum:08x}, drop_last={bool(sampler.drop_last)}"
        return found | {"order": _order_name(sampler)}
    if order := name_of_order(sampler):
        return found | {"order": order}
    # Any other order resumes by counting batches, so they must be cut in the same way.
    stream = isinstance(config.dataset, Stream)
    found["batch_size"] = config.batch_size
    found["world_size"] = config.ranks[1] if config.shard or not stream else 1
    if config.iterable and not stream:
        found["num_workers"] = config.num_workers
    return found | {"order": "as it comes" if config.iterable else type(sampler).__name__}


def check(saved: Mapping[str, Any], current: Mapping[str, Any], any_seed: bool) -> None:
    """Raises unless `saved` is a valid state that agrees with the description `current`.

    With `any_seed`, the saved seed may differ, as the loader is going to adopt it.
    """
    ignored = set()
    if any_seed and saved.get("seed") is not None:
        ignored.add("seed")
    if not saved["batch"] and not current["num_batches"]:  # between epochs, batches may change
        ignored |= {"batch_size", "world_size", "num_workers", "steps", "max_tokens", "lengths"}
    ignored |= {"steps", "files", "local_files"} - saved.keys()  # optional in this format
    differences = "".join(
        f"  {name}: saved {saved.get(name)!r}, current {value!r}\n"
        for name, value in current.items()
        if name not in ignored and saved.get(name) != value
    )
    if differences:
        raise ValueError(
            f"the state is from a loader with other data or another order:\n{differences}"
            "Make the loader and its files as they were, or start the epoch again with set_epoch."
        )


def _files_of(plan: flow.StreamPlan) -> str:
    ends = plan.paths[0], plan.paths[len(plan.paths) - 1]
    return _checksum([len(plan.paths), *map(_file_fingerprint, ends)])


def _steps_of(plan: flow.StreamPlan) -> str:
    """Describes all that decides which rows of its files a stream gives, and in what order."""
    reader, *options = plan.source.recipe
    words = [f"reader({_function_fingerprint(reader)})"] if reader else []
    words += [f"options({_checksum(options)})"] if options else []
    for stage in plan.stages:
        match stage:
            case flow.Filter(step):
                words.append(f"filter({_function_fingerprint(step.test)})")
            case flow.Shuffle(number) | flow.Repeat(number):
                words.append(f"{type(stage).__name__.lower()}({number})")
            case flow.PackRows(_, packing):
                words.append(f"pack({packing.length}, {bool(packing.split)})")
            case flow.Mixture(plans, shares, rows, seed):
                sources = _checksum([(_files_of(inner), _steps_of(inner)) for inner in plans])
                words.append(f"mix({sources}, {_checksum([shares.weights])}, {rows}, {seed})")
    return ".".join(words)


def _function_fingerprint(function: Any) -> str:
    """A checksum of the numbers, text and comparisons that are written in a function.

    Its bytecode would differ between versions of Python, and the values that it refers to may
    change as it runs. Either would refuse a state that is sound.
    """
    found: list[Any] = []
    while isinstance(function, partial):
        found += [*function.args, *function.keywords.values()]
        function = function.func
    found += getattr(function, "__defaults__", None) or ()
    literals = {repr(value) for value in found if type(value) in (int, float, str)}
    if hasattr(function, "__code__"):
        literals |= literals_in(function.__code__)
    return _checksum(sorted(literals))


def _order_name(sampler: OrderSampler) -> str:
    if (sums := sampler.sums) is None:
        return _SHUFFLES[sampler.shuffle] + " by length" * bool(sampler.grouping)
    # Up to 64 of the running sums stand for the weights.
    mark = sums[:: len(sums) // 64 + 1].sum() / sums[-1]
    return f"weights {mark:.12g}"


def _step_fingerprints(step: Step) -> Iterable[Any]:
    """Returns small samples of what a step stores or selects, to go into a checksum."""
    if isinstance(step, Subset):
        rows = step.rows
        return [repr(rows) if isinstance(rows, range) else rows]
    if isinstance(step, Mix):
        return [step.parameters()]
    if isinstance(step, Pack):
        options, lengths = step.options, step.placement.lengths
        return chain([options.length, bool(options.split)], sections_of(lengths))
    if not isinstance(step, Stored):
        return []
    segments = step.source.segments
    ends = [segments.paths[number] for number in (0, len(segments.paths) - 1)]
    # Data in memory has no path.
    if not ends[0]:
        return [segments.offsets, *step.source.identifying_values()]
    if len(segments.paths) == segments.length > 1:  # a file a row, so names tell rows apart
        return [os.path.basename(path) for path in ends]
    return [segments.offsets, *map(_file_fingerprint, ends)]


def _file_fingerprint(path: str) -> str:
    """Returns a file's size and a checksum of its middle, or "" if it cannot be read."""
    with unless_unreadable():
        file = File(path)
        if file.crc is not None:
            return f"{file.size} {file.crc}"
        start = max(file.size // 2 - _SAMPLE, 0)
        middle = file.read(start, min(2 * _SAMPLE, file.size - start))
        return f"{file.size} {zlib.crc32(middle.data)}"
    return ""


def _checksum(marks: Iterable[Any]) -> str:
    value = 0
    for mark in marks:
        if isinstance(mark, np.ndarray) and mark.dtype.hasobject:
            mark = [item for item in mark.tolist() if isinstance(item, str | bytes)]
        data = mark.tobytes() if isinstance(mark, np.ndarray) else ascii(mark).encode()
        value = zlib.crc32(data, value)
    return f"{value:08x}"
