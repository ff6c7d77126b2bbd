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
    """How to make the batches. For a dataset that PyTorch must read, None and the reason."""
    dataset: Any = loader.dataset
    batched = loader.batch_sampler is not None
    usual = (collate, default_collate) if batched else (default_convert,)
    own_collate = None if loader.collate_fn in usual else loader.collate_fn
    if not isinstance(dataset, Chain) or type(dataset).__module__.partition(".")[0] != "stoker":
        if own_collate:
            return None, "the loader has a collate_fn"
        if not batched:
            return None, "the loader has batch_size=None"
        if loader.worker_init_fn:
            return None, "the loader has a worker_init_fn"
        try:
            dataset = as_table(dataset)
        except NotKnown as reason:
            return None, str(reason)
    step, output = dataset._step, dataset._output
    wanted = output.wanted(step.schema, as_rows=own_collate is not None and batched)
    return Recipe(step, wanted, output, own_collate, batched, reseed=loader._seed is not None), ""


def explain(loader: "DataLoader[Any]") -> str:
    recipe, reason = recipe_for(loader)
    name, workers = type(loader.dataset).__name__, _workers_text(loader)
    if recipe is None:
        return (
            f"{name} takes the plain path, since {reason}.\n"
            f"It is read sample by sample on {workers}."
        )

    schema, stream = recipe.step.schema, isinstance(loader.dataset, Stream)
    what = "A stream" if stream else f"A table of {schema.length:,} rows"
    if not isinstance(loader.dataset, Chain):
        what = f"{name} is a known dataset. {what}"
    threads = min(loader.threads or machine.cpus(), machine.cpus())
    budget = settings.size_text(settings.memory())
    lines = [f"{what}, read on {threads} threads within a budget of {budget}."]

    places = np.arange(0 if stream else min(loader.batch_size or 1, schema.length))
    rows = keys.permute(keys.key_of(), schema.length, places)
    row_keys = keys.derive(keys.key_of(), places)
    for field in recipe.wanted:
        request = Request(rows, {field: WHOLE}, row_keys, probe=True)
        lines.append(f"  {field}: {schema.fields[field]}: {_way(recipe.step, request)}")
    if recipe.python:
        lines.append(f"Python code runs on {workers}.")
    return "\n".join(lines)


def _workers_text(loader: "DataLoader[Any]") -> str:
    if not loader.num_workers:
        return "the consumer's thread"
    kind = "processes" if loader.worker_method == "process" else "threads"
    return f"{loader.num_workers} worker {kind}"


def _way(step: Step, request: Request) -> str:
    """The steps that the one field of a request goes through, and what they decode for it."""
    parts = list(Plan(step, request).walk())
    words = [part.step.describe(part.request.wanted) for part in parts]
    way = ", then ".join(dict.fromkeys(filter(None, words))) or "computed"

    [name] = request.wanted
    field = step.schema.fields[name]
    decoded = sum(map(_decoded_size, parts))
    cached = any(isinstance(part.step, Cache) for part in parts)
    if not decoded or cached or field.ragged or field.dtype.hasobject:
        return way
    delivered = field.size * len(request.rows)
    return (
        f"{way}. A shuffled batch by itself: {settings.size_text(decoded)} decoded for "
        f"{settings.size_text(delivered)} delivered ({decoded / max(delivered, 1):,.1f}x)"
    )


def _decoded_size(part: Plan) -> int:
    step, request = part.step, part.request
    if not isinstance(step, Stored) or not len(request.rows):
        return 0
    boxes = step.stored(request.wanted)
    return sum(step.source.cost(name, request.rows, box) or 0 for name, box in boxes.items())
