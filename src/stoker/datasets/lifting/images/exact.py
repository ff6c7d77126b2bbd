"""Says which transforms have operations with torchvision's very bytes and draws."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.errors import NoFastPath
from stoker.media.image.canvas import Canvas
from stoker.media.image.draws import NO_DRAWS
from stoker.media.image.operations import registry
from stoker.media.image.operations.agreement import check_agreement
from stoker.media.image.operations.operation import Operation
from stoker.media.image.operations.options import is_v2
from stoker.media.image.pixels import Form
from stoker.usercode.shipped import has_hooks

_FOR_ARRAYS = {"ToImage", "ToPILImage", "ToTensor"}
# On tensors, only what moves or looks up values is exact.
_FOR_TENSORS = _FOR_ARRAYS | {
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
    "ToPureTensor",
}
_FOR_PIL_IMAGES = _FOR_TENSORS | {
    "AutoAugment",
    "CenterCropOrPad",
    "ColorJitter",
    "Grayscale",
    "MaybePILToTensor",
    "MaybeToTensor",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomEqualize",
    "RandomGrayscale",
    "RandomInvert",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "Resize",
    "ResizeKeepRatio",
    "RGB",
    "TrivialAugmentWide",
}
_EXACT = {
    "array": _FOR_ARRAYS,
    "tensor": _FOR_TENSORS,
    "image": _FOR_TENSORS,
    "pil": _FOR_PIL_IMAGES,
}
_PLAIN = (int, float, str, enum.Enum, torch.dtype, type, np.generic)
_TORCH_TRANSFORMS = (torch.nn.Identity, torch.nn.Sequential)
_NO_OPTIONS = vars(torch.nn.Module()).keys() - {"_buffers", "_modules", "_parameters"}
_MOST_PLANS = 64


@dataclass(frozen=True)
class ExactPlan:
    """The operations of a transform for one form of image, and the form that they end in."""

    operations: tuple[Operation, ...]
    form: Form


class ExactPlans:
    """Remembers plans by the options of their transforms, which users change at any time.

    Patches to the libraries are looked for only once, so each epoch needs a new one.
    """

    def __init__(self) -> None:
        self._plans: dict[object, ExactPlan | str] = {}  # or why there is none

    def get(self, transform: Any, form: Form) -> ExactPlan:
        """Return the plan for images of `form`, or raise `NoFastPath`."""
        transforms = list(registry.flattened(transform))
        key = _snapshot(transforms), form, torch.get_default_dtype()
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            try:
                self._plans[key] = _plan(transforms, form)
            except NoFastPath as reason:
                self._plans[key] = str(reason)
        if isinstance(plan := self._plans[key], str):
            raise NoFastPath(plan)
        return plan


def _plan(transforms: list[Any], form: Form) -> ExactPlan:
    canvas, operations, given = Canvas.trial(form), [], []
    try:
        for transform in transforms:
            operations.append(registry.operation_for(transform))
            _check_exact(transform, canvas.form)
            given.append(([canvas.form], canvas.lookup is not None))
            operations[-1].run(canvas, NO_DRAWS)
        # This comes last, since it compiles kernels, for which a refused plan has no use.
        for transform, (forms, has_lookup) in zip(transforms, given, strict=True):
            check_agreement(transform, forms, has_lookup)
    except NoFastPath as reason:
        name = registry.name_of(transform)
        raise NoFastPath(f"{name} has no exact kernel, since {reason}") from None
    return ExactPlan(tuple(operations), canvas.form)


def _check_exact(transform: Any, form: Form) -> None:
    name = type(transform).__name__
    if name not in _EXACT[form.kind] or (name == "ToPILImage" and form.dtype != np.uint8):
        raise NoFastPath(f"its bytes or draws may differ for a {form.kind}")
    is_timms = type(transform).__module__.startswith("timm.")
    if is_timms and registry.operation_for(transform).is_random:
        raise NoFastPath("it draws from Python's generator")
    if getattr(transform, "inplace", False):
        raise NoFastPath("it works in place")
    if form.kind == "image" and not is_v2(transform):
        raise NoFastPath("it is of v1, and is given one of v2's images")
    if name == "RandomErasing":
        if form.dtype != np.float32 or transform.value is None or isinstance(transform.value, str):
            raise NoFastPath("it writes noise, or other than float32")
    if name == "RandomApply":
        for inner in transform.transforms:
            for each in registry.flattened(inner):
                _check_exact(each, form)


def _snapshot(value: Any) -> object:
    """Return the options of a known transform as they are now, or one of these options."""
    if value is None or isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, list | tuple | torch.nn.ModuleList):
        return tuple(map(_snapshot, value))
    if isinstance(value, dict):
        return tuple((key, _snapshot(each)) for key, each in value.items())
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.dtype, repr(value.tolist())
    if not registry.is_from_library(value) and type(value) not in _TORCH_TRANSFORMS:
        raise NoFastPath(f"{registry.name_of(value)} is not a known transform")
    options = [(name, _snapshot(x)) for name, x in vars(value).items() if name not in _NO_OPTIONS]
    return type(value), has_hooks(value), *options
