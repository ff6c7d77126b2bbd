"""The calls of Pillow and torchvision that a lifted function may make."""

import os
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from stoker.datasets.lifting.images.exact import ExactPlan, ExactPlans
from stoker.datasets.lifting.images.lifted import (
    ImageFiles,
    LiftedImages,
    PictureBatch,
)
from stoker.datasets.lifting.purity import are_inert, is_inert
from stoker.datasets.lifting.varying import Stack, Varying, varies
from stoker.errors import NoFastPath
from stoker.media.image.decoding import BYTES
from stoker.media.image.operations.options import filter_of
from stoker.media.image.operations.resizes import Resize
from stoker.media.image.pixels import Form, Pixels
from stoker.media.image.surface import Resampling
from stoker.media.item_cache import ItemCache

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

    paths: list[Any]
    is_used: bool = False

    what = "an open file"


def _library_function(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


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
    """Makes the `LiftedImages` of one batch. `function` returns None for a call it does not know."""

    def __init__(self, plans: ExactPlans, cache: ItemCache | None) -> None:
        self._plans, self._cache, self.batch = plans, cache, PictureBatch()
        self.open_files: list[OpenFiles] = []

    def function(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if not args or not isinstance(first := args[0], Varying):
            return None
        options = [*args[1:], *keywords.values()]
        if function is open and options == ["rb"]:
            self.open_files.append(OpenFiles(_paths(first)))
            return self.open_files[-1]
        if function is Image.open and not options:
            return self._opened(first, None)
        if function is Image.fromarray or function is _library_function(
            "torchvision.utils", "_Image_fromarray"
        ):
            return self._from_arrays(first.resolved(), options)
        folder = "torchvision.datasets.folder"
        if any(
            function is _library_function(folder, name) for name in ("default_loader", "pil_loader")
        ):
            is_pillow = sys.modules["torchvision"].get_image_backend() == "PIL"
            return self._opened(first, "RGB") if is_pillow and not options else None
        for name, transform in _FUNCTIONAL.items():
            if function is _library_function("torchvision.transforms.functional", name):
                kind = _library_function("torchvision.transforms.transforms", transform)
                return self.transformed(made_transform(kind, args[1:], keywords), first)
        return None

    def method(
        self, images: LiftedImages, name: str, args: list[Any], keywords: dict[str, Any]
    ) -> LiftedImages:
        options = [*args, *keywords.values()]
        if varies(options) or not are_inert(options) or keywords.keys() - {"mode", "resample"}:
            raise NoFastPath(f"it calls an image's {name} with unusual options")
        if name == "convert" and len(options) == 1:
            return images.converted(options[0])
        if (
            name == "resize"
            and 1 <= len(options) <= 2
            and list(map(type, options[0])) == [int, int]
        ):
            how = Resampling(filter_of((*options, Image.Resampling.BICUBIC)[1]))
            return images.then(
                ExactPlan((Resize(how, (options[0][1], options[0][0])),), images.form)
            )
        if name == "copy" and not options:
            return images
        raise NoFastPath(f"it calls an image's {name}")

    def mode_of(self, images: LiftedImages) -> str:
        """Return `image.mode`. Unconverted files are assumed to be RGB, which decoding checks."""
        if any(
            each.parent is images and each.origin is not images.origin
            for each in self.batch.pictures
        ):
            raise NoFastPath("it asks for an image's mode after converting it")
        self.batch.assumes_rgb = True
        return "RGB" if images.form.channels == 3 else "L"

    def transformed(self, transform: Any, given: Any) -> LiftedImages:
        if isinstance(given, Stack):
            given = self._from_stack(given, "array" if given.kind == "numpy" else given.kind)
        if not isinstance(given, LiftedImages):
            raise NoFastPath("a transform is given something other than images of one shape")
        return given.then(self._plans.get(transform, given.form))

    def finish(self) -> None:
        if not all(files.is_used for files in self.open_files):
            raise NoFastPath("it opens a file for something other than an image")
        self.batch.finish()

    def _opened(self, given: Varying, mode: str | None) -> LiftedImages:
        if isinstance(given, OpenFiles) and not given.is_used:
            paths, given.is_used = given.paths, True
        else:
            paths = _paths(given)
        return self.batch.add(
            LiftedImages(ImageFiles(paths, mode, self._cache), Form("pil", BYTES, 3), self.batch)
        )

    def _from_arrays(self, given: Varying, options: list[Any]) -> LiftedImages:
        if (
            not isinstance(given, Stack)
            or given.kind != "numpy"
            or given.row_shape[2:] not in ((), (3,))
        ):
            raise NoFastPath(
                "it makes images of something other than grey or RGB arrays of one shape"
            )
        images = self._from_stack(given, "pil")
        if options not in ([], [None], ["RGB" if images.form.channels == 3 else "L"]):
            raise NoFastPath("it makes images of another mode than their shape has")
        return images

    def _from_stack(self, stack: Stack, kind: Any) -> LiftedImages:
        array, is_tensor = stack.array, kind in ("tensor", "image")
        if array.ndim not in ((4,) if is_tensor else (3, 4)) or not (
            is_tensor or array.dtype == BYTES
        ):
            raise NoFastPath(f"it takes rows of {array.dtype}{list(stack.row_shape)} for images")
        planes = (
            array if is_tensor else array[:, None] if array.ndim == 3 else np.moveaxis(array, -1, 1)
        )
        form = Form(kind, array.dtype, planes.shape[1])
        pixels = Pixels(planes, replace(form, flat=kind == "array" and array.ndim == 3))
        return self.batch.add(
            LiftedImages(
                pixels,
                pixels.form,
                self.batch,
                is_read=True,
                is_copy=stack.is_copy and kind != "pil",
            )
        )


def _paths(given: Varying) -> list[Any]:
    paths = list(given.rows())
    if not are_inert(paths) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise NoFastPath("it opens something other than a path")
    return paths
