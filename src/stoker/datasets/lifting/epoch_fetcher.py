"""Fetches one epoch of a user's own Dataset through the lifter."""

from typing import Any

from stoker.datasets.fetcher import Fetcher, FetchOptions
from stoker.datasets.lifting import fetcher as lifter
from stoker.datasets.lifting.stacking import with_quick_stacking
from stoker.datasets.plain import PlainFetcher


def fetcher_for(
    dataset: Any, options: FetchOptions, obstacle: str, previous: Fetcher | None
) -> PlainFetcher:
    # Threads share the global generators, and a lifted batch takes all of its draws at once.
    if options.threads or not lifter.can_fetch(dataset):
        return PlainFetcher(dataset, options, obstacle)
    return LiftingFetcher(dataset, options, obstacle, previous)


class LiftingFetcher(PlainFetcher):
    def __init__(
        self, dataset: Any, options: FetchOptions, obstacle: str, previous: Fetcher | None
    ) -> None:
        super().__init__(dataset, options, obstacle)
        collates = options.users_collate is None
        known = previous.lifter if isinstance(previous, LiftingFetcher) else None
        if known is None or known.dataset is not dataset or known.collates != collates:
            known = lifter.Fetcher(dataset, collates, options.items)
        self.lifter: lifter.Fetcher = known
        known.begin_epoch()
        self.traits = self.traits._replace(keeps_items=True)

    def fetch(self, index: Any) -> Any:
        fetched = self.lifter.fetch(index)
        if isinstance(fetched, lifter.Collated):
            return fetched.batch
        if self.lifter.collates:
            return self.collate_fn(fetched)
        return with_quick_stacking(self.collate_fn)(fetched)

    def for_processes(self) -> Fetcher:
        self.lifter.warm_up()
        return self

    def describe(self) -> str:
        return self.lifter.describe()
