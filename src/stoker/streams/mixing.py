"""`stoker.mix`: one table or stream from several, in given proportions."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from stoker.errors import DataError, listing
from stoker.query.proportions import Proportions
from stoker.steps.mix.step import Mix
from stoker.streams.stream import Stream, mix_streams
from stoker.table.table import Table


def mix(
    sources: Iterable[Table] | Iterable[Stream] | Mapping[Any, Table] | Mapping[Any, Stream],
    weights: Any,
    rows: int | None = None,
    seed: int = 0,
) -> Any:
    """Interleave tables, or streams, that have the same fields.

    No row comes again before all rows of its source have come. The hidden field `_source` has the
    number of each row's source.

    Args:
        sources: A list, or a dict whose keys become the `names` of `_source`.
        weights: Each source's share of the rows: a list, or a dict with the same keys.
        rows: The length. By default, as long as it takes for every row to come once.
        seed: Decides the order of each pass over a source.
    """
    if isinstance(sources, Table | Stream):
        raise TypeError("mix takes a list or a dict of sources, not a single one")
    names = list(sources) if isinstance(sources, Mapping) else None
    inputs: list[Any] = list(sources.values() if isinstance(sources, Mapping) else sources)
    if not inputs:
        raise DataError("there are no sources to mix. Pass at least one.")
    if isinstance(weights, Mapping):
        if set(weights) != set(names or ()):
            raise ValueError(
                f"weights has the keys {listing(weights)}: pass sources as a dict with the same"
            )
        weights = [weights[name] for name in names or ()]
    if rows is not None and (rows := operator.index(rows)) < 1:
        raise ValueError(f"rows must be positive or None, not {rows}")
    options = Proportions(weights, len(inputs)), rows, operator.index(seed), names
    if all(isinstance(each, Table) for each in inputs):
        return Table(Mix([each._inner() for each in inputs], *options))
    if all(isinstance(each, Stream) for each in inputs):
        return mix_streams(inputs, *options)
    raise TypeError("the sources must all be tables from stoker.open, or all be streams")
