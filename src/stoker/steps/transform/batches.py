"""Takes one batch through a transform: from a table's values to a program's inputs, and back."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, slices
from stoker.batch import generators
from stoker.batch.field import Field
from stoker.batch.values import Batch, Values, as_array, concatenate, objects
from stoker.errors import BadItem, DataError, NoFastPath
from stoker.media.encoded import EncodedItems
from stoker.media.image.canvas import Canvas
from stoker.media.image.decoding import LazyImages
from stoker.media.image.operations.resizes import Resize
from stoker.media.item_cache import KeptItems
from stoker.query import plan
from stoker.query.step import Request, Step
from stoker.steps.decode.clips import Clips
from stoker.steps.decode.step import joined_clips, locating
from stoker.steps.transform import parts
from stoker.steps.transform.fields import TransformField
from stoker.steps.transform.program import Program
from stoker.steps.transform.stretches import Input, Result, RowContext, Stretch

_MOST_FOR_PYTHON = 256 << 20  # bytes of whole images that wait for a Python part at a time

Images = Input | list[Any]  # Python objects if they have no form in common


@dataclass(frozen=True)
class Keeping:
    """The first parts of a transform for an encoded field, and where their result is kept."""

    head: Stretch
    kept: KeptItems | None


@dataclass(frozen=True)
class BatchTransform:
    """Runs `program` on the `fields` of the batch that `request` asks of `step`.

    `transform` is the user's own, and `as_rows` turns what the program makes into values.
    """

    step: Step
    request: Request
    program: Program
    transform: Any
    fields: list[TransformField]
    keeping: dict[str, Keeping]
    as_rows: Callable[[Result], Array]
    runs_python: bool

    def run_in_shares(self, batch: Batch, row_size: int) -> Batch:
        """Like `run`, but a few rows of `row_size` bytes at a time, to limit the memory in use."""
        count = len(self.request.rows)
        if len(shares := slices(count, _MOST_FOR_PYTHON // max(row_size, 1))) < 2:
            return self.run(batch)
        made = []
        for share in shares:
            some = replace(self, request=self.request.part(np.arange(count)[share]))
            made.append(some.run({each.name: batch[each.name][share] for each in self.fields}))
        return {name: concatenate([each[name] for each in made]) for name in made[0]}

    def run(self, batch: Batch) -> Batch:
        """Return the transformed fields."""
        names, request = [each.name for each in self.fields], self.request
        if not (axes := self.fields[0].clip_axes):
            made = self._run_images(
                [batch[name] for name in names], np.arange(len(request.rows)), None
            )
            return dict(zip(names, made, strict=True))
        frames, (clips, *others) = zip(*(Clips.apart(batch[n], axes) for n in names), strict=True)
        for name, other in zip(names[1:], others, strict=True):
            for place in (n for n, shape in enumerate(other.shapes) if shape != clips.shapes[n]):
                message = (
                    f"it has the frames {other.shapes[place]}, but {names[0]!r} has "
                    f"{clips.shapes[place]}."
                )
                raise plan.error_at(
                    self.step, request, place, name, f"{message} Give both one window."
                )
        pairs = zip(names, self._run_images(frames, clips.rows, clips.frames), strict=True)
        return {name: joined_clips(clips, made, self.step, request, name) for name, made in pairs}

    def _run_images(
        self, values: Sequence[Values], places: Ints, frames: Ints | None
    ) -> list[Array]:
        """Transform single images, given the row of each and its frame number in that row."""
        if not len(places):
            return [objects([]) for _ in values]
        rows = RowContext(self.request.keys_for(self.step)[places], places, frames, self._add_note)
        try:
            results = self._run_program(values, rows)
        except NoFastPath as reason:  # such as a crop that is larger than an image
            if len(places) > 1:  # one by one, the image in question raises its error
                for place in range(len(places)):
                    part = slice(place, place + 1)
                    self._run_images(
                        [v[part] for v in values],
                        places[part],
                        None if frames is None else frames[part],
                    )
            raise self._refusal(values, rows, reason) from None
        made = list(map(self.as_rows, results))
        for each, before, after in zip(self.fields, values, made, strict=True):
            if each.kind == "boxes" and self.runs_python:
                self._check_box_counts(each.name, before, after)
        return made

    def _check_box_counts(self, name: str, before: Values, after: Array) -> None:
        """Raise if boxes were dropped beside fields that may have an entry for each of them.

        It is no `DataError`, with which `on_error` would quietly leave such rows out.
        """
        schema, own = self.step.schema, {each.name for each in self.fields}
        for given, kept in zip(as_array(before), after, strict=True):
            if (count := np.size(given) // 4) == np.size(kept) // 4:
                continue
            others = [n for n in schema.visible if n not in own]
            if labels := [n for n in others if _may_have_entries(schema.fields[n], count)]:
                raise ValueError(
                    f"the transform changed the number of boxes in {name!r} from {count} to "
                    f"{np.size(kept) // 4}, so labels in {labels[0]!r} would no longer match "
                    "them. Leave out the part that drops boxes, such as SanitizeBoundingBoxes, and "
                    "drop them with their labels in a .map afterwards."
                )

    def _refusal(self, values: Sequence[Values], rows: RowContext, reason: NoFastPath) -> DataError:
        """Return the error for an image that kernels cannot take, or raise torchvision's own."""
        plain = replace(self, program=Program(parts.as_one_part(self.transform, "")), keeping={})
        with generators.preserve_rng_state():
            plain._run_program(values, rows)
        message = f"the transform cannot take this image: {reason}. Resize or pad it first."
        return plan.error_at(
            self.step, self.request, int(rows.places[0]), self.fields[0].name, message
        )

    def _run_program(self, values: Sequence[Values], rows: RowContext) -> list[Result]:
        inputs: list[Images] = []
        for each, given in zip(self.fields, values, strict=True):
            with locating(self.step, each.name, self.request, given, rows.places):
                if each.kind == "boxes":
                    _check_boxes(given)
                if each.is_encoded(given):
                    inputs.append(self._decoded(each, given))
                else:
                    inputs.append(
                        each.as_input(given, _sizes(inputs[0]) if each.kind == "boxes" else None)
                    )
        self._check_masks(inputs, rows.places)
        with locating(self.step, self.fields[0].name, self.request, values[0], rows.places):
            if len(ready := [each for each in inputs if isinstance(each, Input)]) < len(inputs):
                columns = [each if isinstance(each, list) else each.items() for each in inputs]
                return self.program.resume(list(zip(*columns, strict=True)), rows)
            box = self.request.wanted.get(self.fields[0].name)
            if box and box.unscaled:
                ready[0] = replace(ready[0], unscaled=True)
            return self.program.run(ready, rows)

    def _decoded(self, field: TransformField, values: Values) -> Input:
        assert field.decoder is not None
        images, keeping = EncodedItems.of(values), self.keeping.get(field.name)
        kept = keeping.kept if keeping else None
        if keeping is not None and (head := keeping.head).stop:
            source = LazyImages(images, field.decoder, kept, head.operation, head.forms[0])
            return Input(source, skip=head.stop, original=field.decoder.form)
        source = LazyImages(images, field.decoder, kept)
        # A bad image may show only when it is decoded, and the error must name the right field.
        return Input(source if field is self.fields[0] else Canvas(source).render())

    def _check_masks(self, inputs: list[Images], places: Ints) -> None:
        first = self.program.parts[0].operation if self.program.parts else None
        if isinstance(first, Resize) and first.size:
            return
        for each, found in zip(self.fields, inputs, strict=True):
            if each.kind == "mask":
                sizes, expected = _sizes(found), _sizes(inputs[0])
                for odd in np.flatnonzero((sizes != expected).any(axis=1)):
                    message = (
                        f"this mask is {tuple(sizes[odd].tolist())}, but its image is "
                        f"{tuple(expected[odd].tolist())}. Check that they belong together, or "
                        "start the transform with Resize((height, width))."
                    )
                    raise plan.error_at(
                        self.step, self.request, int(places[odd]), each.name, message
                    )

    def _add_note(self, error: Exception, place: int, given: Any) -> None:
        where = str(plan.error_at(self.step, self.request, place, self.fields[0].name, "here"))
        is_pil = type(given).__module__.startswith("PIL.")
        kind = "PIL image" if is_pil else type(given).__name__.lower()
        error.add_note(f"Raised by .transform, given a {kind}, at {where.removesuffix(': here')}")


def _check_boxes(values: Values) -> None:
    for place, row in enumerate(as_array(values)):
        with suppress(TypeError, ValueError):
            if not len(row) or np.asarray(row, float).shape[-1] == 4:
                continue
        error = BadItem(f"expected boxes of [x1, y1, x2, y2], found {row!r:.80}. Use .map first.")
        error.position = place
        raise error


def _may_have_entries(field: Field, count: int) -> bool:
    if field.kind == "item":
        return False
    may_vary = field.ragged or (field.guessed and bool(field.shape))
    return field.kind == "object" or may_vary or count in field.shape


def _sizes(images: Images) -> Ints:
    if isinstance(images, Input):
        return images.source.sizes
    frames = (each[0] if isinstance(each, list) else each for each in images)
    sizes = [each.shape[-2:] if hasattr(each, "shape") else each.size[::-1] for each in frames]
    return np.array(sizes, np.int64)
