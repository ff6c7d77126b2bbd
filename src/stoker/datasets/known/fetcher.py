"""Chooses the fetcher for a dataset that is made of nothing but the libraries' known classes."""

from functools import cached_property
from typing import Any

from torch.utils import data

from stoker.datasets import guards
from stoker.datasets.fetcher import Fetcher, FetchOptions
from stoker.datasets.known import hugging_face, vision, wrappers
from stoker.datasets.known.converted import Conversion, ConvertedFetcher
from stoker.datasets.known.gathering import GatheringFetcher
from stoker.datasets.known.snapshots import has_mutable_entries, snapshot
from stoker.datasets.plain import PlainFetcher
from stoker.errors import NoFastPath
from stoker.order.jobs import Job

_OF_TENSORS = wrappers.WRAPPERS | {data.TensorDataset}


def fetcher_for(dataset: Any, options: FetchOptions, previous: Fetcher | None = None) -> Fetcher:
    """Raises `NoFastPath` unless the dataset is a known one. `previous` is the last epoch's."""
    datasets = wrappers.all_within(dataset)
    kinds = set(map(type, datasets))
    holds_only_tensors = kinds <= _OF_TENSORS
    if not holds_only_tensors:
        _check_convertible(datasets)
    elif options.users_collate is not None:  # which may rely on getting views of the tensors
        raise NoFastPath("the loader has a collate_fn")
    guards.check_code(*kinds)
    guards.check("collate")

    if options.has_workers and not options.has_worker_init:
        dataset = snapshot(dataset)
    fetcher: Fetcher
    if holds_only_tensors:
        fetcher = GatheringFetcher(dataset, options)
    elif isinstance(previous, ConvertedFetcher) and previous.conversion.fits(dataset, options):
        fetcher = ConvertedFetcher(previous.conversion, options)
    else:
        fetcher = ConvertedFetcher(Conversion.of(dataset, options), options)
    runs_in_workers = options.has_worker_init or (
        options.processes
        and (fetcher.traits.runs_users_code or any(map(has_mutable_entries, datasets)))
    )
    return WorkerFetcher(fetcher, options) if runs_in_workers else fetcher


def _check_convertible(datasets: list[Any]) -> None:
    for dataset in datasets:
        if vision.is_dataset(dataset):
            vision.check_guards(dataset)
        elif hugging_face.is_dataset(dataset):
            guards.check("format rows")
        elif type(dataset) not in _OF_TENSORS:
            raise NoFastPath(f"{type(dataset).__name__} is not a known dataset")
    guards.check_code(*datasets)
    guards.check("make tensors")


class WorkerFetcher(Fetcher):
    """Leaves all to the workers, so that no pixels travel to them.

    A worker chooses a fetcher for itself, after a `worker_init_fn` has had its chance to change the
    dataset or the libraries.
    """

    def __init__(self, fetcher: Fetcher, options: FetchOptions) -> None:
        self.dataset = fetcher.dataset
        self.traits = fetcher.traits._replace(
            read_cost=None, runs_users_code=True, needs_keys=True, scalings=None
        )
        self._options = options._replace(
            processes=False, threads=False, has_worker_init=False, scales_on_device=False
        )

    @cached_property
    def chosen(self) -> Fetcher:
        try:
            return fetcher_for(self.dataset, self._options)
        except NoFastPath as obstacle:
            return PlainFetcher(self.dataset, self._options, str(obstacle))

    def finish(self, job: Job, so_far: Any) -> Any:
        return self.chosen.finish(job, None)

    def check_row(self, job: Job, slot: int, row: int) -> None:
        self.chosen.check_row(job, slot, row)
