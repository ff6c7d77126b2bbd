"""Makes a known call on an image that joins no chain, as after a random draw.

It has no key, but it can still use a stand-in, and pixels that were kept.
"""

from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

from PIL import Image

from stoker.datasets.keeping import handles
from stoker.datasets.keeping.chains import Chains
from stoker.datasets.keeping.deferred import real
from stoker.datasets.keeping.known import Known, KnownFunctions
from stoker.datasets.keeping.records import FRESH, HANDLE, fresh_record_of
from stoker.datasets.keeping.steps import Invoke, stand_in_for
from stoker.datasets.keeping.values import Value
from stoker.errors import NoFastPath

# A stand-in saves about a microsecond for so many bytes of its result, and costs a few itself.
_BYTES_OF_IMAGE, _BYTES_OF_FLOATS, _PRICE = 300, 2500, 5


class AfterChain(NamedTuple):
    """One call. Its methods raise `NoFastPath` if it is to be made like any other."""

    known: Known
    site: object
    invoke: Invoke
    chains: Chains
    functions: KnownFunctions

    def make(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, float]:
        """Return the result, and roughly the microseconds that a stand-in has saved."""
        image, others = args[0], tuple(map(real, args[1:]))
        keywords = {name: real(value) for name, value in keywords.items()}
        if type(image) is not Value or not image.is_private:
            return self._by_stand_in(real(image), others, keywords)
        if image.record.role != HANDLE:
            return self._by_stand_in(image, others, keywords)
        copy = self._plain_copy(image, [*others, *keywords.values()])
        with suppress(NoFastPath):
            result, saved = self._by_stand_in(copy, others, keywords)
            return image if result is copy else result, saved
        try:
            result = self.invoke(self.known.function, (real(copy), *others), keywords)
        except Exception:  # which is to come from the opened image itself
            raise NoFastPath from None
        return image if result is real(copy) else result, 0

    def _by_stand_in(self, image: Any, others: Any, keywords: Any) -> tuple[Any, float]:
        if self.known.stand_in is None:
            raise NoFastPath
        if type(image) is Value and image.record.role == FRESH:
            image.keep()
        form = image.quickest_form() if type(image) is Value else image
        result = stand_in_for(self.known, form, others, keywords)
        if result is form or (record := fresh_record_of(result)) is None:
            return image if result is form else result, 0
        saved = record.size / (_BYTES_OF_IMAGE if record.kind is Image.Image else _BYTES_OF_FLOATS)
        return self.chains.new_value(record, None, result), saved - _PRICE

    def _plain_copy(self, handle: Value, options: list[Any]) -> Any:
        """Return a copy of an opened image, which can be kept, and will do for this call."""
        copy = self.functions.member(Image.Image, "copy")
        if copy is None or not handles.is_image_file_class(handle.record.kind):
            raise NoFastPath
        if self.known.name.startswith(("exif_", "get_")) or _may_not_load(
            self.known, handle, options
        ):
            raise NoFastPath
        return self.chains.call(self.site, self.invoke, copy, (handle,), {})


def _may_not_load(known: Known, image: Value, options: list[Any]) -> bool:
    """Whether a call may use an opened image as it is, where a copy would have been loaded."""
    if known.name in ("affine", "rotate"):  # they copy its `info`, to which loading can add
        return bool(image.record.facts.get("format") != "JPEG")
    if known.name == "adjust_hue":
        return bool(image.record.facts.get("mode") != "RGB")
    is_resize = known.call.name == "torchvision.transforms.functional:resize"
    return is_resize and _has_a_side_of(image, options)


def _has_a_side_of(image: Value, options: list[Any]) -> bool:
    numbers = [x for each in options for x in (each if type(each) in (list, tuple) else [each])]
    return any(isinstance(x, Real) and x in image.record.facts.get("size", ()) for x in numbers)
