"""Turns a path, a glob, a folder or a list of them into files of one format."""

import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from stoker.errors import DataError, listing
from stoker.formats import lakes, registry
from stoker.formats.registry import Format
from stoker.runtime.notices import log
from stoker.storage import ranges
from stoker.storage.paths import Paths

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "_success"}
_SAMPLES = ("image", "pt", "npy", "npz", "tar")
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_DIGITS = re.compile(r"\d+")


@dataclass(frozen=True)
class FoundFiles:
    paths: Paths
    form: Format
    folder: str | None


def find(source: Any, form: Format | None) -> FoundFiles:
    paths = expand(source, form)
    single = isinstance(source, str | bytes | os.PathLike)
    folder = os.path.abspath(_text(source)) if single and os.path.isdir(_text(source)) else None
    return FoundFiles(paths, form or registry.of_file(paths[0]), folder)


def expand(source: Any, form: Format | None, *, sort_out: bool = True) -> Paths:
    """With `sort_out`, a folder gives only the files of one format."""
    if isinstance(source, str | bytes | os.PathLike):
        source = [source]
    if not isinstance(source, Iterable):
        raise TypeError(
            "the source must be a path, a glob, a folder, a list of paths, an h5py file or group, "
            f"or a dict of arrays, not {type(source).__name__}"
        )
    paths = Paths(chain.from_iterable(_expand(_text(item), form, sort_out) for item in source))
    if not len(paths):
        raise DataError("the list of files is empty. Name at least one.")
    return paths


def natural(name: str) -> tuple[str, str]:
    """A key under which "part2" comes before "part10"."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(24), name), name


def _text(path: Any) -> str:
    return os.path.expanduser(os.fsdecode(path))


def _expand(path: str, form: Format | None, sort_out: bool) -> list[str]:
    if os.path.isfile(path):
        return [os.path.abspath(path)]
    if os.path.isdir(path):
        folder = os.path.abspath(path)
        files = lakes.live_files(_walk(folder, frozenset()), folder)
        files = _of_one_format(files, form, path) if sort_out else files
        if not files:
            raise DataError("the folder holds no data files. Check the path.", path)
        return files
    if "://" in path:
        raise DataError("only local and mounted files can be read. Download or mount it.", path)
    if not re.search(r"[*?[]", path):
        problem = "this is not a regular file" if os.path.exists(path) else "no such file or folder"
        raise DataError(f"{problem}. Check the path; the working folder is {os.getcwd()}.", path)
    root = os.path.dirname(path)  # brackets in folders that exist are not patterns
    while root and not os.path.isdir(root) and root != os.path.dirname(root):
        root = os.path.dirname(root)
    matches = glob.glob(glob.escape(root) + path[len(root) :], recursive=True)
    matches = [match for match in matches if is_data(os.path.basename(match))]
    files = [os.path.abspath(match) for match in matches if os.path.isfile(match)]
    files = lakes.live_files(files, os.path.abspath(root), path[len(root) :])
    if not files:
        raise DataError("no file matches this pattern. Check it and the working folder.", path)
    return sorted(files, key=natural)


def is_data(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER


def _walk(folder: str, above: frozenset[str]) -> list[str]:
    if (real := os.path.realpath(folder)) in above:  # a link that leads in a circle
        return []
    try:
        with os.scandir(folder) as entries:
            found = {entry.name: entry.is_dir() for entry in entries}
    except OSError as error:
        raise ranges.unreadable(folder, error) from error
    prefix, names = os.path.join(folder, ""), list(filter(is_data, found))
    # Names that differ only in their digits are in natural order when in plain order.
    patterns = set(os.fsencode("\0".join(names)).translate(_ZEROS).split(b"\0"))
    files = []
    for name in sorted(names, key=natural if len(patterns) > 1 else None):
        if found[name]:
            files += _walk(prefix + name, above | {real})
        else:
            files.append(prefix + name)
    return files


def _of_one_format(files: list[str], form: Format | None, folder: str) -> list[str]:
    names = _format_names(files)
    counts = Counter(filter(None, names))
    if form is not None:
        chosen = form.name if form.name in counts else None
    else:
        chosen = _main_format(counts, folder) if counts else None
    files = [path for path, name in zip(files, names, strict=True) if name == chosen]
    if chosen in ("jsonl", "csv", "tar"):
        _refuse_twins(files, folder)
    return files


def _format_names(files: list[str]) -> list[str | None]:
    """By extension. Each distinct one is looked up once, unless it is that of a compression."""

    def name_of(path: str) -> str | None:
        form = registry.by_extension(path)
        return form.name if form else None

    of_ending = functools.cache(name_of)
    return [of_ending(path[path.rfind(".") :]) or name_of(path) for path in files]


def _main_format(counts: Counter[str], folder: str) -> str:
    """Samples may have tables of labels beside them. Any other mixture is refused."""
    name = counts.most_common(1)[0][0]
    if len(counts) > 1:
        summary = listing(f"{count} {name}" for name, count in counts.most_common())
        if name not in _SAMPLES or counts.keys() - {name, "csv", "jsonl"}:
            message = f"the folder holds files of several formats ({summary})."
            raise DataError(f"{message} Choose with a glob, or with format=.", folder)
        log.warning("%s holds %s files. Only the %s files are read.", folder, summary, name)
    return name


def _refuse_twins(files: list[str], folder: str) -> None:
    plain = (os.path.splitext(p)[0] if p.endswith(registry.COMPRESSED) else p for p in files)
    twin, count = Counter(plain).most_common(1)[0]
    if count > 1:
        message = f"the folder holds {os.path.basename(twin)} {count} times, compressed or not."
        raise DataError(f"{message} Choose one kind with a glob.", folder)
