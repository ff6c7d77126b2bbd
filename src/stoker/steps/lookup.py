"""`lookup`: strings, or lists of them, to ids."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import ints
from stoker.batch.box import LOOSE, Wanted
from stoker.batch.values import Blobs, Ragged, Values, as_array
from stoker.errors import DataError
from stoker.steps.plan import error_at
from stoker.steps.shapes import fit
from stoker.steps.step import Needs, Reading, Request, Step


class _UnknownWord(Exception):
    """The value at `place` has no id."""

    def __init__(self, place: int, message: str) -> None:
        self.place, self.message = place, message


class Lookup(Step):
    """Replaces the strings of a field by their ids, through a hash table."""

    def __init__(self, inner: Step, name: str, vocab: Any, unknown: int | None) -> None:
        self.inputs, self._name = (inner,), name
        self._unknown = None if unknown is None else operator.index(unknown)
        field = inner.schema.field(name)
        if field.dtype.kind not in "OSU":
            message = f"expected text to look up, found {field}. Name a text field."
            raise DataError(message, field=name)
        words, ids = _parse(vocab)
        self._words = _encoded(words)
        self._ids = ints([*ids, self._unknown or 0])  # a word that is not found has the place -1
        # The number of slots is a power of two, and more than twice the number of words.
        self._slots = np.full((2 << len(words).bit_length(), 4), -1, np.int64)
        kernels.words.fill(self._words.values, self._words.offsets, self._slots)
        made = replace(field, dtype=np.dtype(np.int64), kind="array")
        self.schema = inner.schema.changing({name: made})

    def read(self, request: Request) -> Reading:
        box = request.wanted.get(self._name)
        wanted = request.wanted if box is None else request.wanted | {self._name: LOOSE}
        [batch] = yield Needs([(self.inputs[0], request.of(wanted))])
        if box is not None:
            try:
                ids = self._ids_of(batch[self._name])
            except _UnknownWord as miss:
                raise error_at(self, request, miss.place, self._name, miss.message) from None
            batch[self._name] = fit(ids, box, self, request, self._name)
        return batch

    def describe(self, wanted: Wanted) -> str:
        return "lookup" if self._name in wanted else ""

    def parameters(self) -> object:
        return self._name, self._words.values, self._words.offsets, self._ids, self._unknown

    def _ids_of(self, values: Values) -> Values:
        if isinstance(values, Blobs):
            return self._find(values)
        if isinstance(values, Ragged):
            try:
                return Ragged(self._ids_of(values.values), values.offsets)
            except _UnknownWord as miss:
                row = int(np.searchsorted(values.offsets, miss.place, "right")) - 1
                raise _UnknownWord(row, miss.message) from None
        items = values.ravel().tolist()
        lists = values.ndim == 1 and self.schema.fields[self._name].shape
        if lists and items and all(isinstance(item, list | tuple | np.ndarray) for item in items):
            return self._ids_of(Ragged.of_lists(items))
        try:
            _check_text(items)
            return as_array(self._find(_encoded(items))).reshape(values.shape)
        except _UnknownWord as miss:
            raise _UnknownWord(miss.place // (values.size // len(values)), miss.message) from None

    def _find(self, text: Blobs) -> Values:
        known = self._words
        found = np.empty(len(text), np.int64)
        kernels.words.find(
            known.values, known.offsets, self._slots, text.values, text.offsets, found
        )
        if self._unknown is None and len(found) and found.min() < 0:
            place = int(found.argmin())
            word = text[place : place + 1].tolist()[0]
            word = word.decode(errors="replace") if isinstance(word, bytes) else word
            raise _UnknownWord(
                place, f"{word!r:.80} is not in the vocabulary. Add it, or pass unknown=."
            )
        return self._ids[found]


def _parse(vocab: Any) -> tuple[list[str | bytes], Iterable[int]]:
    """The words, and their ids."""
    words = list(vocab)
    all_text = all(isinstance(word, str | bytes) for word in words)
    if isinstance(vocab, str | set | frozenset) or not all_text:
        raise TypeError("vocab must be a dict from strings to ids, or a list of strings")
    if len(set(words)) < len(words):
        raise ValueError(f"vocab holds {Counter(words).most_common(1)[0][0]!r} more than once")
    if isinstance(vocab, Mapping):
        return words, map(operator.index, vocab.values())
    return words, range(len(words))


def _check_text(items: list[Any]) -> None:
    if set(map(type, items)) <= {str, bytes}:  # much quicker than the loop
        return
    for place, item in enumerate(items):
        if not isinstance(item, str | bytes):
            raise _UnknownWord(place, f"expected text, found {item!r:.80}. Mend it in .map first.")


def _encoded(words: Iterable[str | bytes]) -> Blobs:
    return Blobs.of(
        [w if isinstance(w, bytes) else w.encode("utf-8", "surrogatepass") for w in words]
    )
