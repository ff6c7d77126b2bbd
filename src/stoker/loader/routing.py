"""Decides whether a loader's data goes through the engine, or is read sample by sample."""

from typing import Any, NamedTuple

from torch.utils.data import default_collate, default_convert

from stoker.adapters.known_datasets import as_table
from stoker.batch.collation import collate
from stoker.images.recognition import NoFastPath
from stoker.loader.config import LoaderConfig
from stoker.loader.jobs import Recipe
from stoker.table.chain import Chain, last_step, output_of


class Routing(NamedTuple):
    """How the engine makes the batches, or else why it cannot."""

    recipe: Recipe | None
    obstacle: str = ""


def route(config: LoaderConfig) -> Routing:
    """Returns the engine's recipe for the loader's data, or the reason why there is none."""
    dataset: Any = config.dataset
    usual = (collate, default_collate) if config.batched else (default_convert,)
    own_collate = None if config.collate_fn in usual else config.collate_fn
    # A subclass of Table may have a `__getitem__` of its own.
    if not isinstance(dataset, Chain) or type(dataset).__module__.partition(".")[0] != "stoker":
        if own_collate:
            return Routing(None, "the loader has a collate_fn")
        if not config.batched:
            return Routing(None, "the loader has batch_size=None")
        if config.worker_init_fn:
            return Routing(None, "the loader has a worker_init_fn")
        try:
            dataset = as_table(dataset)
        except NoFastPath as reason:
            return Routing(None, str(reason))
    step, output = last_step(dataset), output_of(dataset)
    wanted = output.wanted(step.schema, as_rows=own_collate is not None and config.batched)
    return Routing(
        Recipe(step, wanted, output, own_collate, config.batched, config.seed is not None)
    )
