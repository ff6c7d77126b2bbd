"""What every step is: a schema, and a way to answer requests by asking its inputs.

A table is a tree of steps, whose leaves read stored data and whose root is the last call in the
user's chain. A `Request` travels from the root to the leaves, and batches travel back.
"""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal, Self

import numpy as np

from stoker.arrays import Array, Ints, Keys
from stoker.batch import keys
from stoker.batch.box import Wanted
from stoker.batch.field import Field
from stoker.batch.values import Batch
from stoker.errors import no_such_field
from stoker.media.item_cache import ItemCache
from stoker.query.runs import Runs

# A segment is the rows of one file or group. A chunk is rows that are stored and decoded together.
Edges = Literal["segments", "chunks"]

PYTHON_ROWS = 256  # the most rows that the user's code gets at once, where no batch size applies


@dataclass(frozen=True)
class Schema:
    """Describes a step's output: its length and fields, and what is known of the steps so far."""

    length: int
    fields: dict[str, Field]  # the hidden ones too
    hidden: frozenset[str] = frozenset()  # fields that are left out of batches unless selected
    spans: frozenset[str] = frozenset()  # fields that can be read with `Box.span`
    effort: int = 0  # the time to decode or parse a row, as the bytes that take as long to copy
    depth: int = 0  # how many steps come before this one, which gives each its own draws
    random: str | None = None  # for messages, the name of a step so far that is known to be random
    python: bool = False  # whether a step so far runs the user's code
    per_batch: bool = False  # whether a row's values depend on which rows are read with it
    pads_to_longest: bool = False  # whether a step so far pads to the longest row of a batch
    overlaps: bool = False  # whether rows share data, as windows do

    @property
    def visible(self) -> list[str]:
        return [name for name in self.fields if name not in self.hidden]

    def field(self, name: str) -> Field:
        if name not in self.fields:
            raise no_such_field(name, [*self.visible, *sorted(self.hidden)])
        return self.fields[name]

    def next(self, **changes: Any) -> "Schema":
        """Return the schema for the following step, with `changes`."""
        return replace(self, depth=self.depth + 1, **changes)

    def changing(self, fields: dict[str, Field], **changes: Any) -> "Schema":
        """The schema after a step that makes or replaces `fields`."""
        changes = {"hidden": self.hidden - fields.keys(), "spans": frozenset(), **changes}
        return self.next(fields=self.fields | fields, **changes)

    def beside(self, other: "Schema") -> "Schema":
        """Return this schema with the effort and flags of `other`, for a step that reads both."""
        return replace(
            self,
            effort=max(self.effort, other.effort),
            depth=max(self.depth, other.depth),
            random=self.random or other.random,
            python=self.python or other.python,
            per_batch=self.per_batch or other.per_batch,
            pads_to_longest=self.pads_to_longest or other.pads_to_longest,
            overlaps=self.overlaps or other.overlaps,
        )


@dataclass(frozen=True, eq=False)
class Request:
    """The rows and fields that a step is asked for.

    Requests are made for every batch, so the methods avoid the slower `dataclasses.replace`.
    """

    rows: Ints
    wanted: Wanted
    keys: Keys | None = None  # one a row, to seed its randomness
    probe: bool = False  # a read that a step makes to set itself up, which must fill no cache
    given: Batch | None = None  # in a stream, the block that `rows` refer to
    cuts: list[int] | None = None  # if `rows` are several batches, where each starts, and the end

    def of(self, wanted: Wanted) -> "Request":
        """Return a request for other fields of the same rows."""
        return Request(self.rows, wanted, self.keys, self.probe, self.given, self.cuts)

    def at(self, rows: Ints) -> "Request":
        """Return a request for as many other rows, with the same fields and keys."""
        return Request(rows, self.wanted, self.keys, self.probe, self.given, self.cuts)

    def subset(self, positions: Ints) -> "Request":
        """Return a request for the rows at `positions` in this one."""
        wanted = {name: box.for_rows(positions) for name, box in self.wanted.items()}
        picked = None if self.keys is None else self.keys[positions]
        return Request(self.rows[positions], wanted, picked, self.probe, self.given)

    def keyed(self, values: Ints | int) -> "Request":
        """Return the request with new random keys, derived from its own and from `values`."""
        if self.keys is None:
            return self
        derived = keys.derive(self.keys, values)
        return Request(self.rows, self.wanted, derived, self.probe, self.given, self.cuts)

    def keys_for(self, step: "Step") -> Keys:
        """Return a random key for each row, which differs between steps of different depths."""
        row_keys = np.zeros(len(self.rows), np.uint64) if self.keys is None else self.keys
        return keys.derive(row_keys, -step.schema.depth)


@dataclass(frozen=True)
class Needs:
    """What a step asks of its inputs. With `python`, it will then run the user's code.

    A `bulky` step makes far more bytes than it is given, as decoding does, so if a worker
    process needs its result, the step should run in that worker.

    A step that `reads_directly` also reads from its inputs besides these requests. A worker process
    has no data to read, so that step runs in the main process, with any bulky ones before it.
    """

    requests: list[tuple["Step", Request]]
    python: bool = False
    bulky: bool = False
    reads_directly: bool = False


# A reading yields once, is sent a batch for each request, and returns its own batch. Pausing there
# lets the loader see all reads before any is made, and choose the thread for what follows.
Reading = Generator[Needs, list[Batch], Batch]


