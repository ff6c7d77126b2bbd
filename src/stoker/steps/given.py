"""The steps that only streams have: the block that they start from, and `filter`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.batch.box import LOOSE
from stoker.batch.field import Field
from stoker.batch.rows import to_rows
from stoker.batch.values import private, take
from stoker.steps.shapes import fit
from stoker.steps.step import Needs, Reading, Request, Schema, Step

KEEP = "_keep"


class StreamBlock(Step):
    """The first step of a stream, which reads from the block in `Request.given`."""

    def __init__(self, schema: Schema, how: str) -> None:
        self.schema, self._how = schema, how

    def read(self, request: Request) -> Reading:
        yield Needs([])
        assert request.given is not None
        batch = {}
        for name, box in request.wanted.items():
            values = take(request.given[name], request.rows)
            if request.probe:  # the sample is kept for later steps, and other blocks are used once
                values = private(values, self.schema.fields[name])
            batch[name] = fit(values, box, self, request, name)
        return batch

    def describe(self, wanted: object) -> str:
        return self._how


class Predicate(Step):
    """Adds the field `KEEP`, which says whether a row passes the user's test."""

    def __init__(self, inner: Step, test: Callable[[dict[str, Any]], Any]) -> None:
        self.inputs, self.test = (inner,), test
        fields = {KEEP: Field(np.dtype(bool))}
        self.schema = inner.schema.changing(fields, python=True, per_batch=True)

    def read(self, request: Request) -> Reading:
        inner = self.inputs[0]
        wanted = dict.fromkeys(inner.schema.fields, LOOSE)
        [batch] = yield Needs([(inner, request.of(wanted))], python=True)
        places = np.arange(len(request.rows))
        copies = {name: take(batch[name], places) for name in inner.schema.visible}
        rows = to_rows(copies, len(places))
        return batch | {KEEP: np.array([bool(self.test(row)) for row in rows], bool)}
