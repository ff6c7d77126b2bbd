"""The interface through which operations act on the images, masks or boxes of a batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints
from stoker.errors import NoFastPath
from stoker.media.image.pixels import Form

# A fill value, or one for each channel, by `Kind`. The key "others" stands for any kind.
Fill = Mapping[str, Any]


@dataclass(frozen=True)
class Resampling:
    """How to resize. `v2` is the version of torchvision's transform, which matters for tensors."""

    filter: str
    antialias: bool = True
    v2: bool = False


@dataclass(frozen=True)
class Warp:
    """How to rotate, shear or distort. With `expand`, the result grows to fit the image."""

    filter: str
    fill: Fill
    v2: bool = False
    perspective: bool = False
    expand: bool = False


class Surface:
    """Tracks the size of each image, and which images the next operation applies to.

    The arguments of the methods have a row for each of those *chosen* images, or one for all.
    """

    def __init__(self, form: Form, sizes: Ints) -> None:
        self.form = form
        # In this order NumPy's inner loops run over all images, and not over two numbers.
        self._sizes = np.array(sizes, order="F")
        self._chosen: Ints | slice = slice(None)
        self.lacks_info = np.zeros(len(sizes), bool)
        self.drops_all_info = False  # which a trial run shows too
        # If there is one field of boxes it is transformed first, and chooses some crops for all.
        self.windows_of_boxes: Iterator[Ints] | None = None

    @property
    def sizes(self) -> Ints:
        """The height and width of each chosen image. It must not be written to, nor kept."""
        return self._sizes[self._chosen]

    @property
    def chosen(self) -> Ints:
        return np.arange(len(self._sizes)) if isinstance(self._chosen, slice) else self._chosen

    @property
    def is_trial(self) -> bool:
        """Whether there are no images, as when operations are tried to see if they take a form."""
        return not len(self._sizes)

    @contextmanager
    def only(self, indices: Ints) -> Iterator[None]:
        """Choose only the images at these ascending indices among the chosen, inside the block."""
        outer, form = self._chosen, self.form
        self._chosen = indices if isinstance(outer, slice) else outer[indices]
        try:
            yield
        finally:
            self._chosen = outer
        if self.form != form:
            raise NoFastPath("it would change the type or channels of only some images")

    def drop_info(self, where: bool | np.bool_ | Array = True) -> None:
        """Note that Pillow would start a new image here, without the `info` that has the EXIF."""
        self.lacks_info[self._chosen] |= where
        if np.ndim(where) == 0 and where and isinstance(self._chosen, slice):
            self.drops_all_info = True

    def crop(self, starts: Ints, sizes: Ints) -> None:
        """Keep a rectangle that lies inside each image."""
        raise NotImplementedError

    def window(self, starts: Ints, sizes: Ints, mode: str, fill: Fill) -> None:
        """Keep a rectangle, and pad what lies outside the image in one of `np.pad`'s modes."""
        raise NotImplementedError

    def flip(self, axis: int) -> None:
        """Reverse the height, which is axis 0, or the width."""
        raise NotImplementedError

    def resize(self, sizes: Ints, how: Resampling) -> None:
        raise NotImplementedError

    def warp(self, matrices: Array, sizes: Ints, how: Warp) -> None:
        """`matrices` is [images, 8]: Pillow's coefficients, which map new points to old ones."""
        raise NotImplementedError


class Outline(Surface):
    """Images that have a size and nothing else, which is all that their draws depend on."""

    def crop(self, starts: Ints, sizes: Ints) -> None:
        self._sizes[self._chosen] = sizes

    def window(self, starts: Ints, sizes: Ints, mode: str, fill: Fill) -> None:
        self._sizes[self._chosen] = sizes

    def flip(self, axis: int) -> None:
        pass

    def resize(self, sizes: Ints, how: Resampling) -> None:
        self._sizes[self._chosen] = sizes

    def warp(self, matrices: Array, sizes: Ints, how: Warp) -> None:
        self._sizes[self._chosen] = sizes
