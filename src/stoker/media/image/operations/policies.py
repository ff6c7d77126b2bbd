"""torchvision's `AutoAugment`, `RandAugment` and `TrivialAugmentWide`.

Their policies and magnitudes are read from the transform, since v1 and v2 round them differently.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.arrays import Array, groups, ints
from stoker.errors import NoFastPath
from stoker.media.image.operations import warps
from stoker.media.image.operations.colors import adjust, invert
from stoker.media.image.operations.containers import InTurn
from stoker.media.image.operations.operation import Operation, below, is_v2
from stoker.media.image.surface import Surface, Warp

_ENHANCEMENTS = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}
_LEVELS = {"Posterize": "posterize", "AutoContrast": "autocontrast", "Equalize": "equalize"}
_AUTO_AUGMENT_BINS = 10
_MOST_SIZES = 4096  # for which the magnitudes are remembered


@dataclass(frozen=True)
class _Space:
    """A transform's augmentations by name, each with a magnitude for each of `bins` bins."""

    transform: Any = field(repr=False)
    bins: int
    how: Warp
    _by_size: dict[tuple[int, int], Any] = field(default_factory=dict, repr=False)

    def at(self, height: int, width: int) -> dict[str, tuple[Array, bool]]:
        """Return the magnitudes for a size of image, and whether they get a random sign."""
        if (known := self._by_size.get((height, width))) is not None:
            return known  # type: ignore[no-any-return]
        if is_v2(self.transform):
            functions = self.transform._AUGMENTATION_SPACE.items()
            space = {name: (f(self.bins, height, width), sign) for name, (f, sign) in functions}
        else:
            sized = type(self.transform).__name__ != "TrivialAugmentWide"
            space = self.transform._augmentation_space(self.bins, *[(height, width)] * sized)
        found = {
            name: (np.resize(0.0 if values is None else values.double().numpy(), self.bins), signed)
            for name, (values, signed) in space.items()
        }
        if len(self._by_size) < _MOST_SIZES:
            self._by_size[height, width] = found
        return found

    def augment(self, surface: Surface, picks: Array, bins: Array, signs: Array) -> None:
        """Give each image the augmentation at the index `picks`, or none for -1."""
        names = list(self.at(1, 1))
        shares = [(n, picks) for n in range(len(names))] if surface.is_trial else groups(picks)
        for pick, places in shares:
            if pick >= 0 and (name := names[pick]) != "Identity":
                with surface.only(places):
                    self._apply(
                        surface, name, self._magnitudes(surface, name, bins[places], signs[places])
                    )

    def _magnitudes(self, surface: Surface, name: str, bins: Array, signs: Array) -> Array:
        values, signed = self.at(1, 1)[name]
        found: Array = values[bins]
        if name.startswith("Translate"):  # only these depend on the size
            for size, places in groups(surface.sizes @ ints([1 << 32, 1])):
                found[places] = self.at(*divmod(size, 1 << 32))[name][0][bins[places]]
        return np.where(signs < 0.5, -found, found) if signed else found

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
            is_share = is_v2(self.transform) and surface.form.dtype == np.uint8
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

    draws = 3

    @staticmethod
    def of(transform: Any) -> Operation:
        space = _Space(transform, transform.num_magnitude_bins, warps.warp_of(transform))
        magnitude = getattr(transform, "magnitude", None)
        once = AnyAugmentation(space, None if magnitude is None else range(space.bins)[magnitude])
        return InTurn((once,) * getattr(transform, "num_ops", 1))

    def run(self, surface: Surface, draws: Array) -> None:
        picks = below(len(self.space.at(1, 1)), draws[:, 0])
        bins = (
            below(self.space.bins, draws[:, 1])
            if self.bin is None
            else np.full_like(picks, self.bin)
        )
        self.space.augment(surface, picks, bins, draws[:, 2])


@dataclass(frozen=True)
class AutoAugment(Operation):
    """One of the `policies`, each of two steps: an augmentation's index, its chance and its bin."""

    space: _Space
    policies: tuple[tuple[tuple[int, float, int], ...], ...]

    draws = 5

    @staticmethod
    def of(transform: Any) -> Operation:
        space = _Space(transform, _AUTO_AUGMENT_BINS, warps.warp_of(transform))
        names = list(space.at(1, 1))
        policies = tuple(
            tuple((names.index(name), chance, bin or 0) for name, chance, bin in policy)
            for policy in (transform._policies if is_v2(transform) else transform.policies)
        )
        if {len(policy) for policy in policies} != {2}:
            raise NoFastPath("it has policies of other than two steps")
        return AutoAugment(space, policies)

    def run(self, surface: Surface, draws: Array) -> None:
        chosen = np.array(self.policies)[below(len(self.policies), draws[:, 0])]
        for step in (0, 1):
            picks, chances, bins = chosen[:, step].T
            picks = np.where(draws[:, 1 + step] < chances, picks, -1)
            self.space.augment(surface, ints(picks), ints(bins), draws[:, 3 + step])
