"""Recognises the handles that readers give, such as an open file or an image that is not loaded.

A handle cannot be kept. What it gives can, and where other code wants it, it is opened for real.
"""

import io
import sys
from typing import Any

from PIL import ImageFile

# The size and mode of these are final once they are open.
_IMAGE_FORMATS = {"BMP", "JPEG", "MPO", "PNG", "PPM", "TIFF", "WEBP"}
_ORIENTATION = 274  # TIFF's tag
OPENERS = ("io:open", "h5py:File")
FILES = (io.BufferedReader, io.TextIOWrapper)
ENCODING = "transformers.tokenization_utils_base.BatchEncoding"
_CLOSABLE = {"h5py._hl.files.File", "numpy.lib.npyio.NpzFile"}
# The attribute in which a handle remembers what it has given
REMEMBERED_IN = {"get_fdata": "_fdata_cache", "affine": "_affine", "pixel_array": "_pixel_array"}


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_image_file(value: Any) -> bool:
    is_known = is_image_file_class(type(value)) and value.format in _IMAGE_FORMATS
    return is_known and not (value.format == "TIFF" and _is_turned_by_loading(value))


def _is_turned_by_loading(tiff: Any) -> bool:
    return tiff.tag_v2.get(_ORIENTATION, 1) != 1 or "Orientation" in repr(tiff.info.get("xmp"))


def is_image_file_class(kind: type) -> bool:
    return issubclass(kind, ImageFile.ImageFile) and kind.__module__.startswith("PIL.")


def changes_when_read(image: Any) -> bool:
    """`convert` writes a palette's transparency into the image that it reads."""
    return image.mode == "P" and "transparency" in image.info


def can_close(kind: type) -> bool:
    return kind in FILES or is_image_file_class(kind) or name_of(kind) in _CLOSABLE


def facts_of(value: Any, source: Any) -> dict[str, Any] | None:
    """Return a handle's attributes that can be told without it, or None if it is no handle.

    It must show nothing but one file, as it is on the disk. `source` is what it was got from.
    """
    if is_image_file(value) and not changes_when_read(value):
        sizes = {"size": value.size, "width": value.width, "height": value.height}
        return sizes | {"mode": value.mode, "format": value.format}
    if type(value) in FILES:
        return None if value.writable() else {}
    match name_of(type(value)):
        case "h5py._hl.files.File" if value.mode == "r":
            return {}
        case "h5py._hl.group.Group" if value.id.fileno == source.id.fileno:
            return {}
        case "h5py._hl.dataset.Dataset" if value.id.fileno == source.id.fileno:
            if not value.is_virtual and not value.external:
                is_compressed = value.id.get_create_plist().get_nfilters() > 0
                return {"shape": value.shape, "ndim": value.ndim, "<is_compressed>": is_compressed}
        case "nibabel.nifti1.Nifti1Image" | "nibabel.nifti2.Nifti2Image":
            return {"shape": value.shape}
        case "nibabel.arrayproxy.ArrayProxy":
            return {"shape": value.shape}
        case "numpy.lib.npyio.NpzFile" | "pydicom.dataset.FileDataset":
            return {}
        case name if name == ENCODING:
            return {"<keys>": tuple(value)}
    return None


def may_write(args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether these arguments of `open` or `h5py.File` are for writing."""
    mode = args[1] if len(args) > 1 else keywords.get("mode", "r")
    return type(mode) is not str or not set(mode) <= set("rbt")


def hdf5_is_being_written() -> bool:
    """HDF5 shows a process its own writes before they reach the disk."""
    h5f = sys.modules["h5py"].h5f
    return any(file.get_intent() for file in h5f.get_obj_ids(types=h5f.OBJ_FILE))
