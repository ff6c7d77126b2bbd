"""`pack`: documents of differing length, put together in rows of one length."""

import operator
from dataclasses import dataclass, replace

import numpy as np

from stoker import kernels
from stoker.arrays import Array, DType, Ints, address, casts_exactly, ints, offsets_of
from stoker.batch import buffers, keys
from stoker.batch.box import LOOSE, WHOLE, Wanted
from stoker.batch.field import INDEX, Field
from stoker.batch.meaning import Dimension
from stoker.batch.values import Batch, Ragged, as_ragged
from stoker.errors import DataError, listing
from stoker.query.fill_values import conventional_fill
from stoker.query.lengths import lengths_of
from stoker.query.plan import error_at
from stoker.query.runs import Runs
from stoker.query.step import Edges, Needs, Reading, Request, Schema, Step
from stoker.runtime.notices import notice
from stoker.sources.segments import HIDDEN
from stoker.steps.pack.placement import CutDocuments, Pieces, Placement, WholeDocuments
from stoker.storage import shared_arrays

_IDS = ("position_ids", "segment_ids")
_OF_TOKENIZERS = ("attention_mask", "token_type_ids", "special_tokens_mask", "position_ids")


@dataclass(frozen=True)
class PackOptions:
    """The arguments of `pack`. `values` has the fill value of each field that is packed."""

    values: dict[str, Array]
    length: int
    split: bool

    def check(self, schema: Schema) -> None:
        if operator.index(self.length) < 1:
            raise ValueError(f"length must be positive, not {self.length}")
        if schema.pads_to_longest or any(schema.fields[n].stacked for n in self.values):
            raise ValueError("padding would be packed as if it were tokens: leave out .pad")
        for name in self.values:
            field = schema.fields[name]
            if name in _IDS:
                raise ValueError(f"pack makes the field {name!r} itself: leave yours out")
            if field.dtype.hasobject or None in field.shape[1:]:
                message = f"expected lists of numbers to pack, found {field}."
                raise DataError(f"{message} Make ids first, with .lookup or .map.", field=name)
        others = [name for name in schema.visible if name not in (*self.values, *_OF_TOKENIZERS)]
        for name in others:
            # A collator that finds no labels makes its own, and the prompt then counts in the loss.
            if schema.fields[name].shape and conventional_fill(name) is not None:
                remedy = "Pack it too, or leave it out with .select first."
                raise DataError(
                    f"it says which tokens count, and would be lost. {remedy}", field=name
                )
        if others:
            notice(
                f"A packed row holds several documents, so it has no {listing(others, 5)}. Pack "
                "those too if they have a value for each token, or .select the others first."
            )

    def common_lengths(
        self, step: Step, found: dict[str, Array], given: Batch | None = None
    ) -> Array:
        """Return the lengths of the documents of `step`, on which all fields must agree."""
        first, *others = self.values
        for name in others:
            problem = f"which is not that of {first!r}. Fields that are packed together must align."
            _refuse(found[name] != found[first], found[name], problem, step, name, given)
        return found[first]

    def place(
        self, step: Step, lengths: Array, given: Batch | None = None, skipped: int = 0
    ) -> Placement:
        """Lay out the documents of `step`, which in a stream are those of the `given` buffer."""
        if not self.split and lengths.max(initial=0) > self.length:
            too_long = lengths > self.length
            problem = (
                f"but a packed row holds {self.length:,} ({too_long.sum():,} of {len(too_long):,} "
                "documents are too long). Pass split=True or a greater length, leave them out with "
                ".filter, or truncate them in .map."
            )
            _refuse(too_long, lengths, problem, step, next(iter(self.values)), given)
        recipe = "cut" if self.split else operator.index(self.length)
        key = None if given else shared_arrays.key_for(lengths, "pack", recipe)
        if self.split:
            return CutDocuments(lengths, self.length, key, skipped)
        return WholeDocuments(lengths, self.length, key)


def _refuse(
    bad: Array, lengths: Array, problem: str, step: Step, name: str, given: Batch | None
) -> None:
    if bad.any():
        message = f"its length is {lengths[row := bad.argmax()]:,}, {problem}"
        raise error_at(step, Request(ints([row]), {}, given=given), 0, name, message)


