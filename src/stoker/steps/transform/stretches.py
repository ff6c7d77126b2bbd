"""Finds and runs stretches: consecutive stages of a transform that can all run as kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.arrays import Ints, Keys
from stoker.batch import keys
from stoker.errors import NoFastPath
from stoker.media.image.bounding_boxes import BoundingBoxes, link_to_boxes
from stoker.media.image.canvas import Canvas
from stoker.media.image.draws import NO_DRAWS, Draws
from stoker.media.image.lookup_tables import LookupTable
from stoker.media.image.operations.agreement import check_agreement
from stoker.media.image.operations.casts import ApplyLookup, Convert
from stoker.media.image.operations.containers import InTurn
from stoker.media.image.operations.operation import Operation
from stoker.media.image.pixels import Form, ImageSource, Pixels, without_dropped
from stoker.media.image.surface import Surface
from stoker.steps.transform.stages import Stage

Forms = tuple[Form, ...]  # one for each field that is transformed
Result = Pixels | BoundingBoxes | list[Any]


@dataclass(frozen=True)
class RowContext:
    """What a run needs to know of its images besides their pixels.

    `positions` are their rows in the batch, for `on_error`, which is told of a Python stage's error
    before that is raised. The `frames` of a clip have the same key, and so the same draws.
    """

    keys: Keys
    positions: Ints
    frames: Ints | None
    on_error: Callable[[Exception, int, Any], None]

    def __getitem__(self, picks: Ints | slice) -> "RowContext":
        frames = None if self.frames is None else self.frames[picks]
        return RowContext(self.keys[picks], self.positions[picks], frames, self.on_error)

    def keyed(self, number: int) -> "RowContext":
        return RowContext(
            keys.derive(self.keys, -number), self.positions, self.frames, self.on_error
        )


@dataclass(frozen=True)
class Input:
    """One field of a batch, as it goes into a program.

    The first `skip` operations have been applied already, and `original` is the form before them.
    With `unscaled`, the program's final lookup table is left out, so the result stays bytes.
    """

    source: ImageSource | BoundingBoxes
    skip: int = 0
    unscaled: bool = False
    original: Form | None = None

    @staticmethod
    def of(items: Sequence[Any], form: Form) -> "Input":
        return Input((BoundingBoxes if form.kind == "boxes" else Pixels).of(items, form))

    @property
    def form(self) -> Form:
        return self.original or self.source.form

    def items(self) -> list[Any]:
        """Return the images as Python objects. No operation may have been applied."""
        source = self.source
        return (source if isinstance(source, BoundingBoxes) else Canvas(source).render()).items()


@dataclass(frozen=True)
class Stretch:
    """Consecutive stages, ending before the index `stop`, that run as kernels.

    `obstacle` says why the stage at `stop` cannot, if there is one. `forms` has each field's
    form afterwards, and `lookups` has the lookup table that is then still pending for it, if any.
    """

    operation: InTurn
    stop: int
    obstacle: str
    forms: Forms
    lookups: tuple[LookupTable | None, ...]
    keeps_info: bool

    def run(self, inputs: Sequence[Input], rows: RowContext) -> list[Result]:
        """Run it on each field. All fields of a row start from the same key."""
        frames = 0 if rows.frames is None else rows.frames
        sources = (each.source for each in inputs)
        surfaces = [x if isinstance(x, BoundingBoxes) else Canvas(x, frames) for x in sources]
        for number in link_to_boxes(surfaces):
            operation = InTurn(self.operation.operations[inputs[number].skip :])
            operation.run(surfaces[number], Draws.from_keys(rows.keys))
        pairs = zip(surfaces, inputs, strict=True)
        return [x if isinstance(x, BoundingBoxes) else self._render(x, each) for x, each in pairs]

    def _render(self, canvas: Canvas, given: Input) -> Pixels:
        assert not isinstance(given.source, BoundingBoxes)
        if given.unscaled:
            canvas.drop_lookup()
        elif self.obstacle:  # Python comes next, and may compare or round what it is given
            canvas.look_up_exactly()
        pixels = canvas.render()
        if (infos := given.source.infos) is not None and not canvas.drops_all_info:
            is_dropped = canvas.lacks_info
            pixels.infos = lambda: without_dropped(infos(), is_dropped)
        return pixels


def items_of(result: Result) -> list[Any]:
    return result if isinstance(result, list) else result.items()


def fit_stretch(stages: list[Stage], start: int, forms: Forms) -> Stretch:
    """Find how far the operations take these forms, by running them on no images."""
    operations: list[Operation] = []
    obstacle, surfaces = "", []
    try:
        surfaces = list(map(_trial, forms))
        in_order = [surfaces[number] for number in link_to_boxes(surfaces)]
        for stage in stages[start:]:
            if stage.operation is None:
                obstacle = stage.obstacle
                break
            pending = [each for each in surfaces if isinstance(each, Canvas) and each.lookup]
            given = [surface.form for surface in surfaces]
            for surface in in_order:
                if surface.form.kind == "array" and not isinstance(stage.operation, Convert):
                    raise NoFastPath("it is given a NumPy array")
                stage.operation.run(surface, NO_DRAWS)
            check_agreement(stage.transforms[0], given, has_lookup=bool(pending))
            # In a real batch the operation may pass over all images. The table is applied even so,
            # or the rounding of what follows would depend on the other images of the batch.
            needs_values = any(canvas.lookup is None for canvas in pending)
            operations.append(
                InTurn((ApplyLookup(), stage.operation)) if needs_values else stage.operation
            )
    except Exception as error:  # if it is torchvision's own, the stage raises it again as Python
        # The operation may have got halfway, so the trial starts anew without it.
        fewer = fit_stretch(stages[: start + len(operations)], start, forms) if operations else None
        return replace(fewer or Stretch(InTurn(), start, "", forms, (), True), obstacle=str(error))
    canvases = [surface if isinstance(surface, Canvas) else None for surface in surfaces]
    return Stretch(
        InTurn(tuple(operations)),
        start + len(operations),
        obstacle,
        tuple(surface.form for surface in surfaces),
        tuple(canvas.lookup if canvas else None for canvas in canvases),
        not any(surface.drops_all_info for surface in surfaces),
    )


def _trial(form: Form) -> Surface:
    if form.kind == "boxes":
        return BoundingBoxes([], form.dtype, np.empty((0, 2), np.int64))
    return Canvas.trial(form)
