"""Says which of a chain's values are worth keeping."""

from stoker.datasets.keeping.records import FRESH, HANDLE, TUPLE, Record
from stoker.datasets.keeping.steps import Step
from stoker.datasets.keeping.values import Value

_NOTABLY_SMALLER = 1.5
_PLAIN_SUFFIXES: tuple[str, ...] = (".npy", ".wav")


def is_costly(step: Step, parents: list[Value], record: Record) -> bool:
    """Whether more has gone into a result than reading bytes that the page cache has anyway."""
    if record.kind is bytes:
        return False
    if "<is_compressed>" in record.facts:
        return bool(record.facts["<is_compressed>"])
    if step.file is not None:
        is_plain = step.file[0].lower().endswith(_PLAIN_SUFFIXES) or step.known.name == "File"
        return not is_plain or step.known.call.module.startswith("librosa")  # which resamples
    if not parents or any(parent.is_costly for parent in parents):
        return True
    return step.known.call.keeps == "work" and parents[0].record.role not in (HANDLE, TUPLE)


def narrower_than(record: Record, step: Step, parents: list[Value]) -> Value | None:
    """Return a smaller value to keep in a result's place, if that is quickly made of it."""
    if step.known.call.keeps != "cheap" or len(parents) != 1:
        return None
    narrowest = parents[0].narrowest
    is_smaller = narrowest.record.size * _NOTABLY_SMALLER < record.size
    return narrowest if is_smaller and narrowest.record.role == FRESH else None
