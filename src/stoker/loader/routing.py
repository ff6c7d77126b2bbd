"""Decides whether a loader's data goes through the engine, or is read sample by sample."""

from collections.abc import Callable
from dataclasses import replace
from operator import methodcaller
from typing import Any, NamedTuple

from torch.utils.data import default_collate, default_convert

from stoker.batch.collation import collate
from stoker.datasets.known.known_datasets import as_table
from stoker.errors import NoFastPath
from stoker.loader.config import LoaderConfig
from stoker.loader.jobs import Recipe
from stoker.query.step import rewritten
from stoker.table.chain import Chain, last_step, output_of


class Routing(NamedTuple):
    """How the engine makes the batches, or else why it cannot."""

    recipe: Recipe | None
    obstacle: str = ""


def route(config: LoaderConfig) -> Routing:
    """Returns the engine's recipe for the loader's data, or the reason why there is none."""
    dataset: Any = config.dataset
    reseed, optimize = config.seed is not None, config.optimizes
    # A subclass of Table may have a `__getitem__` of its own.
    if isinstance(dataset, Chain) and type(dataset).__module__.partition(".")[0] == "stoker":
        usual = (collate, default_collate) if config.batched else (default_convert,)
        own_collate = None if config.collate_fn in usual else config.collate_fn
        step, output = (
            rewritten(last_step(dataset), methodcaller("for_epoch", optimize)),
            output_of(dataset),
        )
        wanted = output.wanted(step.schema, as_rows=own_collate is not None and config.batched)
        # In a lone process without a seed, a generator that the user's code keeps just runs on.
        has_processes = config.num_workers > 0 and config.worker_method == "process"
        seeds_own = reseed or has_processes or config.ranks[1] > 1
        recipe = Recipe(step, wanted, output, own_collate, config.batched, reseed)
        return Routing(replace(recipe, seeds_own_generators=seeds_own))
    if not optimize:
        return Routing(None, "optimize is off")
    if not config.batched:
        return Routing(None, "the loader has batch_size=None")
    has_init = config.worker_init_fn is not None and config.num_workers > 0
    return route_dataset(dataset, config.collate_fn, reseed, has_init)


def route_dataset(
    dataset: Any, collate_fn: Callable[[Any], Any], reseed: bool, has_init: bool
) -> Routing:
    """Like `route`, for a dataset that is not Stoker's. `has_init` is for a `worker_init_fn`."""
    own_collate = None if collate_fn in (collate, default_collate) else collate_fn
    try:
        table = as_table(dataset, one_by_one=own_collate is not None)
    except NoFastPath as reason:
        return Routing(None, str(reason))
    step, output = last_step(table), output_of(table)
    wanted = output.wanted(step.schema, as_rows=own_collate is not None)
    return Routing(Recipe(step, wanted, output, own_collate, True, reseed, has_init))
