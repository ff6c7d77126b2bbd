"""Keeps the lengths of a corpus's documents for other ranks and later runs.

Most formats must be decoded whole to learn them.
"""

from collections.abc import Callable
from contextlib import suppress

from stoker.arrays import Array
from stoker.query.step import Step, has_items
from stoker.steps.cache.fingerprint import fingerprint
from stoker.steps.stored import Stored
from stoker.storage import shared_arrays
from stoker.usercode.digest import UnknownValue

_FEWEST_ROWS_PER_FILE = 64  # or looking at the files' versions takes as long as reading them


def kept_lengths(step: Step, recipe: object, read: Callable[[], Array]) -> Array:
    """Return `read()`, which may depend on the rows of `step` and on the `recipe`."""
    key = None
    if shared_arrays.is_worth_sharing(step.schema.length) and _follows_from_files(step):
        with suppress(UnknownValue):
            key = fingerprint([step], None, ("lengths", recipe))
    return shared_arrays.get(key, "The lengths of documents", lambda: [read()])[0]


def _follows_from_files(step: Step) -> bool:
    """The results of the user's code are kept on disk only where `cache` asks for it."""
    steps = list(step.walk())
    sources = [each.source.segments for each in steps if isinstance(each, Stored)]
    if any(each.schema.python or each.schema.random or has_items(each) for each in steps):
        return False
    return all(x.paths[0] and x.length >= _FEWEST_ROWS_PER_FILE * len(x.paths) for x in sources)
