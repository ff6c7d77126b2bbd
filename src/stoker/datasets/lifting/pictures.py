"""Images that a lifted function opens and transforms, with exactly torchvision's results.

Nothing is computed until a result is needed. By then all random transforms of a sample are known,
and can take their draws in the order that they would have: row by row.
"""

import enum
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array
from stoker.batch.keys import key_of
from stoker.batch.values import FilePaths
from stoker.datasets.lifting.generator_words import Words
from stoker.datasets.lifting.torch_draws import ExactStep, exact_step, in_turn
from stoker.datasets.lifting.varying import Each, Stack, Varying, numbers_in
from stoker.errors import NoFastPath
from stoker.media.encoded import EncodedItems
from stoker.media.image.canvas import Canvas
from stoker.media.image.decoding import ImageDecoder, LazyImages
from stoker.media.image.operations import registry
from stoker.media.image.operations.casts import Convert, Pointwise
from stoker.media.image.operations.colors import Grayscale
from stoker.media.image.operations.containers import InTurn
from stoker.media.image.operations.operation import is_v2
from stoker.media.image.pixel_cache import PixelCache
from stoker.media.image.pixels import Form, ImageSource, Pixels
from stoker.storage.paths import Paths

# On tensors, only what moves or looks up values is exact.
_EXACT_FOR_TENSORS = frozenset(
    [
        "CenterCrop",
        "ConvertImageDtype",
        "Identity",
        "Normalize",
        "Pad",
        "PILToTensor",
        "RandomCrop",
        "RandomErasing",
        "RandomHorizontalFlip",
        "RandomVerticalFlip",
        "ToDtype",
        "ToImage",
        "ToPureTensor",
        "ToTensor",
    ]
)
_MOST_PLANS = 64


@dataclass(frozen=True)
class ExactPlan:
    """The steps of a transform for one form of image, and the form that they end in."""

    steps: tuple[ExactStep, ...]
    form: Form


class ExactPlans:
    """Remembers plans by the options of their transforms, which users change at any time."""

    def __init__(self) -> None:
        self._plans: dict[Any, ExactPlan | str] = {}

    def get(self, transform: Any, form: Form) -> ExactPlan:
        parts = list(registry.flattened(transform))
        key = _options(parts), form, torch.get_default_dtype()
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            try:
                self._plans[key] = _plan(parts, form)
            except NoFastPath as reason:
                self._plans[key] = str(reason)
        if isinstance(plan := self._plans[key], str):
            raise NoFastPath(plan)
        return plan


def _options(value: Any) -> Any:
    """Return a hashable snapshot of a known transform, or of one of its options."""
    if value is None or isinstance(
        value, int | float | str | enum.Enum | torch.dtype | type | np.generic
    ):
        return type(value), value
    if isinstance(value, list | tuple | torch.nn.ModuleList):
        return tuple(map(_options, value))
    if isinstance(value, dict):
        return tuple((key, _options(part)) for key, part in value.items())
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.dtype, repr(value.tolist())
    if not registry.is_from_library(value) and type(value) not in (
        torch.nn.Identity,
        torch.nn.Sequential,
    ):
        raise NoFastPath(f"{registry.name_of(value)} is not a known transform")
    # Most of a module's attributes are empty containers for hooks.
    return type(value), _options(
        {n: v for n, v in vars(value).items() if not isinstance(v, dict | set) or v}
    )


def _plan(parts: list[Any], form: Form) -> ExactPlan:
    canvas, steps = Canvas.trial(form), []
    for part in parts:
        name, (kind, dtype) = type(part).__name__, (canvas.form.kind, canvas.form.dtype)
        is_exact = kind == "pil" or (name in _EXACT_FOR_TENSORS and kind != "array")
        is_exact |= (name == "ToPILImage" and dtype == np.uint8) or name in ("ToTensor", "ToImage")
        if (
            not is_exact
            or getattr(part, "inplace", False)
            or (name == "RandomErasing" and kind == "pil")
        ):
            raise NoFastPath(f"{name} has no kernel with torchvision's own bytes for a {kind}")
        if kind == "image" and not is_v2(part):
            raise NoFastPath(f"{name} of v1 is given one of v2's images")
        try:
            steps.append(step := exact_step(part))
            step.operation.run(canvas, np.empty((0, step.operation.draws)))
        except NoFastPath as reason:
            raise NoFastPath(f"{name} has no kernel, since {reason}") from None
    return ExactPlan(tuple(steps), canvas.form)


@dataclass(frozen=True)
class ImageFiles:
    """Opened image files. Without a `mode` they were not converted, and must be stored as RGB."""

    paths: list[Any]
    mode: str | None
    cache: PixelCache | None


