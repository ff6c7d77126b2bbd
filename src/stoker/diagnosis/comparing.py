"""Compares the batches of a remedy's loader with those of the user's own."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from stoker.batch import generators
from stoker.batch.nested import leaves
from stoker.datasets.equality import identical
from stoker.diagnosis.loaders import copy_of, has_length, is_iterable
from stoker.loader.repeats import digest
from stoker.usercode.file_loops import reads_each_file_alone

Verdict = Literal["identical", "same rows", "sketch"]
MakeLoader = Callable[[], Any]

_BATCHES = 3  # that are compared, of a map-style dataset
_WHOLE_EPOCH_SECONDS = 6.0  # for a stream whose remedy cannot be judged by less
_REPEATS_MARGIN = 0.9  # for chance, since the two loaders are stopped at different rows
_TOLERANCE = 0.02  # of a field's range. Fused transforms may round otherwise, by a few levels.


class Comparison(NamedTuple):
    verdict: Verdict
    extent: str = ""  # how much was compared


def compare(loader: Any, make_remedy: MakeLoader, seconds: float, repeats: bool) -> Comparison:
    """Runs both loaders under the same seeds. With `repeats`, the user's gives rows twice."""
    if is_iterable(loader):
        return _compare_streams(loader, make_remedy, seconds, repeats)
    return Comparison(_compare_batches(loader, make_remedy), f"the first {_BATCHES} batches")


def _compare_batches(loader: Any, make_remedy: MakeLoader) -> Verdict:
    theirs, remedy = first_batches(copy_of(loader), 0), make_remedy()
    if has_length(loader) and len(remedy) != len(loader):
        return "sketch"
    if identical(ours := first_batches(remedy, 0), theirs):
        return "identical"
    if _indices(make_remedy()) != _indices(copy_of(loader)):
        return "sketch"
    # What comes out alike under other draws is what tells the rows apart.
    redrawn = first_batches(_with_fixed_rows(loader), 1)
    sides = [list(leaves(each)) for each in (ours, theirs, redrawn)]
    agree = len(set(map(len, sides))) == 1 and all(map(_agree, *sides))
    return "same rows" if agree else "sketch"


def first_batches(loader: Any, seed: int, count: int = _BATCHES) -> list[Any]:
    with generators.preserve_rng_state(seed):
        return list(islice(loader, count))


def _indices(loader: Any) -> list[Any]:
    """The indices of the first batches under the seed 0. A loader draws a base seed before them."""
    with generators.preserve_rng_state(0):
        generators.draw_seed(loader.generator)
        return list(islice(loader.batch_sampler or loader.sampler, _BATCHES))


def _with_fixed_rows(loader: Any) -> Any:
    """Returns PyTorch's loader over the rows that this one gives first under the seed 0."""
    indices = _indices(copy_of(loader))
    batching = (
        {"batch_sampler": indices}
        if loader.batch_sampler
        else {"sampler": indices, "batch_size": None}
    )
    return torch.utils.data.DataLoader(loader.dataset, collate_fn=loader.collate_fn, **batching)


def _agree(ours: Any, theirs: Any, redrawn: Any) -> bool:
    """Whether a leaf is the user's, as far as it does not depend on random draws."""
    if type(ours) is not type(theirs) or getattr(ours, "dtype", 0) != getattr(theirs, "dtype", 0):
        return False
    shape = getattr(theirs, "shape", None)
    has_their_shape = getattr(ours, "shape", None) == shape
    if not identical(theirs, redrawn):  # its values are random, and its shape may be too
        return has_their_shape or getattr(redrawn, "shape", None) != shape
    if isinstance(ours, torch.Tensor) and ours.is_floating_point() and has_their_shape:
        spread = float(theirs.max() - theirs.min()) if theirs.numel() else 0.0
        return torch.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * spread, equal_nan=True)
    return identical(ours, theirs)


