"""Where the files are that a table's rows name: under which folder, and in which stores."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stoker.batch import generators
from stoker.batch.box import LOOSE
from stoker.batch.values import Batch, as_array
from stoker.errors import DataError
from stoker.formats.folders.finding import folder_at
from stoker.query import plan
from stoker.query.step import Request, Step
from stoker.steps.stored import Stored
from stoker.storage.listing import joined
from stoker.storage.remote.catalog import Catalog
from stoker.storage.remote.grants import Grant
from stoker.storage.remote.urls import audience_of, is_url

_SAMPLE, _SAMPLE_OF_PYTHON = 1024, 16  # rows that show which stores a field names
_LONGEST_URL = 8192


@dataclass(frozen=True)
class Origin:
    """The options of an `open` or `stream` that a field comes from, and a sample of its text."""

    grant: Grant
    sample: Callable[[], list[str]]


@dataclass(frozen=True)
class Root:
    """The folder that relative paths are under, and the catalog for all URLs."""

    folder: str
    catalog: Catalog

    @staticmethod
    def of(folder: str, options: Mapping[str, Any] | None, origins: Sequence[Origin]) -> "Root":
        """Make the root of a decode. Without `options`, it has those of the field's origins."""
        catalog = Catalog(options, list(dict.fromkeys(origin.grant for origin in origins)))
        whole = folder_at(folder, catalog)
        grants = catalog.access.inherited if options is None else (catalog.access.grant,)
        may_differ = len(grants) > 1 and any(grant.is_given or grant.named for grant in grants)
        if may_differ or any(grant.lacks_a_store for grant in grants):
            for origin in origins:
                named = [folder] if is_url(folder) else filter(is_url, origin.sample())
                (origin.grant if options is None else grants[0]).note_rows(map(audience_of, named))
        return Root(whole, catalog)

    @property
    def is_given(self) -> bool:
        """Whether `decode` was given a folder other than the current one, or options."""
        return self.folder != os.getcwd() or self.catalog.access.grant.is_given

    def join(self, path: str) -> str:
        return self.catalog.tag(path) if is_url(path) else joined(self.folder, path)


def origins_of(step: Step, name: str) -> list[Origin]:
    """Return the tables that a field comes from.

    If those know of no store, as with paths that were joined to a table in a bucket, return the
    others that name one.
    """
    found = _traced(step, name)
    if any(origin.grant.is_given or origin.grant.named for origin in found):
        return found
    return [Origin(grant, list) for grant in _grants(step) if grant.named] or found


def _traced(step: Step, name: str) -> list[Origin]:
    """Follow a field back through `concat`, `mix` and `join`, until one table is left."""
    grants = _grants(step)
    # A part of a field, such as the first of several URLs, is followed if it has kept the name.
    behind = step.fields_behind(name) or Step.fields_behind(step, name)
    if len(grants) > 1 and behind:
        return [origin for inner, old in behind for origin in _traced(inner, old)]
    return [Origin(grant, partial(sample_text, step, name)) for grant in grants]


def _grants(step: Step) -> list[Grant]:
    opened = (each for each in step.walk() if isinstance(each, Stored))
    return list(dict.fromkeys(s.catalog.access.grant if s.catalog else Grant(None) for s in opened))


def sample_text(step: Step, name: str, given: Batch | None = None) -> list[str]:
    """Return a field's text in rows from all over a table."""
    length = step.schema.length
    count = min(length, _SAMPLE_OF_PYTHON if step.schema.python else _SAMPLE)
    rows = np.linspace(0, length - 1, count).astype(np.int64)
    # A bad row fails when it is read, where `on_error` applies.
    with generators.preserve_rng_state(), suppress(DataError):
        if count and step.schema.field(name).kind != "item":
            batch = plan.read(step, Request(rows, {name: LOOSE}, probe=True, given=given))
            return list(texts_in(as_array(batch[name])))
    return []


def texts_in(item: Any) -> Iterator[str]:
    if isinstance(item, np.ndarray) and item.dtype.kind in "OSU":
        item = item.tolist()
    if isinstance(item, list):
        yield from (text for each in item for text in texts_in(each))
    elif isinstance(item, dict) and item.get("bytes") is None:
        yield from texts_in(item.get("path"))
    elif isinstance(item, str | bytes) and len(item) < _LONGEST_URL:
        yield item if isinstance(item, str) else item.decode(errors="replace")
