"""What the kinds of workers have in common: their options, and the two things that they do."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader

from stoker.datasets.fetcher import Fetcher, Finished, Unfinished
from stoker.loader.pinning import Pinner


class WorkerOptions(NamedTuple):
    """As in PyTorch's loader. Batches are pinned by whichever thread finishes or receives them."""

    number: int = 0
    prefetch: int = 2
    timeout: float = 0
    init: Callable[[int], None] | None = None
    context: Any = None
    in_order: bool = True
    generator: torch.Generator | None = None  # from which PyTorch draws the workers' base seed
    pinner: Pinner | None = None

    @property
    def batches_in_flight(self) -> int:
        return self.number * self.prefetch


class Workers(Protocol):
    """Runs the user's code. Workers begin as soon as they are called, and `stack` stops them."""

    @property
    def options(self) -> WorkerOptions: ...

    def with_options(self, **changes: Any) -> "Workers":
        """Return other workers of the same kind, which do not persist."""

    def finish(
        self, fetcher: Fetcher, items: Iterator[Finished | Unfinished], stack: ExitStack
    ) -> Iterator[Finished]:
        """Finish those of the items that need it."""

    def iterate(self, dataset: Any, stack: ExitStack, **batching: Any) -> Iterator[Any]:
        """Return the batches of an `IterableDataset`, with a `Failure` for each that raises.

        Such a dataset has no jobs to deal out, so PyTorch's loader reads it, with `batching`.
        """


def torch_loader(
    dataset: Any, reported_length: int | None = None, **options: Any
) -> DataLoader[Any]:
    """Return PyTorch's loader. It warns if an `IterableDataset` outruns its `reported_length`."""
    loader = DataLoader(dataset, **options)
    vars(loader)["_IterableDataset_len_called"] = reported_length
    return loader
