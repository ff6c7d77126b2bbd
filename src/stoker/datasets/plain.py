"""Fetches the batches of any map-style Dataset sample by sample, as PyTorch does."""

from typing import Any

from torch.utils.data import default_collate

from stoker.batch.collation import collate
from stoker.datasets.fetcher import Fetcher, FetchOptions, Traits
from stoker.order.jobs import Job


class PlainFetcher(Fetcher):
    """`obstacle` says why the dataset is not read as a table."""

    def __init__(self, dataset: Any, options: FetchOptions, obstacle: str = "") -> None:
        self.dataset, self.options, self.obstacle = dataset, options, obstacle
        self.collate_fn = collate_fn_for(options)
        self.traits = Traits(
            needs_keys=options.seeds_global_generators,
            hides_tensors=self.collate_fn is not collate,
        )

    def finish(self, job: Job, so_far: Any) -> Any:
        if job.key is None:
            return self.fetch(job.index)
        with self.options.seeded(job):
            return self.fetch(job.index)

    def fetch(self, index: Any) -> Any:
        dataset = self.dataset
        if not self.options.batched:
            return self.collate_fn(dataset[index])
        getitems = getattr(dataset, "__getitems__", None)
        return self.collate_fn(getitems(index) if getitems else [dataset[row] for row in index])

    def check_row(self, job: Job, slot: int, row: int) -> None:
        self.dataset[row]


def collate_fn_for(options: FetchOptions) -> Any:
    """Return the user's `collate_fn`, or the default: Stoker's, or without `optimize` PyTorch's."""
    if options.batched and options.users_collate is None:
        return collate if options.optimize else default_collate
    return options.collate_fn
