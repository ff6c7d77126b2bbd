"""Expands a request through all steps down to the stored data, and then runs it."""

from collections.abc import Iterator

import numpy as np

from stoker.arrays import Ints, ints, slices
from stoker.batch.box import WHOLE, Box
from stoker.batch.values import Batch, Values, as_array, concatenate
from stoker.errors import DataError
from stoker.query.step import PYTHON_ROWS, Request, Step
from stoker.runtime.threads import current_pool
from stoker.sources.segments import HIDDEN

Route = tuple[int, ...]  # which input to take at each level, from the root down


class Plan:
    """The tree of reads that answers one request, with a node for each step that is asked.

    Making a plan runs each step up to its `yield`, and `advance` runs the rest. A paused generator
    cannot be pickled, so a worker process makes the plan anew. `known` then has the batches that
    are computed already, by route, whose steps are not asked again.
    """

    def __init__(
        self, step: Step, request: Request, known: dict[Route, Batch] | None = None
    ) -> None:
        self.step, self.request = step, request
        self.batch: Batch | None = known.get(()) if known else None
        self.inputs: list[Plan] = []
        self._python = self._bulky = self._reads_directly = False
        if not request.wanted:
            self.batch = {}
        if self.batch is None:
            self._reading = step.read(request)
            needs = next(self._reading)
            self._python, self._bulky = needs.python, needs.bulky
            self._reads_directly = needs.reads_directly
            for number, (inner, asked) in enumerate(needs.requests):
                below = {r[1:]: batch for r, batch in (known or {}).items() if r[0] == number}
                self.inputs.append(Plan(inner, asked, below))

    def advance(self, *, python: bool, bulky: bool = True) -> Batch | None:
        """Run the steps that are ready.

        Steps that call the user's code run only if `python`, and bulky ones only if `bulky`.
        Returns the batch, or None if there are steps left.
        """
        if self.batch is None:
            bulky = bulky or self._reads_directly
            batches = [inner.advance(python=python, bulky=bulky) for inner in self.inputs]
            ready = [batch for batch in batches if batch is not None]
            waits = (self._python and not python) or (self._bulky and not bulky)
            if len(ready) == len(batches) and not waits:
                self.inputs = []
                try:
                    self._reading.send(ready)
                except StopIteration as stop:
                    self.batch = stop.value
        return self.batch

    def advance_shared(self) -> Batch | None:
        """Run the steps that can take several batches at once. Returns the batch if that is all."""
        ready = [inner.advance_shared() is not None for inner in self.inputs]
        return self.finish() if all(ready) and self.step.takes_many_batches() else self.batch

    def finish(self) -> Batch:
        """Run all remaining steps, and return the batch."""
        batch = self.advance(python=True)
        assert batch is not None
        return batch

    def known(self) -> dict[Route, Batch]:
        """Return the finished batches by route, for another process to carry on from."""
        if self.batch is not None:
            return {(): self.batch}
        return {
            (number, *route): batch
            for number, inner in enumerate(self.inputs)
            for route, batch in inner.known().items()
        }

    def walk(self) -> Iterator["Plan"]:
        """The plans that are still to be run, each after its inputs."""
        if self.batch is None:
            for inner in self.inputs:
                yield from inner.walk()
            yield self


def read(step: Step, request: Request) -> Batch:
    """Answer a request at once, including any steps that run the user's code."""
    return Plan(step, request).finish()


def read_field(step: Step, name: str, rows: Ints | None = None, box: Box = WHOLE) -> Values:
    """Read one field, by default of all rows, for steps that need it in order to be built."""
    rows = np.arange(step.schema.length) if rows is None else rows
    costly = name not in HIDDEN and (step.schema.python or step.schema.effort)
    size = PYTHON_ROWS if costly else 1 << 20
    with current_pool() as pool:
        batches = [
            pool.run(Plan(step, Request(rows[section], {name: box}, probe=True)).finish)[name]
            for section in slices(len(rows), size) or [slice(0, 0)]
        ]
    return concatenate(batches)


def error_at(
    step: Step, request: Request, position: int, field: str | None, message: str
) -> DataError:
    """An error that names where row `position` of a request came from."""
    wanted = dict.fromkeys(("_file", "_segment", "_row"), WHOLE)
    if not wanted.keys() <= step.schema.fields.keys() or not len(request.rows):
        return DataError(message, field=field)
    found = read(step, request.of(wanted).subset(ints([position])))
    path, segment, row = (as_array(found[name])[0] for name in wanted)
    inside = "" if segment == path else f"in group {str(segment).removeprefix(f'{path}:')!r}, "
    return DataError(inside + message, path or None, field, int(row))


def note_at(step: Step, request: Request, position: int, method: str, batched: bool) -> str:
    """Return a note for an error in the user's function, which says where its row came from."""
    where = str(error_at(step, request, position, None, "here")).removesuffix(": here")
    return (
        f"Raised by the function in {method}, at {where}" + " and the rest of its batch" * batched
    )
