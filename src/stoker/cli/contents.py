"""What `stoker info` says of a table's images and classes."""

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.batch.box import Box
from stoker.codecs.pillow import open_image
from stoker.errors import BadItem, DataError, listing
from stoker.media.encoded import EncodedItems
from stoker.media.image.decoding import mode_of
from stoker.query import plan
from stoker.query.step import Step
from stoker.table.chain import last_step
from stoker.table.table import Table

_SAMPLED_IMAGES = 200
_SHOWN = 8


def counts(table: Table) -> dict[str, Any]:
    """Counts the rows of each class, and the sizes and modes in a sample of the images."""
    found: dict[str, Any] = {}
    for name, field in table.fields.items():
        if field.names and not field.shape:
            codes = Counter(field.places_in_names(table[name][:]).tolist())
            names = [*map(str, field.names), "missing"]
            found[name] = {"classes": {names[code]: n for code, n in sorted(codes.items())}}
        elif field.kind == "item" and mode_of(field) and len(table):
            found[name] = _of_images(last_step(table), name)
    return found


def describe(found: dict[str, Any]) -> list[str]:
    lines = []
    for name, kinds in found.items():
        for kind, tally in kinds.items():
            sample = "" if kind == "classes" else f" among {sum(tally.values()):,} images"
            shown = (f"{value} ({count:,})" for value, count in Counter(tally).most_common())
            lines.append(f"{name}: {len(tally):,} {kind}{sample}: {listing(shown, _SHOWN)}")
    return lines


def _of_images(step: Step, name: str) -> dict[str, Any]:
    """Reads the headers of evenly spaced images, as their files have them."""
    length, sizes, modes = step.schema.length, Counter[str](), Counter[str]()
    rows = np.linspace(0, length - 1, min(length, _SAMPLED_IMAGES)).astype(np.int64)
    images = EncodedItems.of(plan.read_field(step, name, rows, Box(form="encoded")))
    for position in np.arange(len(images))[:, None]:
        size = mode = "unreadable"
        with suppress(BadItem, DataError):
            data = images.take(position).read_first()
            with open_image(data) as image:
                size, mode = f"{image.width}x{image.height}", image.mode
        sizes[size] += 1
        modes[mode] += 1
    return {"sizes": dict(sizes), "modes": dict(modes)}
