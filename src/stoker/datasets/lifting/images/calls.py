"""The calls of Pillow and torchvision that a lifted function may make."""

import io
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from stoker.datasets.lifting.ahead import absolute
from stoker.datasets.lifting.images.exact import ExactPlan, ExactPlans
from stoker.datasets.lifting.images.lifted import ImageBatch, LiftedImages
from stoker.datasets.lifting.images.rendering import ImageFiles
from stoker.datasets.lifting.purity import are_inert, is_inert
from stoker.datasets.lifting.varying import Stack, Varying, varies
from stoker.errors import NoFastPath
from stoker.media.image.decoding import BYTES
from stoker.media.image.operations.options import filter_of
from stoker.media.image.operations.resizes import Resize
from stoker.media.image.pixels import Form, Kind, Pixels
from stoker.media.image.surface import Resampling
from stoker.storage.paths import Paths

# Functions of torchvision's v1, and the transforms that do nothing but call them.
_FUNCTIONAL = {
    "center_crop": "CenterCrop",
    "normalize": "Normalize",
    "pil_to_tensor": "PILToTensor",
    "resize": "Resize",
    "to_pil_image": "ToPILImage",
    "to_tensor": "ToTensor",
}


@dataclass(eq=False)
class OpenFiles(Varying):
    """`open(path, "rb")`, which is good for one `Image.open`."""

    paths: Paths
    is_used: bool = False

    what = "an open file"


def _is_torchvisions(function: object, module: str, *names: str) -> bool:
    """Whether it is one of these functions. A module that is not imported has none in use."""
    members = getattr(sys.modules.get(f"torchvision.{module}"), "__dict__", {})
    return any(function is members[name] for name in names if name in members)


def made_transform(kind: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    """Return `kind(...)` if that is one of torchvision's transform classes, and else None."""
    if not isinstance(kind, type) or not kind.__module__.startswith("torchvision.transforms."):
        return None
    if not all(map(_is_option, [*args, *keywords.values()])):
        raise NoFastPath(f"it has options for {kind.__name__} that vary, or are unusual")
    return kind(*args, **keywords)


def _is_option(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_option, value))
    return is_inert(value) or type(value).__module__.startswith("torchvision.transforms.")


class ImageCalls:
    """Makes the `LiftedImages` of one batch."""

    def __init__(self, plans: ExactPlans, batch: ImageBatch) -> None:
        self.batch = batch
        self._plans = plans
        self._open_files: list[OpenFiles] = []

    @property
    def count(self) -> int:
        """How many it has made so far."""
        return len(self.batch.images)

    def function(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Varying | None:
        """Return the result of a call, or None if it is not one for images."""
        if not args or not isinstance(first := args[0], Varying):
            return None
        options = [*args[1:], *keywords.values()]
        if function is io.open and options == ["rb"]:
            self._open_files.append(OpenFiles(_paths(first)))
            return self._open_files[-1]
        if function is Image.open and keywords.keys() <= {"mode"} and options in ([], ["r"]):
            return self._open(first, None)
        if function is Image.fromarray or _is_torchvisions(function, "utils", "_Image_fromarray"):
            return self._from_arrays(first.resolved(), options)
        if _is_torchvisions(function, "datasets.folder", "default_loader", "pil_loader"):
            return None if options else self._open(first, "RGB")
        for name, transform in _FUNCTIONAL.items():
            if _is_torchvisions(function, "transforms.functional", name):
                kind = getattr(sys.modules["torchvision.transforms.transforms"], transform)
                return self.transformed(made_transform(kind, args[1:], keywords), first)
        return None

    def method(
        self, images: LiftedImages, name: str, args: list[Any], keywords: dict[str, Any]
    ) -> LiftedImages:
        options = [*args, *keywords.values()]
        if varies(options) or not are_inert(options) or keywords.keys() - {"mode", "resample"}:
            raise NoFastPath(f"it calls an image's {name} with unusual options")
        if images.form.kind != "pil":
            raise NoFastPath(f"it calls {name} on a {images.form.kind}")
        match name, options:
            case "convert", [mode]:
                return images.converted(mode)
            case "resize", [[int(width), int(height)], *resample] if len(resample) <= 1:
                how = Resampling(filter_of(resample[0]) if resample else "bicubic")
                return images.then(ExactPlan((Resize(how, (height, width)),), images.form))
            case "copy", []:
                return images
        raise NoFastPath(f"it calls an image's {name}")

    def transformed(self, transform: Any, given: Any) -> LiftedImages:
        if isinstance(given, Stack) and given.kind != "int":
            given = self._from_stack(given, "array" if given.kind == "numpy" else given.kind)
        if not isinstance(given, LiftedImages):
            raise NoFastPath("a transform is given something other than images of one shape")
        return given.then(self._plans.get(transform, given.form))

    def finish(self) -> None:
        if not all(files.is_used for files in self._open_files):
            raise NoFastPath("it opens a file for something other than an image")
        self.batch.finish()

    def close(self) -> None:
        self.batch.close()

    def _open(self, given: Varying, mode: str | None) -> LiftedImages:
        if isinstance(given, OpenFiles) and not given.is_used:
            given.is_used = True
            paths = given.paths
        else:
            paths = _paths(given)
        return self.batch.add(ImageFiles(paths, mode), Form("pil", BYTES, 3))

    def _from_arrays(self, given: Varying, options: list[Any]) -> LiftedImages:
        """`Image.fromarray`."""
        if not isinstance(given, Stack) or given.kind != "numpy":
            raise NoFastPath("it makes images of something other than arrays of one shape")
        mode = {(): "L", (3,): "RGB"}.get(given.row_shape[2:])
        if mode is None or options not in ([], [None], [mode]):
            raise NoFastPath("it makes other than grey or RGB images")
        return self._from_stack(given, "pil")

    def _from_stack(self, stack: Stack, kind: Kind) -> LiftedImages:
        array = stack.array
        if kind in ("tensor", "image") and array.ndim == 4:
            planes = array
        elif kind in ("pil", "array") and array.dtype == BYTES and array.ndim in (3, 4):
            planes = array[:, None] if array.ndim == 3 else np.moveaxis(array, -1, 1)
        else:
            raise NoFastPath(f"it takes rows of {array.dtype}{list(stack.row_shape)} for images")
        form = Form(kind, array.dtype, planes.shape[1], flat=kind == "array" and array.ndim == 3)
        return self.batch.add(Pixels(planes, form), form, is_copy=stack.is_copy and kind != "pil")


def _paths(given: Varying) -> Paths:
    paths = list(given.rows())
    if not are_inert(paths) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise NoFastPath("it opens something other than a path")
    return absolute(paths)
