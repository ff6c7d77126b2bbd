"""Notices an `IterableDataset` whose workers each give all of its samples."""

import hashlib
import pickle
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from stoker.batch.nested import children
from stoker.datasets.fetcher import Failure
from stoker.loader.config import LoaderConfig
from stoker.runtime.notices import Notices
from stoker.usercode.reach import names_reached_by


def may_repeat(config: LoaderConfig) -> bool:
    """Whether several workers run code that never asks which worker it is in.

    It searches the code that the dataset can reach for `get_worker_info` and `id`. Equal batches
    alone prove nothing: workers that take turns over sorted data can yield the same values.
    """
    if config.num_workers < 2 or not config.iterable:
        return False
    return not names_reached_by(config.dataset, config.worker_init_fn) >= {"get_worker_info", "id"}


def watched(batches: Iterator[Any], workers: int, notices: Notices) -> Iterator[Any]:
    """Yields the batches, and warns if the first two from each worker show that all are alike."""
    digests: list[bytes] = []

    def warn_if_repeated() -> None:
        whole_rounds = len(digests) % workers == 0
        if whole_rounds and are_repeats(digests, workers) and notices.is_new("repeats"):
            warnings.warn(
                f"each of the {workers} workers gives the same batches, so every sample comes "
                f"{workers} times an epoch. Split the work in __iter__ by get_worker_info(), or "
                "use stoker.stream(files, reader=...), which does so for you.",
                stacklevel=2,
            )

    for batch in batches:
        if len(digests) < 2 * workers and not isinstance(batch, Failure):
            digests.append(digest(batch))
            if len(digests) == 2 * workers:
                warn_if_repeated()
        yield batch
    warn_if_repeated()


def are_repeats(digests: list[bytes], workers: int) -> bool:
    """Whether the workers all gave the same first batch, and then, if any, the same second one.

    The two must differ, or the dataset might just be constant.
    """
    if workers < 2 or len(digests) < workers:
        return False
    first, second = set(digests[:workers]), set(digests[workers:])
    return len(first) == 1 and len(second) <= 1 and first != second


def digest(batch: Any) -> bytes:
    """A hash of a batch's values."""
    if isinstance(batch, torch.Tensor) and batch.layout == torch.strided and not batch.is_nested:
        data = batch.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy().tobytes()
    elif isinstance(batch, np.ndarray) and not batch.dtype.hasobject:
        data = batch.tobytes()
    elif isinstance(batch, Mapping | list | tuple):
        data = b"".join(map(digest, children(batch)))
    else:  # its `repr` comes last, since that of a graph shows nothing but sizes
        try:
            data = pickle.dumps(batch)
        except Exception:
            data = repr(batch).encode(errors="replace")
    return hashlib.blake2b(data, digest_size=16).digest()
