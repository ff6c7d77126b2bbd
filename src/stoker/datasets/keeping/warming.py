"""Does once, before workers are forked, what each of them would otherwise do in every epoch.

That is to compile the copies, to audit the libraries and to load the kernels. None of the user's
code may run here, so all this goes by the names in the functions that a dataset leads to.
"""

import sys
import types
from typing import Any

import numpy as np

from stoker import kernels
from stoker.datasets.keeping.copies import Copies
from stoker.datasets.keeping.known import NAMES, READERS, audit
from stoker.media.item_store import ItemStore
from stoker.usercode.bytecode import names_in
from stoker.usercode.libraries import package_of
from stoker.usercode.reach import reachable

_MOST_ITEMS = 64  # in an attribute that may hold transforms or datasets. A longer one is data.


def warm_up(dataset: Any, collate_fn: Any, copies: Copies) -> bool:
    """Return whether the dataset may read anything that can be kept."""
    attributes = getattr(dataset, "__dict__", {}).values()
    small = [x for x in attributes if type(x) not in (list, tuple, dict) or len(x) <= _MOST_ITEMS]
    reached = reachable(type(dataset), collate_fn, *small)
    functions = [each for each in reached if type(each) is types.FunctionType]
    names, waiting = set[str](), {"__getitem__", "__call__", "forward", "<lambda>"}
    while waiting:
        names |= waiting
        found = [x for x in functions if x.__name__ in waiting and copies.find(x) is not None]
        waiting = {name for function in found for name in names_in(function.__code__)} - names
    audit(NAMES & names)
    packages = {package_of(str(type(each).__module__)) for each in reached}
    if may_read := not names.isdisjoint(READERS) or "tokenizers" in packages:
        _load_index()
    if "PIL.Image" in sys.modules and not names.isdisjoint(_PASSES):
        image = kernels.image
        for module, name in {each for call in _PASSES.keys() & names for each in _PASSES[call]}:
            _ = getattr(getattr(image, module), name).call
        _ = image.pixels.gather.call, image.pixels.gather_rgbx.call
    return may_read


def _load_index() -> None:
    store, key = ItemStore.new(1024, 1), np.ones((1, 2), np.int64)
    store.publish(key, np.array([[store.claim(key[0, :1], 1024)[0], 1]]))
    store.find(key, np.zeros((1, 2), np.int64))


_RESIZING = ("resampling", "resize_bytes"), ("pixels", "resize_nearest")
_PASSES = {
    "convert": (),
    "resize": _RESIZING,
    "resized_crop": _RESIZING,
    "to_tensor": (("pixels", "look_up"),),
    "astype": (("pixels", "look_up_interleaved"),),
    **{f"adjust_{x}": (("colors", x),) for x in ("brightness", "contrast", "saturation", "hue")},
}
