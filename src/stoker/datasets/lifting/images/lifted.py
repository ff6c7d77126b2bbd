"""Images that a lifted function opens and transforms, with exactly torchvision's results.

Nothing is computed until a result is needed. By then all random transforms of a sample are known,
and can take their draws in the order that they would have: row by row.
"""

from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import numpy as np

from stoker.batch.values import FilePaths
from stoker.datasets.lifting.images.exact import ExactPlan
from stoker.datasets.lifting.varying import Each, Stack, Varying, numbers_in
from stoker.errors import NoFastPath
from stoker.media.encoded import EncodedItems
from stoker.media.image.canvas import Canvas
from stoker.media.image.decoding import ImageDecoder, LazyImages
from stoker.media.image.draws import NO_DRAWS
from stoker.media.image.operations.casts import Convert, Pointwise
from stoker.media.image.operations.colors import Grayscale
from stoker.media.image.operations.containers import InTurn
from stoker.media.image.operations.operation import Operation
from stoker.media.image.pixels import Form, ImageSource, Pixels
from stoker.media.image.torch_words import run_on_torchs_generator
from stoker.media.item_cache import ItemCache
from stoker.storage.paths import Paths


@dataclass(frozen=True)
class ImageFiles:
    """Opened image files. Without a `mode` they were not converted, and must be stored as RGB."""

    paths: list[Any]
    mode: str | None
    cache: ItemCache | None


@dataclass(eq=False)
class LiftedImages(Varying):
    """One image for each row, computed lazily by applying `operations` to `origin`.

    `form` describes the result, and `batch` holds all `LiftedImages` of the same batch.
    """

    origin: ImageFiles | Pixels
    form: Form
    batch: "PictureBatch"
    operations: tuple[Operation, ...] = ()
    parent: "LiftedImages | None" = None
    is_read: bool = False
    is_copy: bool = False  # as for a `Stack`: a crop or a flip may return a view of its input
    _pixels: Pixels | None = None
    canvas: Canvas | None = None  # once its operations have run on it

    what = "a PIL image"

    @property
    def is_random(self) -> bool:
        return any(operation.is_random for operation in self.operations)

    def then(self, plan: ExactPlan) -> "LiftedImages":
        """Return these images after some more steps."""
        origin, earlier = (self.pixels(), ()) if self.is_random else (self.origin, self.operations)
        return self.batch.add(
            LiftedImages(
                origin,
                plan.form,
                self.batch,
                earlier + plan.operations,
                self,
                is_copy=self.is_copy and plan.form.dtype == self.form.dtype,
            )
        )

    def converted(self, mode: str) -> "LiftedImages":
        """`image.convert(mode)`."""
        if mode not in ("RGB", "L") or self.form.kind != "pil":
            raise NoFastPath(f"it converts an image to {mode!r}")
        if (
            isinstance(self.origin, ImageFiles)
            and not self.operations
            and self.origin.mode is None
            and not self.batch.assumes_rgb
        ):
            form = replace(self.form, channels=len(mode))
            return self.batch.add(
                LiftedImages(replace(self.origin, mode=mode), form, self.batch, parent=self)
            )
        operations = () if len(mode) == self.form.channels else (Grayscale(len(mode)),)
        return self.then(ExactPlan(operations, replace(self.form, channels=len(mode))))

    def resolved(self) -> Varying:
        if self.form.kind not in ("tensor", "image"):
            return self
        pixels = self.pixels()
        if pixels.values.dtype == object or numbers_in(pixels.values) is None:
            return Each(pixels.items(), self.is_copy)
        return Stack(pixels.arrays(), self.form.kind, self.is_copy)

    def as_array(self) -> Varying:
        """`np.array(image)`."""
        values = self.pixels().values
        if values.dtype == object:
            return Each(
                Pixels(
                    values,
                    Form("array", values[0].dtype, self.form.channels, self.form.channels == 1),
                ).items()
            )
        return Stack(
            values[:, 0] if self.form.channels == 1 else np.moveaxis(values, 1, -1).copy(), "numpy"
        )

    def source(self) -> tuple[ImageSource, Operation]:
        """Return the images from where they are kept, and what is left to do to them."""
        operations, origin = list(self.operations), self.origin
        source = origin if isinstance(origin, Pixels) else _decoded(origin, operations)
        return source, InTurn(tuple(operations))

    def start(self) -> Operation:
        source, operation = self.source()
        self.canvas = Canvas(source, exact=True)
        return operation

    def pixels(self) -> Pixels:
        if self._pixels is None:
            if not self.is_random:
                self.start().run(self.canvas, NO_DRAWS)
            elif self.canvas is None:
                self.batch.draw()
            self._pixels, picture = self.canvas.render(), self
            while picture is not None:
                picture.is_read, picture = True, picture.parent  # type: ignore[assignment]
        return self._pixels


def _decoded(files: ImageFiles, steps: list[Operation]) -> LazyImages:
    """Return a source for image files, and remove from `steps` those whose result it caches."""
    head = list(
        takewhile(lambda s: not s.is_random and not isinstance(s, Pointwise | Convert), steps)
    )
    del steps[: len(head)]
    operation, paths = InTurn(tuple(head)), Paths(files.paths)
    decoder = ImageDecoder(files.mode or "RGB", as_stored=files.mode is None)
    items = EncodedItems.of(FilePaths(paths.text, paths.starts))
    kept = files.cache.items(f"{decoder} then {operation}") if files.cache else None
    if not head:
        return LazyImages(items, decoder, kept)
    operation.run(trial := Canvas.trial(decoder.form), NO_DRAWS)
    return LazyImages(items, decoder, kept, operation, trial.form)


@dataclass
class PictureBatch:
    """All `LiftedImages` of one batch, in the order of the calls that made them."""

    pictures: list[LiftedImages] = field(default_factory=list)
    assumes_rgb: bool = False  # whether the function was told that an opened image is RGB
    _has_drawn: bool = False

    def add(self, pictures: LiftedImages) -> LiftedImages:
        if pictures.is_random and self._has_drawn:
            raise NoFastPath("a random transform follows the use of another's result")
        self.pictures.append(pictures)
        return pictures

    def draw(self) -> None:
        """Take the draws of all random transforms so far."""
        waiting = [each for each in self.pictures if each.is_random]
        run_on_torchs_generator([(each.start(), each.canvas) for each in waiting])
        self._has_drawn = True

    def finish(self) -> None:
        """Compute what the function has left unused, since that too draws numbers and can fail."""
        for pictures in reversed(self.pictures):
            if not pictures.is_read or pictures.is_random:
                pictures.pixels()
        self.pictures.clear()  # they refer to this object, and would wait for the collector
