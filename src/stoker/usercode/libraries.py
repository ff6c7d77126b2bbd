"""Tells a library's code from the user's.

Where a file lies does not decide it: authors install their own projects, and libraries may lie in
any folder on the path. A library is part of Python, is well known, or came from a package index.

That says whose lines to read and to blame. Since the user's own project may come from an index too,
what decides a value asks for more: `is_trusted`, or the still narrower `is_well_known`.
"""

import functools
import sys
import types
from importlib import metadata
from pathlib import PurePath  # noqa: TID251 (only names)

# These are libraries even if they were built from source, as in the containers of GPU vendors.
_WELL_KNOWN = {
    *("stoker", "numpy", "torch", "torchvision", "timm", "PIL"),
    *("scipy", "pandas", "h5py", "cv2", "transformers", "tokenizers"),
}
_TRUSTED = {
    *("albucore", "albumentations", "imgaug", "kornia", "monai", "skimage", "sklearn"),
    *("einops", "numba", "torchaudio"),
    *("annotated_types", "pydantic", "pydantic_core", "typing_extensions"),  # for albumentations
}
_WITHOUT_FILE = ("<frozen", "<built-in", "<thread")


def module_of(function: types.FunctionType) -> str:
    """Return the module that a function was written in. `wraps` overwrites its `__module__`."""
    return str(function.__globals__.get("__name__"))


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_library(module: str) -> bool:
    """Whether the module of this name is a library's."""
    if module == "__main__":  # whose file may be that of a launcher, which runs the user's script
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:  # built in, or made by other code
        return package_of(module) in _WELL_KNOWN or package_of(module) in sys.builtin_module_names
    return is_library_file(file)


def is_well_known(module: str) -> bool:
    """Whether it is Python's, or belongs to one of the libraries that Stoker is written for."""
    package = package_of(module)
    return package in _WELL_KNOWN or (package in sys.stdlib_module_names and is_library(package))


def is_trusted(module: str) -> bool:
    """Whether it is a library's that touches no object of the user's but those that it is given.

    Any other may be the user's own project, from a private index.
    """
    return is_well_known(module) or (package_of(module) in _TRUSTED and is_library(module))


@functools.cache
def is_library_file(file: str) -> bool:
    """Whether a file, as a traceback names it, is a library's."""
    path = PurePath(file)
    if file.startswith(_WITHOUT_FILE) or any(map(path.is_relative_to, _well_known_folders())):
        return True
    folders = [folder for folder in map(str, sys.path) if folder and path.is_relative_to(folder)]
    if not folders:
        return False
    folder = max(folders, key=len)
    entry = path.relative_to(folder).parts[0]
    if entry.partition(".")[0] in sys.stdlib_module_names and path.is_relative_to(sys.base_prefix):
        return True
    return _came_from_index(folder, entry)


def _well_known_folders() -> list[str]:
    packages = (sys.modules.get(name) for name in _WELL_KNOWN)
    return [folder for package in packages for folder in getattr(package, "__path__", ())]


@functools.cache
def _came_from_index(folder: str, entry: str) -> bool:
    """Whether an installer fetched this package or file by its name.

    Of a project from a folder, a wheel or a repository, it notes the source in `direct_url.json`
    (PEP 610). Conda's packages have that file too, as a leftover from their build.
    """
    for distribution in metadata.distributions(path=[folder]):
        record = "\n" + (distribution.read_text("RECORD") or "")
        if f"\n{entry}/" in record or f"\n{entry}," in record:
            is_conda = (distribution.read_text("INSTALLER") or "").strip() == "conda"
            return is_conda or distribution.read_text("direct_url.json") is None
    return False