class Pack(Step):
    """Reads the documents that the requested rows hold, and copies their pieces into place."""

    def __init__(self, inner: Step, options: PackOptions, placement: Placement) -> None:
        self.inputs, self.options, self.placement = (inner,), options, placement
        before, length = inner.schema, options.length
        fields = {
            name: _packed_field(before.fields[name], value.dtype, length)
            for name, value in options.values.items()
        }
        fields |= dict.fromkeys(_IDS, Field(INDEX.dtype, (length,)))
        hidden = {name: field for name, field in HIDDEN.items() if name in before.fields}
        self.schema = before.next(
            length=len(placement),
            fields=fields | hidden,
            hidden=frozenset(hidden),
            spans=frozenset(),
            effort=before.effort * -(-len(placement.lengths) // max(len(placement), 1)),
        )

    def read(self, request: Request) -> Reading:
        pieces, wanted = self.placement.pieces(request.rows), request.wanted
        names = [name for name in self.options.values if name in wanted]
        documents, numbers = pieces.documents, np.arange(len(pieces.documents))
        row_keys = None
        if self.options.split:  # neighbouring rows share a document, which may be a long one
            documents, numbers = np.unique(documents, return_inverse=True)
        if request.keys is not None:
            row_keys = np.empty(len(documents), np.uint64)
            row_keys[numbers] = keys.derive(request.keys.repeat(pieces.counts), pieces.documents)
        of_documents = Request(
            documents, dict.fromkeys(names, LOOSE), row_keys, request.probe, request.given
        )
        # A row is placed by its first document.
        firsts = pieces.documents[offsets_of(pieces.counts)[:-1]]
        hidden = dict.fromkeys(wanted.keys() & self.schema.hidden - {"_index"}, WHOLE)
        of_firsts = Request(firsts, hidden, probe=request.probe, given=request.given)
        found, batch = yield Needs([(self.inputs[0], of_documents), (self.inputs[0], of_firsts)])
        for name in names:
            rows = self._checked(found, name, of_documents)
            batch[name] = self._assemble(rows, numbers, pieces, name)
        for name in wanted.keys() & _IDS:
            batch[name] = out = buffers.empty((len(firsts), self.options.length), INDEX.dtype)
            kernels.text.packing.number_tokens(pieces.counts, pieces.sizes, name == _IDS[1], out)
        if "_index" in wanted:
            batch["_index"] = request.rows.copy()
        return {name: box.cut(batch[name]) for name, box in wanted.items()}

    def describe(self, wanted: Wanted) -> str:
        tokens, room = int(self.placement.lengths.sum()), self.schema.length * self.options.length
        return f"pack ({1 - tokens / max(room, 1):.1%} padding)"

    def parameters(self) -> object:
        return (*vars(self.options).values(), self.placement.lengths)

    def edges(self, kind: Edges) -> Ints:
        return np.array([0, self.schema.length])

    def rows_behind(self, rows: Runs) -> list[Runs]:
        return [Runs.of(self.placement.pieces(rows.rows()).documents)]

    def _checked(self, batch: Batch, name: str, request: Request) -> Ragged | None:
        """The copy checks no bounds, so each document must have the length it was placed by."""
        if not len(request.rows):
            return None
        lengths, expected = lengths_of(batch[name]), self.placement.lengths[request.rows]
        if len(odd := np.flatnonzero(lengths != expected)):
            message = (
                f"its length was {expected[odd[0]]:,} when it was packed, and is "
                f"{lengths[odd[0]]:,} now. Put .cache() before .pack, and random steps after it."
            )
            raise error_at(self.inputs[0], request, int(odd[0]), name, message)
        rows, item = as_ragged(batch[name]), self.schema.fields[name].shape[1:]
        dtype = self.options.values[name].dtype  # in a stream, ints may have turned to floats
        if (
            not isinstance(rows, Ragged)
            or rows.values.shape[1:] != item
            or not (rows.values.dtype == dtype or casts_exactly(rows.values, dtype))
        ):
            token = Field(dtype, item)
            message = f"expected tokens of {token} in all documents. Give them one type first."
            raise error_at(self.inputs[0], request, 0, name, message)
        return rows

    def _assemble(self, rows: Ragged | None, numbers: Ints, pieces: Pieces, name: str) -> Array:
        """Copy each piece from its document `rows[number]`, and fill the rest of each row."""
        value, shape = self.options.values[name], self.schema.fields[name].shape
        out = buffers.empty((len(pieces.counts), *shape), value.dtype)  # type: ignore[arg-type]
        if rows is None:
            return out
        flat, filler = np.ascontiguousarray(rows.values, value.dtype), np.full_like(out[0], value)
        length, item = self.options.length, out[0, :1].nbytes
        tokens_before = offsets_of(pieces.sizes)
        row_edges = tokens_before[offsets_of(pieces.counts)]
        row_starts, used = np.arange(len(out)) * length, np.diff(row_edges)
        starts_in_out = tokens_before[:-1] + np.repeat(row_starts - row_edges[:-1], pieces.counts)
        sources = address(flat) + (rows.offsets[numbers] + pieces.starts) * item
        kernels.io.copy.copy_ranges(
            np.append(sources, np.full_like(used, address(filler))),
            np.append(pieces.sizes, length - used) * item,
            address(out) + np.append(starts_in_out, row_starts + used) * item,
        )
        return out


def _packed_field(field: Field, dtype: DType, length: int) -> Field:
    dimensions = (Dimension(), *field.dimensions[1:]) if field.dimensions else ()
    meaning = replace(field.meaning, dimensions=dimensions)
    return Field(dtype, (length, *field.shape[1:])).meaning_as(meaning)
