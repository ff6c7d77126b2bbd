"""The first step of every table: the rows of a source, and the hidden fields that locate them."""

from stoker.arrays import Ints
from stoker.batch.box import Wanted
from stoker.batch.values import Values, take
from stoker.query.step import Edges, Needs, Reading, Request, Schema, Step
from stoker.sources.file_fields import FileFields
from stoker.sources.segments import HIDDEN
from stoker.sources.source import Source
from stoker.storage.remote.catalog import Catalog


class Stored(Step):
    """Reads from a source. `options` are those it was opened with, for the key of a disk cache.

    It keeps alive the `catalog` that the source's URLs are tagged with. `partition_keys` are the
    fields that folders such as `year=2024` give its files.
    """

    def __init__(
        self,
        source: Source,
        options: object = None,
        catalog: Catalog | None = None,
        partition_keys: FileFields | None = None,
    ) -> None:
        self.source, self.options, self.catalog = source, options, catalog
        self._partition_keys = partition_keys or FileFields()
        locating = {name: field for name, field in HIDDEN.items() if name not in source.fields}
        self._computed = self._partition_keys.fields | locating
        self.schema = Schema(
            source.segments.length,
            source.fields | self._computed,
            source.hidden | self._partition_keys.hidden | locating.keys(),
            source.spans,
            source.effort,
        )

    def read(self, request: Request) -> Reading:
        yield Needs([])
        stored = self.stored(request.wanted)
        batch = self.source.read(request.rows, stored) if stored else {}
        for name in request.wanted.keys() - stored.keys():
            batch[name] = request.wanted[name].cut(self._compute(name, request.rows))
        return batch

    def _compute(self, name: str, rows: Ints) -> Values:
        if name in self._partition_keys.values:
            return take(self._partition_keys.values[name], self.source.segments.locate(rows)[0])
        return self.source.segments.hidden(name, rows)

    def stored(self, wanted: Wanted) -> Wanted:
        """Return the wanted fields that the source reads, without the computed ones."""
        return {name: box for name, box in wanted.items() if name not in self._computed}

    def takes_boxes(self, name: str) -> bool:
        field = self.schema.fields[name]
        return not (field.guessed and field.ragged)

    def describe(self, wanted: Wanted) -> str:
        ways = dict.fromkeys(self.source.explain(name) for name in self.stored(wanted))
        return "; ".join(ways) or "computed from the row's place"

    def close(self) -> None:
        self.source.close()

    def parameters(self) -> object:
        return self.options

    def edges(self, kind: Edges) -> Ints:
        return self.source.segments.offsets if kind == "segments" else self.source.chunk_edges()


def without_data(step: Step) -> Step:
    """Return steps for a worker process, whose sources locate rows for errors but read none."""
    step = step.over(map(without_data, step.inputs))
    if isinstance(step, Stored):
        segments, step.source = step.source.segments, Source()
        step.source.segments = segments
    return step
