"""The first step of every stream: the block of rows that it is given."""

from stoker.batch.values import private, take
from stoker.query.shapes import fit
from stoker.query.step import Needs, Reading, Request, Schema, Step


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

    def parameters(self) -> object:
        return self._how

    def describe(self, wanted: object) -> str:
        return self._how
