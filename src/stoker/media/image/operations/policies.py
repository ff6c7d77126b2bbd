"""torchvision's `AutoAugment`, `RandAugment` and `TrivialAugmentWide`.

Their policies and magnitudes are read from the transform, since v1 and v2 round them differently.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stoker.arrays import Array, Ints, groups, ints
from stoker.errors import NoFastPath
from stoker.media.image.draws import Draws
from stoker.media.image.operations import warps
from stoker.media.image.operations.colors import adjust, invert
from stoker.media.image.operations.containers import InTurn
from stoker.media.image.operations.operation import Operation, Size
from stoker.media.image.operations.options import (
    is_v2,
)
from stoker.media.image.surface import Outline, Surface, Warp

_ENHANCEMENTS = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}
_LEVELS = {"Posterize": "posterize", "AutoContrast": "autocontrast", "Equalize": "equalize"}
_AUTO_AUGMENT_BINS = 10
_MOST_SIZES = 4096  # for which the magnitudes are remembered


class _Augmentations(NamedTuple):
    """Each augmentation's name, its magnitude in each bin, and whether it has these or a sign."""

    names: list[str]
    magnitudes: Array
    has_magnitude: Array
    is_signed: Array


@dataclass(frozen=True)
class _Space:
    """A transform's augmentations, each with a magnitude for each of `bins` bins."""

    transform: Any = field(repr=False)
    bins: int
    how: Warp
    _by_size: dict[Size, _Augmentations] = field(default_factory=dict, repr=False)

    def at(self, height: int = 1, width: int = 1) -> _Augmentations:
        """Return the augmentations for a size of image. Only translations depend on it."""
        if (known := self._by_size.get((height, width))) is not None:
            return known
        if self.how.v2:
            functions = self.transform._AUGMENTATION_SPACE.items()
            space = {name: (f(self.bins, height, width), sign) for name, (f, sign) in functions}
        else:
            sized = type(self.transform).__name__ != "TrivialAugmentWide"
            space = self.transform._augmentation_space(self.bins, *[(height, width)] * sized)
        tensors, signs = zip(*space.values(), strict=True)
        values = [0.0 if each is None else each.double().numpy() for each in tensors]
        found = _Augmentations(
            list(space),
            np.array([np.resize(each, self.bins) for each in values]),
            np.array([np.ndim(each) > 0 for each in values]),
            np.array(signs),
        )
        if len(self._by_size) < _MOST_SIZES:
            self._by_size[height, width] = found
        return found

    def augment(self, surface: Surface, picks: Ints, bins: Ints, negated: Array) -> None:
        """Give each image the augmentation at the index `picks`, or none for -1."""
        if isinstance(surface, Outline):  # none changes the size
            return
        names, magnitudes, _, is_signed = self.at()
        by_pick = [(n, picks) for n in range(len(names))] if surface.is_trial else groups(picks)
        for pick, images in by_pick:
            if pick < 0 or names[pick] == "Identity":
                continue
            with surface.only(images):
                amounts = magnitudes[pick, bins[images]]
                if names[pick].startswith("Translate"):
                    amounts = self._translations(surface.sizes, pick, bins[images])
                if is_signed[pick]:
                    amounts = np.where(negated[images], -amounts, amounts)
                self._apply(surface, names[pick], amounts)

    def _translations(self, sizes: Ints, pick: int, bins: Ints) -> Array:
        found = np.empty(len(bins))
        for size, images in groups(sizes @ ints([1 << 32, 1])):
            found[images] = self.at(*divmod(size, 1 << 32)).magnitudes[pick, bins[images]]
        return found

    def _apply(self, surface: Surface, name: str, magnitudes: Array) -> None:
        order = -1 if name.endswith("Y") else 1
        if name.startswith("Shear"):
            shear = (np.degrees(np.arctan(magnitudes)), 0.0)[::order]
            warps.affine(surface, self.how, shear=shear, center=(0, 0))
        elif name.startswith("Translate"):
            warps.affine(surface, self.how, shift=(np.trunc(magnitudes), 0)[::order])
        elif name == "Rotate":
            warps.rotate(surface, self.how, magnitudes)
        elif name in _ENHANCEMENTS:
            adjust(surface, _ENHANCEMENTS[name], 1.0 + magnitudes)
        elif name in _LEVELS:
            adjust(surface, _LEVELS[name], magnitudes)
        elif name == "Solarize":
            is_share = self.how.v2 and surface.form.dtype == np.uint8
            adjust(surface, "solarize", 255.0 * magnitudes if is_share else magnitudes)
        elif name == "Invert":
            invert(surface)
        else:
            raise NoFastPath(f"it has the augmentation {name}")


@dataclass(frozen=True)
class AnyAugmentation(Operation):
    """Applies a random augmentation, with the magnitude of `bin`, or of a random bin if None."""

    space: _Space
    bin: int | None

    is_random = True

    @staticmethod
    def of(transform: Any) -> Operation:
        space = _Space(transform, transform.num_magnitude_bins, warps.warp_of(transform))
        magnitude = getattr(transform, "magnitude", None)
        once = AnyAugmentation(space, None if magnitude is None else range(space.bins)[magnitude])
        return InTurn((once,) * getattr(transform, "num_ops", 1))

    def run(self, surface: Surface, draws: Draws) -> None:
        known = self.space.at()
        picks = draws.below(len(known.names))
        if self.bin is None:
            bins = draws.below(self.space.bins, where=known.has_magnitude[picks])
        else:
            bins = np.full_like(picks, self.bin)
        if self.space.how.v2:
            negated = draws.is_below(0.5, where=known.is_signed[picks])
        else:
            negated = draws.below(2, where=known.is_signed[picks]) == 1
        self.space.augment(surface, picks, bins, negated)


@dataclass(frozen=True)
class AutoAugment(Operation):
    """One of the `policies`, each of two steps: an augmentation's index, its chance and its bin."""

    space: _Space
    policies: tuple[tuple[tuple[int, float, int], ...], ...]

    is_random = True

    @staticmethod
    def of(transform: Any) -> Operation:
        space = _Space(transform, _AUTO_AUGMENT_BINS, warps.warp_of(transform))
        names = space.at().names
        policies = tuple(
            tuple((names.index(name), chance, bin or 0) for name, chance, bin in policy)
            for policy in (transform._policies if is_v2(transform) else transform.policies)
        )
        if {len(policy) for policy in policies} != {2}:
            raise NoFastPath("it has policies of other than two steps")
        return AutoAugment(space, policies)

    def run(self, surface: Surface, draws: Draws) -> None:
        chosen = np.array(self.policies)[draws.below(len(self.policies))]
        picks, bins = ints(chosen[..., 0].T), ints(chosen[..., 2].T)  # by step, and then by image
        chances, is_signed = chosen[..., 1].T, self.space.at().is_signed[picks]
        if self.space.how.v2:
            applied, negated = [], []
            for step in (0, 1):
                applied.append(draws.is_below(chances[step]))
                negated.append(draws.is_below(0.5, where=applied[step] & is_signed[step]))
        else:
            applied = [draws.is_below(each) for each in chances]
            negated = [draws.below(2) == 0 for _ in chances]
        for step in (0, 1):
            picked = np.where(applied[step], picks[step], -1)
            self.space.augment(surface, picked, bins[step], negated[step])