@dataclass(eq=False)
class Pictures(Varying):
    """One image for each row, computed lazily by applying `steps` to `origin`.

    `form` describes the result, and `batch` holds all `Pictures` of the same batch.
    """

    origin: ImageFiles | Pixels
    form: Form
    batch: "PictureBatch"
    steps: tuple[ExactStep, ...] = ()
    parent: "Pictures | None" = None
    is_read: bool = False
    is_copy: bool = False  # as for a `Stack`: a crop or a flip may return a view of its input
    _pixels: Pixels | None = None
    _source: tuple[ImageSource, ExactStep] | None = None
    draws: Array | None = None

    what = "a PIL image"

    @property
    def is_random(self) -> bool:
        return any(step.words for step in self.steps)

    def then(self, plan: ExactPlan) -> "Pictures":
        """Return these images after some more steps."""
        origin, steps = (self.pixels(), ()) if self.is_random else (self.origin, self.steps)
        return self.batch.add(
            Pictures(
                origin,
                plan.form,
                self.batch,
                steps + plan.steps,
                self,
                is_copy=self.is_copy and plan.form.dtype == self.form.dtype,
            )
        )

    def converted(self, mode: str) -> "Pictures":
        """`image.convert(mode)`."""
        if mode not in ("RGB", "L") or self.form.kind != "pil":
            raise NoFastPath(f"it converts an image to {mode!r}")
        if (
            isinstance(self.origin, ImageFiles)
            and not self.steps
            and self.origin.mode is None
            and not self.batch.assumes_rgb
        ):
            form = replace(self.form, channels=len(mode))
            return self.batch.add(
                Pictures(replace(self.origin, mode=mode), form, self.batch, parent=self)
            )
        steps = () if len(mode) == self.form.channels else (ExactStep(Grayscale(len(mode))),)
        return self.then(ExactPlan(steps, replace(self.form, channels=len(mode))))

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

    def source(self) -> tuple[ImageSource, ExactStep]:
        """Return the images from where they are kept, and the step that is left to do."""
        if self._source is None:
            steps, origin = list(self.steps), self.origin
            source = origin if isinstance(origin, Pixels) else _decoded(origin, steps)
            self._source = source, in_turn(steps)
        return self._source

    def pixels(self) -> Pixels:
        if self._pixels is None:
            source, step = self.source()
            if step.words and self.draws is None:
                self.batch.draw()
            canvas = Canvas(source, exact=True)
            step.operation.run(
                canvas, np.empty((len(source.sizes), 0)) if self.draws is None else self.draws
            )
            self._pixels, picture = canvas.render(), self
            while picture is not None:
                picture.is_read, picture = True, picture.parent  # type: ignore[assignment]
        return self._pixels


def _decoded(files: ImageFiles, steps: list[ExactStep]) -> LazyImages:
    """Return a source for image files, and remove from `steps` those whose result it caches."""
    head = list(
        takewhile(lambda s: not s.words and not isinstance(s.operation, Pointwise | Convert), steps)
    )
    del steps[: len(head)]
    operation, paths = InTurn(tuple(step.operation for step in head)), Paths(files.paths)
    # One cache holds the results of all pipelines, so each has keys of its own.
    salt = int(key_of(repr(files.mode), repr(operation)) >> np.uint64(1))
    decoder = ImageDecoder("image", files.mode or "RGB", salt=salt, as_stored=files.mode is None)
    images = EncodedItems.of(FilePaths(paths.text, paths.starts))
    if not head:
        return LazyImages(images, decoder, files.cache)
    operation.run(trial := Canvas.trial(decoder.form), np.empty((0, 0)))
    return LazyImages(
        images,
        decoder,
        files.cache,
        lambda c: operation.run(c, np.empty((len(c.sizes), 0))),
        trial.form,
    )


@dataclass
class PictureBatch:
    """All `Pictures` of one batch, in the order of the calls that made them."""

    pictures: list[Pictures] = field(default_factory=list)
    assumes_rgb: bool = False  # whether the function was told that an opened image is RGB
    _has_drawn: bool = False

    def add(self, pictures: Pictures) -> Pictures:
        if pictures.is_random and self._has_drawn:
            raise NoFastPath("a random transform follows the use of another's result")
        self.pictures.append(pictures)
        return pictures

    def draw(self) -> None:
        """Take the draws of all random transforms so far."""
        waiting = [each for each in self.pictures if each.is_random]
        sources, steps = zip(*(each.source() for each in waiting), strict=True)
        sizes = [source.sizes for source in sources]
        words = Words(len(sizes[0]) * sum(step.words for step in steps))
        is_simple = len(waiting) == 1 and (sizes[0] == sizes[0][0]).all()
        if is_simple and (draw_all := steps[0].in_bulk(tuple(sizes[0][0].tolist()))):
            waiting[0].draws = draw_all(words.table(len(sizes[0]), steps[0].words))
        else:
            found: list[list[float]] = [[] for _ in waiting]
            for row in zip(*(each.tolist() for each in sizes), strict=True):
                for out, step, size in zip(found, steps, row, strict=True):
                    out += step.draw(words, tuple(size))
            for pictures, draws in zip(waiting, found, strict=True):
                pictures.draws = np.array(draws, float).reshape(len(sizes[0]), -1)
        words.commit()
        self._has_drawn = True

    def finish(self) -> None:
        """Compute what the function has left unused, since that too draws numbers and can fail."""
        for pictures in reversed(self.pictures):
            if not pictures.is_read or pictures.is_random:
                pictures.pixels()
        self.pictures.clear()  # they refer to this object, and would wait for the collector
