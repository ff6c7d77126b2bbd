"""What a call means when it is made for all rows at once."""

import os
import types
from typing import Any

import numpy as np
import torch

from stoker.datasets.lifting import attributes, frames, purity, trace
from stoker.datasets.lifting.hdf5 import is_h5py, is_h5py_class
from stoker.datasets.lifting.images.calls import made_transform
from stoker.datasets.lifting.images.composing import as_chain
from stoker.datasets.lifting.images.lifted import LiftedImages
from stoker.datasets.lifting.purity import is_any
from stoker.datasets.lifting.semantics import Method, Semantics, UserCall
from stoker.datasets.lifting.varying import CONTAINERS, Each, Stack, Varying, rows_of, varies
from stoker.errors import NoFastPath
from stoker.media.image.operations import registry
from stoker.usercode.libraries import is_library
from stoker.usercode.source import source_of

Keywords = dict[str, Any]


def call(semantics: Semantics, function: Any, args: list[Any], keywords: Keywords) -> Any:
    """Return the result of `function(*args, **keywords)`, or a `UserCall` or `Chain`."""
    if isinstance(function, Method):
        return _call_method(semantics, function, args, keywords)
    if isinstance(function, Varying):
        raise NoFastPath("it calls something that differs between rows")
    if args and is_any(function, np.array, np.asarray):
        args = [_as_array(args[0]), *args[1:]]
        if isinstance(args[0], frames.MixedValues):
            return frames.call_method(args[0], "astype", args[1:], keywords)
    for rule in (_call_for_images, _read_file, _look_at_whole):
        if (found := rule(semantics, function, args, keywords)) is not None:
            return found
    if purity.is_pure_call(function, len(args), keywords):
        name = function.__name__
        if is_any(function, zip, enumerate):
            return semantics.apply(name, lambda *a, **k: list(function(*a, **k)), args, keywords)
        return semantics.apply(name, function, args, keywords)
    if isinstance(function, types.FunctionType | types.MethodType):
        return UserCall(function, args, keywords)
    # Some classes of the libraries have their source followed, such as `StandardTransform`.
    is_closed = is_library(type(function).__module__) and not source_of(type(function).__call__)
    if isinstance(function, type | torch.nn.Module) or is_closed:
        raise NoFastPath(f"it calls {registry.name_of(function)}")
    return UserCall(attributes.special_method(function, "__call__"), args, keywords)


def _as_array(value: Any) -> Any:
    """Return what NumPy takes from a frame's row or a PIL image, and all else as it is."""
    if isinstance(value, frames.FrameRows):
        return value.attribute("values")
    is_pil = isinstance(value, LiftedImages) and value.form.kind == "pil"
    return value.as_array() if is_pil else value


# Each of the next three rules returns None if it does not know the call.


def _call_for_images(
    semantics: Semantics, function: Any, args: list[Any], keywords: Keywords
) -> Any:
    if (transform := made_transform(function, args, keywords)) is not None:
        return transform
    images: Varying | None
    is_transform = registry.is_from_library(function) or type(function) is registry.Composed
    if is_transform and len(args) == 1 and not keywords:
        parts = tuple(registry.flattened(function))
        if (chain := as_chain(parts, args[0])) is not None:
            return chain
        images = semantics.images.transformed(registry.Composed(parts), args[0])
        semantics.trace.add(trace.TRANSFORMS, list(map(type, parts)))
    elif (images := semantics.images.function(function, args, keywords)) is None:
        return None
    elif isinstance(paths := args[0], Each):  # it opens files
        semantics.readers.require("decode images")
        semantics.trace.add(trace.price_of_image_files(os.path.getsize(paths.items[0])))
    else:
        semantics.trace.add(trace.IMAGES, function)
    semantics.readers.require("edit images")  # in time, since images are computed lazily
    semantics.is_relaid = True
    return images


def _read_file(semantics: Semantics, function: Any, args: list[Any], keywords: Keywords) -> Any:
    if not args or not purity.are_inert(list(keywords.values())):
        return None
    if is_any(function, torch.load, np.load) and len(args) == 1 and varies(args):
        semantics.readers.require("load files")
        semantics.trace.add(trace.TORCH_FILES if function is torch.load else trace.NUMPY_FILES)
        paths = semantics.row_by_row(os.fspath, args[0]).items
        return semantics.readers.saved.read(function, paths, keywords, semantics.readers.ahead)
    if is_h5py_class(function, "File") and not varies(args) and purity.are_inert(args):
        if all(mode == "r" for mode in (*args[1:], keywords.get("mode", "r"))):
            semantics.trace.add(trace.HDF5_FILE)
            semantics.open_files.append(file := function(*args, **keywords))
            return file
    return None


def _look_at_whole(semantics: Semantics, function: Any, args: list[Any], keywords: Keywords) -> Any:
    """Make a call that looks at a container or an object as a whole, and not at what is in it."""
    if function is dict and not args:
        return semantics.note_built(dict(keywords))
    if keywords or not args:
        return None
    first = args[0]
    if function is len and len(args) == 1:
        return _length_of(first)
    can_copy = type(first) is dict if function is dict else type(first) in CONTAINERS
    if is_any(function, *CONTAINERS) and can_copy and len(args) == 1:
        return semantics.note_built(function(first))
    if function is torch.is_tensor and isinstance(first, Stack):
        return first.kind in ("tensor", "image")
    if function is isinstance and isinstance(first, Stack) and purity.is_inert(args[1]):
        return isinstance(first.first(), args[1])
    return None


def _length_of(value: Any) -> int | UserCall | None:
    is_known = type(value) in (*CONTAINERS, np.ndarray)
    if is_known or frames.is_frame(value) or is_h5py(value, "Dataset"):
        return len(value)
    if isinstance(value, Varying) or purity.is_inert(value):
        return None
    return UserCall(attributes.special_method(value, "__len__"))


def _call_method(semantics: Semantics, method: Method, args: list[Any], keywords: Keywords) -> Any:
    owner, name = method.owner, method.name
    if isinstance(owner, LiftedImages):
        return semantics.images.method(owner, name, args, keywords)
    if isinstance(owner, frames.FrameValue):
        return frames.call_method(owner, name, args, keywords)
    if name == "append" and semantics.may_change(owner):
        return owner.append(*args, **keywords)
    if name == "close" and is_any(owner, *semantics.open_files):
        return owner.close()
    if type(owner) is dict and name in ("keys", "values", "items") and not args:
        return list(getattr(owner, name)())
    if isinstance(owner, Stack):
        owners: Any = [owner.first()]
    else:
        owners = rows_of(owner, semantics.count if varies(owner) else 1)
    if not all(purity.is_pure_method(each, name, len(args), keywords) for each in owners):
        raise NoFastPath(f"it calls {type(owners[0]).__name__}.{name}")

    def call_on(each: Any, /, *args: Any, **keywords: Any) -> Any:
        return getattr(each, name)(*args, **keywords)

    return semantics.apply(name, call_on, [owner, *args], keywords, trusts_first=True)
