"""Images that a lifted function opens and transforms, with exactly torchvision's results.

Nothing is computed until a result is needed. By then all random transforms of a sample are known,
and can take their draws in the order that they would have: row by row.
"""

from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np

from stoker.batch.values import FilePaths
from stoker.datasets import guards
from stoker.datasets.lifting.images.exact import ExactPlan
from stoker.datasets.lifting.varying import Each, Stack, Varying, numbers_in
from stoker.errors import NoFastPath
from stoker.media.encoded import EncodedItems
from stoker.media.image.canvas import Canvas
from stoker.media.image.decoding import ImageDecoder, LazyImages
from stoker.media.image.draws import NO_DRAWS
from stoker.media.image.operations.casts import can_be_kept
from stoker.media.image.operations.colors import Grayscale
from stoker.media.image.operations.containers import InTurn
from stoker.media.image.operations.operation import Operation
from stoker.media.image.pixels import Form, Pixels
from stoker.media.image.torch_words import Call, run_on_torchs_generator
from stoker.media.item_cache import ItemCache
from stoker.storage.paths import Paths


@dataclass(frozen=True)
class ImageFiles:
    """Opened image files. Without a `mode` they were not converted, and must be stored as RGB."""

    paths: Paths
    mode: str | None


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
    _pixels: Pixels | None = None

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
        if self._pixels is None:
            self._pixels = self.batch.canvas_of(self).render()
        return self._pixels


@dataclass
class ImageBatch:
    """All the images of one batch, in the order of the calls that made them."""

    cache: ItemCache | None
    images: list[LiftedImages] = field(default_factory=list)
    assumes_rgb: bool = False  # whether the function was told that an opened file is RGB
    _drawn: dict[LiftedImages, Canvas] = field(default_factory=dict)

    def add(
        self,
        origin: ImageFiles | Pixels,
        form: Form,
        operations: tuple[Operation, ...] = (),
        is_copy: bool = False,
    ) -> LiftedImages:
        images = LiftedImages(self, origin, form, operations, is_copy)
        if self._drawn and images.is_random:
            raise NoFastPath("a random transform follows the use of another's result")
        self.images.append(images)
        return images

    def canvas_of(self, images: LiftedImages) -> Canvas:
        """Run the operations of `images`. If they are random, run all random ones so far."""
        if not images.is_random:
            call = self._call_for(images)
            call.operation.run(canvas := Canvas(call.images, exact=True), NO_DRAWS)
            return canvas
        if not self._drawn:
            guards.check("draw")
            waiting = [each for each in self.images if each.is_random]
            canvases = run_on_torchs_generator(list(map(self._call_for, waiting)))
            self._drawn = dict(zip(waiting, canvases, strict=True))
        return self._drawn[images]

    def finish(self) -> None:
        """Compute what the function has left unused, since that too draws numbers and can fail."""
        for images in self.images:
            if not images.has_successor:
                images.pixels()

    def close(self) -> None:
        """Let go of the images, which refer to this object and would wait for the collector."""
        self.images.clear()
        self._drawn.clear()

    def _call_for(self, images: LiftedImages) -> Call:
        """Return the images from where they are kept, and what is left to do to them."""
        if isinstance(images.origin, Pixels):
            return Call(InTurn(images.operations), images.origin)
        head = InTurn(tuple(takewhile(can_be_kept, images.operations)))
        rest = InTurn(images.operations[len(head.operations) :])
        return Call(rest, self._decoded(images.origin, head))

    def _decoded(self, files: ImageFiles, head: InTurn) -> LazyImages:
        decoder = ImageDecoder(files.mode or "RGB", as_stored=files.mode is None)
        items = EncodedItems.of(FilePaths(files.paths.text, files.paths.starts))
        kept = self.cache.items(f"{decoder} then {head}") if self.cache else None
        if not head.operations:
            return LazyImages(items, decoder, kept)
        head.run(trial := Canvas.trial(decoder.form), NO_DRAWS)
        return LazyImages(items, decoder, kept, head, trial.form)
