"""Turns the same steps over several sets of files into those steps over all the files.

Chained tables are read one by one, and their rows are then copied a second time to interleave them.
One table over all their files puts each row straight in its place.
"""

import pickle
from collections.abc import Sequence
from dataclasses import replace

from stoker.query.step import Step
from stoker.sources.arrays import Arrays
from stoker.steps.cast import Cast
from stoker.steps.select import Select
from stoker.steps.stored import Stored
from stoker.steps.window import Window

# Fields whose values depend on which other files a table has.
NOT_FUSED = ("_index", "_segment")


def fused(steps: Sequence[Step]) -> Step | None:
    """Return one step with the rows of all, end to end, or None if there is no such step."""
    first = steps[0]
    if any(type(s) is not type(first) or s.schema.fields != first.schema.fields for s in steps):
        return None
    if isinstance(first, Stored):
        source = Arrays.chained([step.source for step in steps if isinstance(step, Stored)])
        return None if source is None else Stored(source)
    is_known = isinstance(first, Cast) or (isinstance(first, Window) and not first.by)
    if isinstance(first, Select):
        is_known = not any(first.renames(name) for name in NOT_FUSED)
    # Parameters hold arrays, which `==` cannot compare. Equal pickles mean equal parameters.
    if not is_known or len({pickle.dumps(step.parameters()) for step in steps}) > 1:
        return None
    if (inner := fused([step.inputs[0] for step in steps])) is None:
        return None
    if isinstance(first, Window):
        return first.on(inner)
    step = first.over([inner])  # a copy, which works row by row on any number of rows
    step.schema = replace(first.schema, length=inner.schema.length)
    return step
