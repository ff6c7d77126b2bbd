"""Which path a loader's data takes, and the same in words."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import default_collate, default_convert

from stoker.batch import keys
from stoker.batch.box import WHOLE
from stoker.batch.collation import collate
from stoker.loader.jobs import Recipe
from stoker.loader.known import as_table
from stoker.steps.cache import Cache
from stoker.steps.plan import Plan
from stoker.steps.step import Request, Step
from stoker.steps.stored import Stored
from stoker.steps.transform.known import NotKnown
from stoker.storage import machine, settings
from stoker.table.chain import Chain
from stoker.table.stream import Stream

if TYPE_CHECKING:
    from stoker.loader.loader import DataLoader


def recipe_for(loader: "DataLoader[Any]") -> tuple[Recipe | None, str]:
    """None if the dataset runs on PyTorch's machinery, with the reason."""
    dataset: Any = loader.dataset
    batched = loader.batch_sampler is not None
    usual = (collate, default_collate) if batched else (default_convert,)
    own_collate = None if loader.collate_fn in usual else loader.collate_fn
    if not isinstance(dataset, Chain) or type(dataset).__module__.partition(".")[0] != "stoker":
        try:
            if own_collate or loader.worker_init_fn or not batched:
                given = (
                    "a collate_fn"
                    if own_collate
                    else "a worker_init_fn"
                    if batched
                    else "batch_size=None"
                )
                raise NotKnown(f"the loader has {given}")
            dataset = as_table(dataset)
        except NotKnown as reason:
            return None, str(reason)
    step, output = dataset._step, dataset._output
    wanted = output.wanted(step.schema, as_rows=own_collate is not None and batched)
    return Recipe(step, wanted, output, own_collate, batched, loader._seed is not None), ""


def explain(loader: "DataLoader[Any]") -> str:
    recipe, reason = recipe_for(loader)
    count, name = loader.num_workers, type(loader.dataset).__name__
    kind = "processes" if loader.worker_method == "process" else "threads"
    workers = f"{count} worker {kind}" if count else "the consumer's thread"
    if recipe is None:
        return (
            f"{name} takes the plain path, since {reason}.\nIt is read sample by sample on "
            f"{workers}."
        )
    schema, threads = recipe.step.schema, min(loader.threads or machine.cpus(), machine.cpus())
    stream = isinstance(loader.dataset, Stream)
    what = "A stream" if stream else f"A table of {schema.length:,} rows"
    what = what if isinstance(loader.dataset, Chain) else f"{name} is a known dataset. {what}"
    lines = [
        f"{what}, read on {threads} threads within a budget of "
        f"{settings.size_text(settings.memory())}."
    ]
    places = np.arange(0 if stream else min(loader.batch_size or 1, schema.length))
    rows = keys.permute(keys.key_of(), schema.length, places)
    for field in recipe.wanted:
        way = _way(
            recipe.step,
            Request(rows, {field: WHOLE}, keys.derive(keys.key_of(), places), probe=True),
        )
        lines.append(f"  {field}: {schema.fields[field]}: {way}")
    if recipe.python:
        lines.append(f"Python code runs on {workers}.")
    return "\n".join(lines)


def _way(step: Step, request: Request) -> str:
    words, decoded, kept = [], 0, False
    for part in Plan(step, request).walk():
        words.append(part.step.describe(part.request.wanted))
        kept = kept or isinstance(part.step, Cache)
        if isinstance(part.step, Stored) and len(part.request.rows):
            for name, box in part.step.stored(part.request.wanted).items():
                decoded += part.step.source.cost(name, part.request.rows, box) or 0
    way = ", then ".join(dict.fromkeys(filter(None, words))) or "computed"
    [name] = request.wanted
    field = step.schema.fields[name]
    if not decoded or kept or field.ragged or field.dtype.hasobject:
        return way
    delivered = field.size * len(request.rows)
    sizes = settings.size_text(decoded), settings.size_text(delivered), decoded / max(delivered, 1)
    return "{}. A shuffled batch by itself: {} decoded for {} delivered ({:,.1f}x)".format(
        way, *sizes
    )
