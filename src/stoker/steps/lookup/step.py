"""`lookup`: strings or numbers, or lists of them, to ids."""

import operator
from dataclasses import replace

import numpy as np

from stoker.arrays import Ints
from stoker.batch import buffers
from stoker.batch.box import LOOSE, Wanted
from stoker.batch.field import Field
from stoker.batch.meaning import Meaning
from stoker.batch.values import Blobs, Ragged, Values, map_items
from stoker.errors import BadItem, DataError
from stoker.query.plan import error_at
from stoker.query.shapes import fit
from stoker.query.step import Needs, Reading, Request, Step
from stoker.steps.lookup.vocabulary import NOT_FOUND, Vocabulary


class Lookup(Step):
    """Replaces the values of a field by their ids."""

    is_rowwise = True

    def __init__(self, inner: Step, name: str, vocab: Vocabulary, unknown: int | None) -> None:
        self.inputs, self._name, self._vocab = (inner,), name, vocab
        self._unknown = None if unknown is None else operator.index(unknown)
        self._ids = np.append(vocab.ids, self._unknown or 0)  # `NOT_FOUND` picks the last
        field = inner.schema.field(name)
        # Codes are looked up by what they stand for. Their last entry is for the missing code, -1.
        self._categories = field.names if field.is_keyed_by_names(vocab.has_words) else None
        if self._categories is None:
            _check_kinds(name, field, vocab)
        else:
            self._positions_of_codes = vocab.find_objects([*self._categories, None])
        axes = Meaning(dimensions=field.dimensions, row_dimension=field.row_dimension)
        made = replace(
            field.meaning_as(axes), dtype=np.dtype(np.int64), kind="array", optional=False
        )
        self.schema = inner.schema.changing({name: made})

    def read(self, request: Request) -> Reading:
        box = request.wanted.get(self._name)
        wanted = request.wanted if box is None else request.wanted | {self._name: LOOSE}
        [batch] = yield Needs([(self.inputs[0], request.of(wanted))])
        if box is not None:
            try:
                ids = self._ids_of(batch[self._name])
            except BadItem as error:
                raise error_at(self, request, error.position, self._name, str(error)) from None
            batch[self._name] = fit(ids, box, self, request, self._name)
        return batch

    def describe(self, wanted: Wanted) -> str:
        return "lookup" if self._name in wanted else ""

    def parameters(self) -> object:
        return self._name, self._vocab.entries, self._ids, self._unknown, self._categories

    def _ids_of(self, values: Values) -> Values:
        if isinstance(values, Blobs):
            return self._checked(self._vocab.find_words(values), values, 1)
        if isinstance(values, Ragged):
            return map_items(self._ids_of, values)
        flat = values.ravel()
        if self._categories is not None and flat.dtype.kind in "biuf":
            flat = self.inputs[0].schema.fields[self._name].places_in_names(flat)
            positions = self._positions_of_codes[flat]
        elif flat.dtype.kind in "biuf":
            positions = self._vocab.find_numbers(flat)
        else:
            items = flat.tolist()
            lists = values.ndim == 1 and self.schema.fields[self._name].shape
            if lists and items and all(isinstance(x, list | tuple | np.ndarray) for x in items):
                return self._ids_of(Ragged.of_lists(items))
            positions = self._vocab.find_objects(items)
        return self._checked(positions, flat, values[:1].size).reshape(values.shape)

    def _checked(self, positions: Ints, values: Values, row_size: int) -> Ints:
        """Return the ids at these positions, or raise for a value that lacks one and may not."""
        ids = buffers.empty(positions.shape, self._ids.dtype)
        np.take(self._ids, positions, out=ids, mode="wrap")
        if self._unknown is not None and (isinstance(values, Ragged) or values.dtype != object):
            return ids
        missed = np.flatnonzero(positions == NOT_FOUND).tolist()
        if self._unknown is not None and isinstance(values, np.ndarray):
            # `unknown` stands for a value, and not for a list or a record in its place.
            missed = [n for n in missed if isinstance(values[n], list | dict)]
        if not missed:
            return ids
        [value] = values[missed[0] : missed[0] + 1].tolist()
        if self._categories is not None:
            value = [*self._categories, None][value]
        raise BadItem(_why_unknown(value), missed[0] // row_size)


def _why_unknown(value: object) -> str:
    if isinstance(value, list | dict):
        return f"expected text or a number, found {value!r:.80}. Mend it in .map first."
    if value is None or value != value:
        return f"the value is missing ({value}). Add None to the vocabulary, or pass unknown=."
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return f"{value!r:.80} is not in the vocabulary. Add it, or pass unknown=."


def _check_kinds(name: str, field: Field, vocab: Vocabulary) -> None:
    """Refuse a vocabulary that could match nothing, so that all would become `unknown`."""
    if field.dtype.kind not in "OSUbiuf":
        raise DataError(f"expected text or numbers to look up, found {field}.", field=name)
    if field.dtype.kind in "biuf" and vocab.has_words and not vocab.has_numbers:
        message = f"expected text to look up, found {field}."
        raise DataError(f"{message} Name a text field, or give numbers in vocab.", field=name)
    is_text = field.kind in ("text", "bytes") or field.dtype.kind in "SU"
    if is_text and vocab.has_numbers and not vocab.has_words:
        raise TypeError(f"vocab must hold strings, since the field {name!r} is text")