def _compare_streams(
    loader: Any, make_remedy: MakeLoader, seconds: float, repeats: bool
) -> Comparison:
    """Other workers deal rows to other batches, so single rows are compared.

    If an epoch takes too long, the user's first rows must be among those that the remedy gives.
    """
    remedy = make_remedy()
    their_start, our_start = (first_batches(each, 0, 2) for each in (copy_of(loader), remedy))
    if _types_in(our_start[:1]) != _types_in(their_start[:1]):
        return Comparison("sketch")
    splits_files = remedy.dataset is not loader.dataset or (
        remedy.worker_init_fn is not loader.worker_init_fn
    )
    needs_whole_epoch = splits_files and not reads_each_file_alone(loader.dataset)
    seconds = max(seconds, _WHOLE_EPOCH_SECONDS * needs_whole_epoch)
    stable = stable_leaves(loader)
    theirs, has_ended = rows_of(copy_of(loader), stable, seconds / 3)
    if needs_whole_epoch and not has_ended:
        return Comparison("sketch")
    ours, has_ours_ended = rows_of(make_remedy(), stable, seconds)
    if has_ended and has_ours_ended:
        agree = Counter(theirs) == Counter(ours * (loader.num_workers if repeats else 1))
        extent = "a whole epoch"
    else:
        first = theirs[: (loader.batch_size or 1) * max(loader.num_workers, 1)]
        has_no_more_repeats = _distinct_share(ours) > _REPEATS_MARGIN * _distinct_share(theirs)
        agree = set(first) <= set(ours) and has_no_more_repeats and not needs_whole_epoch
        extent = f"the first {len(first):,} rows"
    if not agree:
        return Comparison("sketch")
    in_order = identical(our_start, their_start) and theirs[: len(ours)] == ours[: len(theirs)]
    return Comparison("identical" if in_order and not repeats else "same rows", extent)


def _types_in(batches: list[Any]) -> set[Any]:
    return {(type(leaf), getattr(leaf, "dtype", None)) for leaf in leaves(batches)}


def _distinct_share(rows: list[Any]) -> float:
    return len(set(rows)) / len(rows)


def stable_leaves(loader: Any) -> list[int] | None:
    """Returns which leaves of a stream's samples no random draw changes, or None to use all."""
    runs = []
    for seed in (0, 1):
        clone = copy_of(loader, min(loader.num_workers, 1))
        vars(clone)["collate_fn"] = partial(_leaf_digests, clone.batch_size is not None)
        runs.append([row for batch in first_batches(clone, seed, 2) for row in batch])
    columns = [list(zip(*rows, strict=False)) for rows in runs]
    pairs = enumerate(zip(*columns, strict=False))
    stable = {n: one for n, (one, other) in pairs if one == other}
    # A label is constant at the start of sorted data. It is compared, but tells no rows apart.
    return list(stable) if any(len(set(column)) > 1 for column in stable.values()) else None


def rows_of(
    loader: Any, stable: list[int] | None, seconds: float, seed: int = 0
) -> tuple[list[Any], bool]:
    """Returns a digest of each sample that comes in the time, and whether those are all."""
    vars(loader)["collate_fn"] = partial(_leaf_digests, loader.batch_size is not None)
    rows, deadline = [], None
    with generators.preserve_rng_state(seed):
        for count, batch in enumerate(loader, 1):
            rows += [tuple(row[n] for n in stable) if stable else tuple(row) for row in batch]
            deadline = deadline or time.perf_counter() + seconds
            if count >= loader.num_workers and time.perf_counter() > deadline:
                return rows, False
    return rows, True


def _leaf_digests(batched: bool, samples: Any) -> list[list[bytes]]:
    """Hashes each field of each sample, whatever its container and the order of its items.

    So a row is recognised even if all that it has are tokens, which an augmentation has shuffled.
    """
    rows = []
    for sample in samples if batched else [samples]:
        if isinstance(sample, Mapping):
            sample = tuple(sample.values())
        rows.append([_digest(field) for field in (sample if type(sample) is tuple else [sample])])
    return rows


def _digest(field: Any) -> bytes:
    try:
        array = np.sort(np.asarray(field), axis=None)
    except (TypeError, ValueError, RuntimeError):
        return digest(field)
    return digest(array.astype(np.float64) if array.dtype.kind in "biuf" else array.tolist())
