"""Finds the lengths of a dataset's rows, for `by_length` and `max_tokens`."""

from numbers import Real
from typing import Any

import numpy as np

from stoker.arrays import SECTION, Array, ints, narrow_type, slices
from stoker.batch import generators
from stoker.datasets.known import hugging_face
from stoker.errors import DataError
from stoker.loader.config import LoaderConfig
from stoker.order.by_length import LengthGrouping
from stoker.query.lengths import read_lengths
from stoker.query.plan import error_at
from stoker.query.step import Request, Step
from stoker.runtime.progress import progress
from stoker.steps.cache.lengths import kept_lengths
from stoker.steps.mix.step import Mix
from stoker.steps.pad import Pad
from stoker.steps.subset import Subset
from stoker.storage.shared_arrays import held
from stoker.table import opening
from stoker.table.chain import last_step
from stoker.table.table import Table

_STEPS = 60_000  # into which fractional lengths are divided, up to the longest
_PARTS_OF_A_TOKEN = 1024  # to which they are rounded up under `max_tokens`


def grouping_for(config: LoaderConfig) -> LengthGrouping:
    """Reads the lengths, and checks that each row fits in a batch."""
    dataset, name, limit = config.dataset, config.by_length, config.max_tokens
    if hugging_face.is_dataset(dataset) and dataset.format["type"] != "custom":
        is_list = hasattr(dataset.features.get(name), "feature")
        dataset = opening.open(dataset, name, ragged=name if is_list else ())
    step = last_step(dataset) if isinstance(dataset, Table) else None
    if step is None:
        numbers, multiple = _checked(_of_samples(dataset, name), str(name)), 1
    else:
        numbers, multiple = _before_padding(step, name, config, must_hold=bool(limit))
    scale = 1.0
    sections = slices(len(numbers), SECTION)
    if numbers.dtype.kind == "f" and any((numbers[section] % 1).any() for section in sections):
        scale = _PARTS_OF_A_TOKEN if limit else _STEPS / float(numbers.max())
    lengths, dtype = numbers, narrow_type(float(numbers.max(initial=0)) * scale + 1)
    if numbers.dtype != dtype or numbers.flags.writeable:  # or it is shared already
        lengths = np.empty(len(numbers), dtype)
        for section in sections:
            some = numbers[section]
            lengths[section] = some if scale == 1 else np.ceil(some.astype(np.float64) * scale)
        held(lengths)
    size = None if limit and config.batch_size == 1 else config.batch_size
    grouping = LengthGrouping(lengths, multiple, size, limit and int(limit * scale))
    if limit and len(lengths) and (width := grouping.width(int(lengths.max())) / scale) > limit:
        longest = ints([lengths.argmax()])
        message = (
            f"its length{' with padding' * (multiple > 1)} is {width:,.10g}, more than max_tokens="
            f"{limit:,}. Raise that, leave out long rows with .filter, or truncate them in .map."
        )
        if step is None:
            raise DataError(message, field=str(name), row=int(longest[0]))
        raise error_at(step, Request(longest, {}), 0, name, message)
    return grouping


def _before_padding(
    step: Step, name: str, config: LoaderConfig, must_hold: bool, axis: int | None = None
) -> tuple[Array, int]:
    """Returns a field's lengths before it is padded, and the multiple that padding rounds up to.

    With `must_hold`, lengths that may change from one epoch to the next are refused. The length is
    that of the padded `axis`, or else that of the first axis, or of time in a sound.
    """
    if isinstance(step, Pad) and (padded := step.padded_field(name)):
        holds = must_hold and not step.length
        lengths, _ = _before_padding(step.inputs[0], padded, config, holds, step.axes[padded])
        if step.length:  # which is the one multiple of itself that any row is rounded up to
            return np.minimum(lengths, step.length), step.length
        return lengths, step.multiple
    padding = [inner for inner in step.inputs if any(isinstance(s, Pad) for s in inner.walk())]
    if padding and isinstance(step, Subset):
        lengths, multiple = _before_padding(padding[0], name, config, must_hold, axis)
        return lengths[ints(step.rows)], multiple
    if step.is_rowwise and not isinstance(step, Mix):
        for inner, old in step.fields_behind(name):
            if inner in padding:
                return _before_padding(inner, old, config, must_hold, axis)
    field = step.schema.field(name)
    if not field.shape and field.dtype.kind in "iuf":
        column = Table(step)[name]
        numbers = np.empty(step.schema.length, field.dtype)
        for section in slices(len(numbers), SECTION):
            found = column[section]  # which may be of a wider type than the first rows were
            numbers = numbers.astype(np.result_type(numbers, found), copy=False)
            numbers[section] = found
        return _checked(numbers, name), 1
    if field.stacked and field.ragged and (step.schema.pads_to_longest or not field.decoding):
        raise ValueError(f"by_length cannot see the lengths of {name!r}: make .pad the last step")
    if must_hold and step.schema.random and step.schema.python:
        raise ValueError(
            f"{step.schema.random} may change the lengths of {name!r}, and break max_tokens. Put "
            "it after .pad."
        )
    if axis is None:
        axis = len(field.shape) - 1 if field.rate else 0
    if config.on_error == "replace":  # a row that is bad now may be good in another run
        return read_lengths(step, [name], axis, skips_bad_rows=True)[name], 1
    return kept_lengths(step, (name, axis), lambda: read_lengths(step, [name], axis)[name]), 1


def _of_samples(dataset: Any, key: Any) -> Array:
    """Reads every sample of a Dataset of the user's own, and leaves the generators as they were."""
    lengths = np.empty(len(dataset))
    with generators.preserve_rng_state(), progress("Reading lengths", len(lengths)) as advance:
        for index in range(len(lengths)):
            sample = dataset[index]
            try:
                value = sample[key]
                is_number = isinstance(value, Real) or getattr(value, "ndim", None) == 0
                lengths[index] = value if is_number else len(value)
            except (LookupError, TypeError) as error:
                message = f"len(sample[{key!r}]) fails ({error!r}). Give by_length another key."
                raise DataError(message, row=index) from error
            advance(1)
    return lengths


def _checked(numbers: Array, name: str) -> Array:
    if len(odd := np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))):
        message = f"{numbers[odd[0]]} is no length. Leave out such rows, or mend them."
        raise DataError(message, field=name, row=int(odd[0]))
    return numbers
