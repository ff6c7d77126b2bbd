"""Images that a lifted function opens and transforms, with exactly torchvision's results.

Nothing is computed until a result is needed. By then all random transforms of a sample are known,
and can take their draws in the order that they would have: row by row.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from stoker.arrays import Ints
from stoker.datasets.lifting.ahead import ReadsAhead
from stoker.datasets.lifting.images.exact import ExactPlan
from stoker.datasets.lifting.images.rendering import ImageFiles, Recipe, recipe_for, render
from stoker.datasets.lifting.varying import Each, Stack, Varying, numbers_in
from stoker.errors import NoFastPath
from stoker.media.image.operations.colors import Grayscale
from stoker.media.image.operations.operation import Operation
from stoker.media.image.pixels import Form, Pixels
from stoker.media.item_cache import ItemCache


@dataclass(eq=False)
class LiftedImages(Varying):
    """One image for each row: `origin` after `operations`, which leave it in `form`."""

    batch: "ImageBatch"
    origin: ImageFiles | Pixels
    form: Form
    operations: tuple[Operation, ...] = ()
    is_copy: bool = False  # as for a `Stack`: a crop or a flip may return a view of its input
    has_successor: bool = False  # whether other images are made from these
    may_have_any_mode: bool = False  # whether files were converted without a look at their mode
    rendered: Pixels | None = None

    what = "a PIL image"

    @property
    def is_random(self) -> bool:
        return any(operation.is_random for operation in self.operations)

    def then(self, plan: ExactPlan) -> "LiftedImages":
        """Return these images after some more operations."""
        self.has_successor = True
        is_copy = self.is_copy and plan.form.dtype == self.form.dtype
        if self.is_random:  # its draws must be made once, however many images come of it
            return self.batch.add(self.pixels(), plan.form, plan.operations, is_copy)
        return self.batch.add(self.origin, plan.form, self.operations + plan.operations, is_copy)

    def converted(self, mode: str) -> "LiftedImages":
        """`image.convert(mode)`."""
        if mode not in ("RGB", "L") or self.form.kind != "pil":
            raise NoFastPath(f"it converts an image to {mode!r}")
        form = replace(self.form, channels=len(mode))
        if isinstance(self.origin, ImageFiles) and self.origin.mode is None:
            if not self.operations and not self.batch.assumes_rgb:
                self.has_successor = self.may_have_any_mode = True
                return self.batch.add(replace(self.origin, mode=mode), form)
        return self.then(ExactPlan(() if form == self.form else (Grayscale(len(mode)),), form))

    def mode(self) -> str:
        """`image.mode`. Unconverted files are assumed to be RGB, which decoding checks."""
        if self.may_have_any_mode:
            raise NoFastPath("it asks for an image's mode after converting it")
        if isinstance(self.origin, ImageFiles) and self.origin.mode is None:
            self.batch.assumes_rgb = True
        return "RGB" if self.form.channels == 3 else "L"

    def resolved(self) -> Varying:
        if self.form.kind not in ("tensor", "image"):
            return self
        pixels = self.pixels()
        if pixels.values.dtype == object or numbers_in(pixels.values) is None:
            return Each(pixels.items(), self.is_copy)
        return Stack(pixels.arrays(), self.form.kind, self.is_copy)

    def as_array(self) -> Varying:
        """`np.array(image)`."""
        values, is_grey = self.pixels().values, self.form.channels == 1
        if values.dtype == object:
            return Each(Pixels(values, replace(self.form, kind="array", flat=is_grey)).items())
        return Stack(values[:, 0] if is_grey else np.moveaxis(values, 1, -1).copy(), "numpy")

    def pixels(self) -> Pixels:
        if self.rendered is None:
            self.batch.render(self)
        assert self.rendered is not None
        return self.rendered

    def recipe(self) -> Recipe:
        batch, is_ahead = self.batch, self.batch.ahead.is_rehearsing
        return recipe_for(self.origin, self.operations, batch.cache, batch.positions, is_ahead)


@dataclass
class ImageBatch:
    """All the images of one batch, in the order of the calls that made them.

    With `positions`, they are of only those rows, and others come from other datasets.
    """

    cache: ItemCache | None
    ahead: ReadsAhead
    positions: Ints | None
    images: list[LiftedImages] = field(default_factory=list)
    assumes_rgb: bool = False  # whether the function was told that an opened file is RGB
    _has_drawn: bool = False

    def add(
        self,
        origin: ImageFiles | Pixels,
        form: Form,
        operations: tuple[Operation, ...] = (),
        is_copy: bool = False,
    ) -> LiftedImages:
        images = LiftedImages(self, origin, form, operations, is_copy)
        if self._has_drawn and images.is_random:
            raise NoFastPath("a random transform follows the use of another's result")
        self.images.append(images)
        return images

    def render(self, images: LiftedImages) -> None:
        """Compute `images`. If they are random, compute all random ones so far."""
        if not images.is_random:
            [images.rendered] = render([images.recipe()], self.ahead)
        elif self.positions is None:
            self._has_drawn = True
            draw_together([self])
        else:  # its draws depend on those of the rows between its own
            raise NoFastPath("it uses a random transform's result, and is in a ConcatDataset")

    def finish(self) -> None:
        """Compute what the function has left unused, since that too can fail."""
        for images in self.images:
            if not images.has_successor:
                images.pixels()

    def close(self) -> None:
        """Let go of the images, which refer to this object and would wait for the collector."""
        self.images.clear()


def draw_together(batches: list[ImageBatch]) -> None:
    """Compute the random images that are still to be, of all the datasets in a batch."""
    every = (images for batch in batches for images in batch.images)
    if waiting := [images for images in every if images.is_random and images.rendered is None]:
        results = render([images.recipe() for images in waiting], batches[0].ahead)
        for images, pixels in zip(waiting, results, strict=True):
            images.rendered = pixels
