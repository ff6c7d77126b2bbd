"""Compares the batches of a remedy's loader with those of the user's own."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch

from stoker.adapters.own.equality import identical
from stoker.batch import generators
from stoker.diagnosis.loaders import copy_of, has_length, is_iterable
from stoker.loader.repeats import digest

Verdict = Literal["identical", "same rows", "sketch"]
MakeLoader = Callable[[], Any]

_BATCHES = 3  # that are compared, of a map-style dataset
_TOLERANCE = 0.02  # of a field's range. Fused transforms may round otherwise, by a few levels.


def verdict_on(loader: Any, make_remedy: MakeLoader, seconds: float, repeats: bool) -> Verdict:
    """Runs both loaders under the same seeds. With `repeats`, the user's gives rows twice."""
    if is_iterable(loader):
        return _compare_streams(loader, make_remedy, seconds, repeats)
    theirs, remedy = first_batches(copy_of(loader), 0), make_remedy()
    if has_length(loader) and len(remedy) != len(loader):
        return "sketch"
    if identical(ours := first_batches(remedy, 0), theirs):
        return "identical"
    # What comes out alike under other draws is what tells the rows apart.
    mine, yours = list(leaves(ours)), list(leaves(theirs))
    redrawn = list(leaves(first_batches(_with_fixed_rows(loader), 1)))
    if _indices(make_remedy()) != _indices(copy_of(loader)) or len(mine) != len(yours):
        return "sketch"
    agree = len(redrawn) == len(yours) and all(map(_agree, mine, yours, redrawn))
    return "same rows" if agree else "sketch"


def first_batches(loader: Any, seed: int, count: int = _BATCHES) -> list[Any]:
    with generators.preserve_rng_state(seed):
        return list(islice(loader, count))


def leaves(value: Any) -> Iterator[Any]:
    """Yields the tensors, arrays and other single values in a batch or a sample."""
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(part)
    else:
        yield value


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
    shapes = [getattr(leaf, "shape", None) for leaf in (ours, theirs, redrawn)]
    if not identical(theirs, redrawn):
        return shapes[0] == shapes[1] or shapes[1] != shapes[2]
    if isinstance(ours, torch.Tensor) and ours.is_floating_point() and shapes[0] == shapes[1]:
        spread = float(theirs.max() - theirs.min()) if theirs.numel() else 0.0
        return torch.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * spread, equal_nan=True)
    return identical(ours, theirs)


def _compare_streams(
    loader: Any, make_remedy: MakeLoader, seconds: float, repeats: bool
) -> Verdict:
    """Other workers deal rows to other batches, so single rows are compared.

    If an epoch takes too long, the user's first rows must be among those that the remedy gives.
    """
    theirs, ours = (first_batches(each, 0, 2) for each in (copy_of(loader), make_remedy()))
    kinds = [[(type(x), getattr(x, "dtype", 0)) for x in leaves(b[:1])] for b in (ours, theirs)]
    if set(kinds[0]) != set(kinds[1]):
        return "sketch"
    stable = stable_leaves(loader)
    given, all_given = rows_of(copy_of(loader), stable, seconds / 3)
    found, all_found = rows_of(make_remedy(), stable, seconds)
    if all_given and all_found:
        times = loader.num_workers if repeats else 1
        agree = Counter(given) == Counter(found * times)
    else:
        first = given[: (loader.batch_size or 1) * max(loader.num_workers, 1)]
        has_no_more_repeats = len(set(found)) / len(found) > 0.9 * len(set(given)) / len(given)
        agree = set(first) <= set(found) and has_no_more_repeats
    if (
        agree
        and not repeats
        and identical(ours, theirs)
        and given[: len(found)] == found[: len(given)]
    ):
        return "identical"
    return "same rows" if agree else "sketch"


def stable_leaves(loader: Any) -> list[int] | None:
    """Returns which leaves of a stream's samples no random draw changes, or None to use all."""
    runs = []
    for seed in (0, 1):
        clone = copy_of(loader, min(loader.num_workers, 1))
        vars(clone)["collate_fn"] = partial(_leaf_digests, clone.batch_size is not None)
        runs.append([row for batch in first_batches(clone, seed, 2) for row in batch])
    columns = [list(zip(*rows, strict=False)) for rows in runs]
    pairs = enumerate(zip(*columns, strict=False))
    return [n for n, (one, other) in pairs if one == other and len(set(one)) > 1] or None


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
    """Hashes each field of each sample, whatever its container and the order of its items."""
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
