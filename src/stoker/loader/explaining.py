"""Writes the text of `DataLoader.explain()`: how each field is read, and why."""

import numpy as np

from stoker.batch import keys
from stoker.batch.box import WHOLE
from stoker.datasets.fetcher import Fetcher
from stoker.datasets.known.converted import ConvertedFetcher
from stoker.datasets.known.fetcher import WorkerFetcher
from stoker.datasets.known.gathering import GatheringFetcher
from stoker.datasets.lifting.fetcher import LiftingFetcher
from stoker.datasets.plain import PlainFetcher
from stoker.datasets.tables import TableFetcher
from stoker.errors import printable
from stoker.loader.config import LoaderConfig
from stoker.loader.fetchers import choose_fetcher, fetch_options
from stoker.media.image.operations.registry import name_of
from stoker.query.plan import Plan
from stoker.query.step import Request, Step
from stoker.runtime import machine, settings
from stoker.steps.cache.step import Cache
from stoker.steps.mix.step import Mix
from stoker.steps.stored import Stored
from stoker.streams.stream import Stream


class Explanation(str):
    """Text that a prompt or a notebook shows as it is, without quotes and escapes."""

    def __repr__(self) -> str:
        return str(self)


def explain(config: LoaderConfig, previous: Fetcher | None) -> str:
    fetcher = choose_fetcher(config, fetch_options(config), previous)
    name, workers = type(config.dataset).__name__, _workers_text(config)
    runs_users_code = fetcher.traits.runs_users_code
    if isinstance(fetcher, WorkerFetcher):
        fetcher = fetcher.chosen
    if isinstance(fetcher, GatheringFetcher):
        return f"{name} is a known dataset. Each batch is gathered straight from its tensors."
    if isinstance(fetcher, LiftingFetcher):
        return (
            f"{name} is read on {workers}. It is not made a table, since {fetcher.obstacle}.\n"
            + "\n".join(map(printable, fetcher.describe().split("\n")))
        )
    if isinstance(fetcher, PlainFetcher):
        return (
            f"{name} takes the plain path, since {fetcher.obstacle}.\n"
            f"It is read sample by sample on {workers}."
        )

    table = fetcher.table if isinstance(fetcher, ConvertedFetcher) else fetcher
    assert isinstance(table, TableFetcher)
    schema, stream = table.step.schema, isinstance(config.dataset, Stream)
    what = "A stream" if stream else f"A table of {schema.length:,} rows"
    if table is not fetcher:
        what = f"{name} is a known dataset. {what}"
    threads = min(config.threads or machine.cpus(), machine.cpus())
    budget = settings.size_text(settings.memory())
    lines = [f"{what}, read on {threads} threads within a budget of {budget}."]

    # One shuffled batch is planned as an example.
    indices = np.arange(0 if stream else min(config.batch_size or 1, schema.length))
    rows = keys.permute(keys.key_of(), schema.length, indices)
    row_keys = keys.derive(keys.key_of(), indices)
    for field in table.wanted:
        request = Request(rows, {field: WHOLE}, row_keys, probe=True)
        lines.append(f"  {field}: {schema.fields[field]}: {_describe_field(table.step, request)}")
    for step in table.step.walk():
        lines += [f"  {line}" for line in step.describe_passes()] if isinstance(step, Mix) else []
    if table.collate_fn is not None:
        lines.append(f"  collate_fn: {name_of(table.collate_fn)} in Python")
    if runs_users_code:
        lines.append(f"Python code runs on {workers}.")
    return "\n".join(map(printable, lines))


def _workers_text(config: LoaderConfig) -> str:
    if not config.num_workers:
        return "the consumer's thread"
    kind = "processes" if config.worker_method == "process" else "threads"
    return f"{config.num_workers} worker {kind}"


def _describe_field(step: Step, request: Request) -> str:
    """Describes the steps that a request's one field goes through, and how much they decode."""
    parts = list(Plan(step, request).walk())
    words = [part.step.describe(part.request.wanted) for part in parts]
    description = ", then ".join(dict.fromkeys(filter(None, words))) or "computed"

    [name] = request.wanted
    field = step.schema.fields[name]
    decoded = sum(map(_decoded_size, parts))
    cached = any(isinstance(part.step, Cache) for part in parts)
    if not decoded or cached or field.ragged or field.dtype.hasobject:
        return description
    delivered = field.size * len(request.rows)
    return (
        f"{description}. A shuffled batch by itself: {settings.size_text(decoded)} decoded for "
        f"{settings.size_text(delivered)} delivered ({decoded / max(delivered, 1):,.1f}x)"
    )


def _decoded_size(part: Plan) -> int:
    step, request = part.step, part.request
    if not isinstance(step, Stored) or not len(request.rows):
        return 0
    boxes = step.stored(request.wanted)
    return sum(
        step.source.decoded_bytes(name, request.rows, box) or 0 for name, box in boxes.items()
    )
