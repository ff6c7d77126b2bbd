"""Changes of type and scale: `ToTensor`, `ToDtype`, `Normalize` and their kind."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from stoker import kernels
from stoker.arrays import Array
from stoker.batch.tensors import from_tensor, to_torch
from stoker.errors import NoFastPath
from stoker.media.image.bounding_boxes import BoundingBoxes
from stoker.media.image.canvas import Canvas
from stoker.media.image.draws import Draws
from stoker.media.image.lookup_tables import LookupTable
from stoker.media.image.operations.colors import has_colors
from stoker.media.image.operations.operation import Operation
from stoker.media.image.operations.options import is_v2
from stoker.media.image.pixels import Kind, as_kind
from stoker.media.image.surface import Surface


@dataclass(frozen=True)
class Pointwise(Operation):
    """A transform that maps each value by itself. For bytes, it runs once to fill a table."""

    transform: Any
    _tables: dict[Any, LookupTable] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        """It tells whether a transform has changed. torchvision's rounds, and leaves types out."""
        options = {
            name: value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value
            for name, value in vars(self.transform).items()
            if not name.startswith("_")
        }
        return f"Pointwise({type(self.transform)}, {options})"

    @staticmethod
    def of(transform: Any) -> Operation:
        kind = Normalize if type(transform).__name__ == "Normalize" else Pointwise
        return kind(copy.deepcopy(transform))  # so that a change cannot reach a running epoch

    def run(self, surface: Surface, draws: Draws) -> None:
        form = surface.form
        if form.kind == "image" and not is_v2(self.transform):  # v1 computes a plain tensor
            form = surface.form = replace(form, kind="tensor")
        if not has_colors(surface) and not self._casts_masks_and_boxes():
            return
        if isinstance(surface, BoundingBoxes):
            [boxes] = BoundingBoxes([np.zeros((1, 4))], form.dtype, np.ones((1, 2), int)).items()
            surface.cast(from_tensor(self.transform(boxes)).dtype)
        elif isinstance(surface, Canvas):
            self._run_on_canvas(surface)

    def _casts_masks_and_boxes(self) -> bool:
        if type(self.transform).__name__ == "ConvertImageDtype":
            return is_v2(self.transform)
        return isinstance(getattr(self.transform, "dtype", None), dict)

    def _run_on_canvas(self, canvas: Canvas) -> None:
        form = canvas.form
        if form.kind == "pil":
            raise NoFastPath("it is given a PIL image")
        if (values := canvas.byte_values()) is None:
            self._run_on_others(canvas)
            return
        if (key := (canvas.lookup, form)) not in self._tables:
            results = self._call(form.kind, values[None, :, None].copy())
            self._tables[key] = LookupTable.of(results[0, :, 0])
        canvas.map_bytes(self._tables[key])

    def _run_on_others(self, canvas: Canvas) -> None:
        form = canvas.form
        dtype = self._call(form.kind, np.zeros((1, form.channels, 1, 1), form.dtype)).dtype
        if dtype != form.dtype or isinstance(self, Normalize):
            canvas.map_arrays(lambda images: self._call(form.kind, images), dtype)

    def _call(self, kind: Kind, images: Array) -> Array:
        result = from_tensor(self.transform(as_kind(to_torch(images), kind)))
        if result.shape != images.shape:
            raise NoFastPath("it changes the number of channels")
        return result


class Normalize(Pointwise):
    def _run_on_others(self, canvas: Canvas) -> None:
        if canvas.form.dtype != np.float32 or canvas.is_trial:
            super()._run_on_others(canvas)
            return
        constants = np.empty((canvas.form.channels, 2), np.float32)
        constants[:, 0], constants[:, 1] = (
            np.ravel(self.transform.mean),
            np.ravel(self.transform.std),
        )
        canvas.add_pass(kernels.image.float_colors.normalize, constants=constants)


@dataclass(frozen=True)
class _DivideBy255:
    dtype: torch.dtype

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype).div(255)


@dataclass(frozen=True)
class Convert(Operation):
    """Converts images of the kinds in `takes` to `kind`. Those in `skips` are left as they are."""

    kind: Kind
    takes: tuple[Kind, ...]
    skips: tuple[Kind, ...] = ()
    then: Operation | None = None

    @staticmethod
    def of(transform: Any) -> Operation:
        name = type(transform).__name__
        tensors: tuple[Kind, ...] = ("tensor", "image")
        skips = tensors if is_v2(transform) or name.startswith("Maybe") else ()
        if name.endswith("PILToTensor"):
            return Convert("tensor", ("pil",), skips)
        if name.endswith("ToTensor"):
            scaling = Pointwise(_DivideBy255(torch.get_default_dtype()))
            return Convert("tensor", ("pil", "array"), skips, scaling)
        if name == "ToImage":
            return Convert("image", ("pil", "array", *tensors))
        if name == "ToPureTensor":
            return Convert("tensor", ("image",), ("pil", "tensor"))
        if transform.mode is not None:
            raise NoFastPath(f"it has mode={transform.mode!r}")
        return Convert("pil", ("array", *tensors))

    def run(self, surface: Surface, draws: Draws) -> None:
        form = surface.form
        if not has_colors(surface) or form.kind in self.skips:
            return
        if form.kind not in self.takes:
            raise NoFastPath(f"it is given a {form.kind}")
        if self.kind == "pil" and form.dtype == np.float32:
            surface.add_pass(
                kernels.image.float_colors.to_bytes, 255, False, dtype=np.dtype(np.uint8)
            )
        if self.kind == "pil" and (surface.form.dtype != np.uint8 or form.channels not in (1, 3)):
            raise NoFastPath(f"it is given {form.channels} channels of {form.dtype}")
        surface.form = replace(surface.form, kind=self.kind, flat=False)
        surface.drop_info()
        if self.then is not None:
            self.then.run(surface, draws)


@dataclass(frozen=True)
class ApplyLookup(Operation):
    """Computes the casts that are still pending as a table."""

    def run(self, surface: Surface, draws: Draws) -> None:
        if isinstance(surface, Canvas):
            surface.apply_lookup()


def can_be_kept(operation: Operation) -> bool:
    """Whether what it makes of a decoded image is the same each time, and still Pillow's bytes."""
    return not operation.is_random and not isinstance(operation, Pointwise | Convert)
