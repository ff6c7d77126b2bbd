"""Writes remedies: code that the user can paste, in which `loader` is the slow loader."""

import os
from contextlib import suppress
from typing import Any

from torch.utils import data

from stoker.adapters.known_datasets import as_table
from stoker.adapters.vision import NoFastPath
from stoker.diagnosis.calls import Calls
from stoker.diagnosis.loaders import is_iterable, is_sequential
from stoker.errors import DataError
from stoker.formats import registry
from stoker.loader.loader import DataLoader
from stoker.storage.files import File

_MORE_STEPS = "  # add what else your Dataset does with .map(...)"
_SPLIT_FILES = """\
# In __iter__, take only this worker's files:
info = torch.utils.data.get_worker_info()
files = files[info.id :: info.num_workers] if info else files"""


def with_workers(loader: Any, workers: int, threads: bool) -> str:
    """Returns code for the same loader with other workers."""
    arguments = [*_same_arguments(loader), f"num_workers={workers}"]
    if threads:
        arguments.append("worker_method='thread'")
    module = "stoker" if threads or isinstance(loader, DataLoader) else "torch.utils.data"
    return _new_loader(arguments, module)


def as_known_dataset(loader: Any) -> str | None:
    """Returns code for Stoker's loader over the same dataset, if Stoker can convert it."""
    try:
        as_table(loader.dataset)
    except NoFastPath:
        return None
    return _new_loader(_same_arguments(loader))


def from_table(loader: Any, paths: list[str], calls: Calls) -> str:
    """Returns code that opens these files as a table, and makes a loader over it."""
    return f"table = {_call_of_open(paths, calls)}{_MORE_STEPS}\n{_loader_over('table', loader)}"


def batched_transform(loader: Any) -> str:
    """Returns example code that transforms whole batches of a table."""
    table = "table = stoker.open({'x': images, 'y': labels}).transform('x', transform)\n"
    return table + _loader_over("table.as_tuple('x', 'y')", loader)


def split_stream(loader: Any, opened: list[str]) -> str:
    """Returns code with which each worker reads only its own part of the opened files."""
    paths = [path for path in opened if registry.by_extension(path)]
    if not paths:
        return _SPLIT_FILES
    stream = f"stream = stoker.stream({_glob(paths)!r}){_MORE_STEPS}\n"
    return stream + _loader_over("stream", loader, can_shuffle=False)


def _new_loader(arguments: list[str], module: str = "stoker") -> str:
    return f"loader = {module}.DataLoader({', '.join(arguments)})"


def _loader_over(dataset: str, loader: Any, can_shuffle: bool = True) -> str:
    """A loader that batches another dataset as this one batches its own."""
    arguments = [dataset, f"batch_size={loader.batch_size or 1}"]
    if can_shuffle:
        arguments.append(f"shuffle={not is_sequential(loader)}")
    if loader.drop_last:
        arguments.append("drop_last=True")
    return _new_loader(arguments)


def _same_arguments(loader: Any) -> list[str]:
    """The arguments that make a loader like this one, but for its workers."""
    arguments = ["loader.dataset", *_batching(loader)]
    if loader.drop_last:
        arguments.append("drop_last=True")
    if not getattr(loader.collate_fn, "__module__", "").startswith(("torch.", "stoker.")):
        arguments.append("collate_fn=loader.collate_fn")
    if loader.worker_init_fn:
        arguments.append("worker_init_fn=loader.worker_init_fn")
    return arguments


def _batching(loader: Any) -> list[str]:
    size = f"batch_size={loader.batch_size}"
    if _only_shuffles(loader.sampler):
        return [size, "shuffle=True"]
    if loader.batch_size is None and loader.batch_sampler is not None:
        return ["batch_sampler=loader.batch_sampler"]
    if is_iterable(loader) or type(loader.sampler) is data.SequentialSampler:
        return [size]
    return [size, "sampler=loader.sampler"]


def _only_shuffles(sampler: Any) -> bool:
    if type(sampler) is not data.RandomSampler or sampler.replacement:
        return False
    return len(sampler) == len(sampler.data_source)


def _call_of_open(paths: list[str], calls: Calls) -> str:
    """The call of `stoker.open` for those files that have the extension of the largest."""
    extension = os.path.splitext(max(paths, key=_size))[1]
    paths = [path for path in paths if path.endswith(extension)]
    source = paths[0] if len(paths) == 1 else _glob(paths)
    try:
        form = registry.of_path(paths[0]).name
    except DataError:
        return f"stoker.open({source!r}, dtype='uint8', rows='file')"
    arguments = [repr(source)]
    # A new file for most rows suggests that each file is one sample.
    file_is_row = len(paths) > calls.rows / 2
    if reads := {name: read for (path, name), read in calls.reads.items() if path in paths}:
        length = max(reads.values(), key=lambda read: read.delivered).length
        fields = [name for name, read in reads.items() if file_is_row or read.length == length]
        arguments.append(repr(fields))
    if file_is_row and form in ("hdf5", "npy", "npz"):
        arguments.append("rows='file'")
    if form == "image":
        arguments.append("ragged=['image']")
    return f"stoker.open({', '.join(arguments)})"


def _size(path: str) -> int:
    with suppress(DataError):
        return File(path).size
    return 0


def _glob(paths: list[str]) -> str:
    """A glob for files like these."""
    folder = os.path.commonpath([os.path.dirname(path) for path in paths])
    subfolders = ["*"] * os.path.relpath(paths[0], folder).count(os.sep)
    stem, extension = os.path.splitext(os.path.basename(paths[0]))
    if extension in registry.COMPRESSED:
        extension = os.path.splitext(stem)[1] + extension
    return os.path.join(folder, *subfolders, f"*{extension}")
