"""The library functions that the doctor knows, by the kind of work that they do.

They are looked up as objects, among the libraries that the user has imported, so that a file or a
function of the user's with a like name is never taken for one.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

from stoker.media.image.operations.registry import TIMM, TORCHVISION

BUILT_IN = "<built-in>"

# A module, and the path of a function in it. Where kinds are nested, the first one here counts.
_FUNCTIONS = {
    "transform": """stoker.steps.map.step:Map._apply albumentations:Compose.__call__
        kornia.augmentation:AugmentationSequential.forward
        torchvision.transforms.v2:Transform.forward""",
    "h5py": "h5py:Dataset.__getitem__",
    "frame": """pandas.core.indexing:_LocationIndexer.__getitem__ pandas:DataFrame.__getitem__
        pandas:Series.__getitem__""",
    "parse": """json:loads bz2:BZ2File.readline bz2:BZ2File.read1 gzip:GzipFile.readline
        gzip:GzipFile.read1 lzma:LZMAFile.readline lzma:LZMAFile.read1 csv:DictReader.__next__
        _compression:DecompressReader.read compression._common._streams:DecompressReader.read""",
    "load": """torch:load numpy:load numpy.lib.npyio:NpzFile.__getitem__ h5py:File.__init__
        h5py:File.close PIL.Image:open PIL.ImageFile:ImageFile.load cv2:imread io:open
        io:BufferedReader.read""",
    "tensor": "torch:tensor torch:as_tensor",
    "fetch": """torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch
        torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch
        stoker.loader.jobs:Recipe.results""",
}
_TRANSFORM_MODULES = {
    "torchvision.transforms": TORCHVISION,
    "torchvision.transforms.v2": TORCHVISION,
    "timm.data.transforms": TIMM,
    "timm.data.auto_augment": TIMM,
}

FunctionId = tuple[str, int | str]  # a file and a first line, or `BUILT_IN` and a name


def known_functions() -> dict[str, set[FunctionId]]:
    found = {
        kind: {own for name in names.split() for own in _identify(*name.split(":"))}
        for kind, names in _FUNCTIONS.items()
    }
    # The transforms that the loader has kernels for.
    for module, names in _TRANSFORM_MODULES.items():
        for name in (*names, "Compose"):
            found["transform"].update(_identify(module, f"{name}.forward"))
            if not hasattr(getattr(sys.modules.get(module), name, None), "forward"):
                found["transform"].update(_identify(module, f"{name}.__call__"))
    return found


def _identify(module: str, path: str) -> Iterator[FunctionId]:
    with suppress(KeyError, AttributeError):
        function: Any = inspect.unwrap(reduce(getattr, path.split("."), sys.modules[module]))  # type: ignore[arg-type]
        if code := getattr(function, "__code__", None):
            yield code.co_filename, code.co_firstlineno
        elif function.__name__ != "__call__":
            yield BUILT_IN, function.__name__
