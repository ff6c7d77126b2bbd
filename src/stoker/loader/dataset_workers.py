"""Lets worker processes make whole batches of a known dataset that involves the user's code.

They decode too, so that no pixels travel to them. As under PyTorch, each has its own copy of the
dataset, which `get_worker_info()` shows and a `worker_init_fn` may change.
"""

from typing import Any

from torch.utils.data import get_worker_info

from stoker.loader.config import LoaderConfig
from stoker.loader.jobs import Job, Recipe
from stoker.loader.routing import route_dataset
from stoker.runtime import libraries


class DatasetWorker:
    """What a worker needs to turn jobs into batches. `recipe` is the one from the main process."""

    def __init__(self, config: LoaderConfig, recipe: Recipe) -> None:
        self._dataset, self._collate_fn = config.dataset, config.collate_fn
        self._init, self._reseed = config.worker_init_fn, recipe.reseed
        self._recipe: Recipe | None = recipe
        self._is_outdated = False

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the recipe, which would be a second copy of the data."""
        return vars(self) | {"_recipe": None, "_is_outdated": True}

    def start(self, worker_id: int) -> None:
        libraries.keep_freed_memory()
        if (info := get_worker_info()) is not None:
            object.__setattr__(info, "dataset", self._dataset)
        if self._init is not None:
            self._init(worker_id)
            self._is_outdated = True

    def __call__(self, job: Job | None) -> Any:
        if job is None:
            return None
        if self._is_outdated:
            self._recipe = route_dataset(self._dataset, self._collate_fn, self._reseed, True).recipe
            self._is_outdated = False
        if self._recipe is None:
            return self._collate_fn([self._dataset[row] for row in job.rows.tolist()])
        return self._recipe.finish(job, self._recipe.plan(job))
