"""Tells which frames of a profile belong to which kind of work, by the table of known calls."""

import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from stoker.media.image.operations.registry import TIMM, TORCHVISION
from stoker.usercode.known_calls import CALLS, UNKNOWN, Call
from stoker.usercode.lookup import objects_of

BUILT_IN = "<built-in>"

FunctionId = tuple[str, int | str]  # a file and a first line, or `BUILT_IN` and a name

# The functions that fetch a whole batch.
_FETCHING = (
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch",
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch",
    "stoker.datasets.tables:TableFetcher._batches",
    "stoker.datasets.plain:PlainFetcher.finish",
)
# The kinds of work whose results the loader can keep. Some readers leave the reading to a handle.
_KEPT = {"text": "tokenizer", "file": "reader", "remembered": "reader"}
KEPT_KINDS = tuple(dict.fromkeys(_KEPT.values()))
_MAPPING = "stoker.steps.map.step:Map._apply"
_TRANSFORM_MODULES = {
    "torchvision.transforms": TORCHVISION,
    "torchvision.transforms.v2": TORCHVISION,
    "timm.data.transforms": TIMM,
    "timm.data.auto_augment": TIMM,
}


def functions_by_work() -> dict[str, set[FunctionId]]:
    """Return the functions of each kind of work, and of "fetch", in the imported libraries."""
    found: dict[str, set[FunctionId]] = defaultdict(set)
    for call in CALLS:
        for kind_of_work in filter(None, (call.work, _KEPT.get(call.keeps or ""))):
            found[kind_of_work].update(_identify(known.value) for known in objects_of([call]))
    found["fetch"] = set(map(_identify, _objects_named(_FETCHING)))
    found["transform"].update(map(_identify, _objects_named([_MAPPING])))
    for module, names in _TRANSFORM_MODULES.items():  # those that the loader has kernels for
        for kind in _objects_named(f"{module}:{name}" for name in (*names, "Compose")):
            found["transform"].add(_identify(getattr(kind, "forward", kind.__call__)))
    return found


def _objects_named(names: Iterable[str]) -> list[Any]:
    return [known.value for known in objects_of(Call(name, UNKNOWN) for name in names)]


def _identify(function: Any) -> FunctionId:
    function = inspect.unwrap(getattr(function, "fget", function))
    if code := getattr(function, "__code__", None):
        return code.co_filename, code.co_firstlineno
    return BUILT_IN, getattr(function, "__name__", "")