class Step:
    """One operation of a table or stream, which answers requests by reading from its `inputs`."""

    schema: Schema
    inputs: tuple["Step", ...] = ()
    is_rowwise = False  # whether row `i` of each request that it makes is for its own row `i`
    is_sealed = False  # whether it holds its rows, so that `rewritten` stops at it
    passes_boxes_on = False  # whether it asks its inputs for the very boxes that it is asked for
    user_code: Any = None  # the user's function or transform that it calls

    def read(self, request: Request) -> Reading:
        """Produce the wanted fields, in memory that belongs to the caller. See `Reading`."""
        raise NotImplementedError

    def describe(self, wanted: Wanted) -> str:
        """What it does for these fields, for people. Empty if that is nothing."""
        return type(self).__name__.lower()

    def parameters(self) -> object:
        """Return all that its values depend on besides its inputs, for the key of a disk cache."""
        raise NotImplementedError

    def unknown_parameters(self) -> str | None:
        """Name what its values depend on that `parameters` cannot give, if anything."""
        return None

    def edges(self, kind: Edges) -> Ints:
        """The rows at which segments or chunks start, and then the length."""
        return self.inputs[0].edges(kind)

    def rows_behind(self, rows: Runs) -> list[Runs]:
        """For each input, the rows that these rows are made from, so that a split can see leaks."""
        return [rows] * len(self.inputs)

    def fields_behind(self, name: str) -> list[tuple["Step", str]]:
        """Each input that has a field, with the name that it has there."""
        return [(inner, name) for inner in self.inputs if name in inner.schema.fields]

    def takes_boxes(self, name: str) -> bool:
        """Whether an index such as `[-3:]` may be resolved against a field's `shape`, as a box.

        A guessed shape may be wrong for some rows. It will do only if the box gets to the source,
        which refuses a file of another shape.
        """
        if not self.schema.fields[name].guessed:
            return True
        behind = self.fields_behind(name)
        return self.passes_boxes_on and all(inner.takes_boxes(old) for inner, old in behind)

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        """The scale and shift that a field ends in, if it can be read with `Box.unscaled`."""
        return None

    def takes_many_batches(self) -> bool:
        """Whether it can answer one request for several batches, once its inputs have done so."""
        return not self.schema.per_batch and not self.schema.python

    def for_epoch(self, optimize: bool) -> "Step":
        """This step, or a rebuilt one if `optimize` or the user's transform has changed."""
        return self

    def keeping_in(self, cache: ItemCache) -> "Step":
        """This step, or a copy for a loader, which keeps the items that it decodes in `cache`."""
        return self

    def for_one_pass(self) -> "Step":
        """This step, or one like it that keeps nothing, as its rows will be read only once."""
        return self

    def for_cache(self) -> "Step":
        """This step, or one like it that raises if the user's code turns out to be random."""
        return self

    def how_to_allow_shapes(self, name: str) -> str | None:
        """The option by which a batch may hold rows of several shapes in a field, if any."""
        field = self.schema.fields[name]
        unchanged = (inner for inner in self.inputs if inner.schema.fields.get(name) is field)
        return next((inner.how_to_allow_shapes(name) for inner in unchanged), None)

    def close(self) -> None:
        """Let go of the files that it and the steps before it hold open."""
        for step in self.inputs:
            step.close()

    def over(self, inputs: Iterable["Step"]) -> Self:
        """A copy of this step that reads from other inputs, which have the same schemas."""
        step = copy.copy(self)
        step.inputs = tuple(inputs)
        return step

    def walk(self) -> Iterator["Step"]:
        """This step and all before it."""
        yield self
        for step in self.inputs:
            yield from step.walk()


def rewritten(step: Step, change: Callable[[Step], Step]) -> Step:
    """Return the step with `change` applied to it and to all before it, first to last."""
    if step.is_sealed:
        return step
    inputs = [rewritten(inner, change) for inner in step.inputs]
    if any(new is not old for new, old in zip(inputs, step.inputs, strict=True)):
        step = with_inputs(step, inputs)
    return change(step)


def with_item_cache(step: Step, cache: ItemCache) -> Step:
    """Return the steps that a loader runs. The table's own never hold a cache, or its memory."""
    return rewritten(step, lambda each: each.keeping_in(cache))


def with_inputs(step: Step, inputs: Sequence[Step]) -> Step:
    """Like `step.over`, for inputs that may run Python or be random where the old ones did not."""
    step = step.over(inputs)
    step.schema = reduce(Schema.beside, [inner.schema for inner in inputs], step.schema)
    return step


def can_read_batches_together(step: Step) -> bool:
    """Whether several batches can be read as one, and cut up before any step that needs just one.

    The user's code needs one batch at a time, and so does padding to the longest row.
    """
    if step.schema.python or step.schema.per_batch:
        return (
            bool(step.inputs)
            and step.is_rowwise
            and all(map(can_read_batches_together, step.inputs))
        )
    # Items are decoded where the user's code runs, and their size may depend on the batch.
    return not has_items(step)


def has_items(step: Step) -> bool:
    """Whether it gives a field that is decoded from files, such as images."""
    return any(field.kind == "item" for field in step.schema.fields.values())


def bytes_per_row(step: Step, names: Iterable[str]) -> int:
    """The most that a row takes on its way: as these fields, or as the input of the user's code."""
    sizes = [sum(step.schema.fields[name].size for name in names)]
    for each in step.walk():
        for inner in each.inputs if each.schema.python else ():
            sizes.append(sum(inner.schema.fields[name].size for name in inner.schema.visible))
    return max(sizes)
