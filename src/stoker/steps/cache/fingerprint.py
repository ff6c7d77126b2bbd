"""The key of a cache on disk: a hash of all that the values of a step depend on."""

import sys

import numpy as np
import torch

from stoker.batch.box import LOOSE
from stoker.batch.values import as_array
from stoker.errors import shown
from stoker.query.step import Step
from stoker.runtime.notices import log
from stoker.steps.stored import Stored
from stoker.storage.files import File
from stoker.usercode.digest import Digest, UnknownValue


def fingerprint_or_none(steps: list[Step], label: str | None, recipe: object = None) -> str | None:
    """Return the key of a cache on disk, or warn and return None if there is none."""
    try:
        return fingerprint(steps, label, recipe)
    except UnknownValue as unknown:
        log.warning(
            "cache(disk=True) cannot tell whether this has changed between runs: %s. So the "
            "cache lasts for this run only. To keep it, pass a label, as in cache(disk='v1'), "
            "and change the label whenever the results change.",
            unknown,
        )
        return None


def fingerprint(steps: list[Step], label: str | None, recipe: object) -> str:
    """Hash the data, code and parameters of steps and of all before them, and any other `recipe`.

    Raises `UnknownValue` for what cannot be hashed, unless the user vouches for it with a `label`.
    """
    digest = Digest(vouched=label is not None)
    digest.add((sys.modules["stoker"].__version__, sys.version, torch.get_default_dtype(), label))
    digest.add(recipe)
    for each in (each for step in steps for each in step.walk()):
        digest.add(
            (type(each).__name__, len(each.inputs), repr(each.schema.fields), each.parameters())
        )
        if unknown := each.unknown_parameters():
            digest.note_unknown(unknown)
        if isinstance(each, Stored):
            segments, contents = each.source.segments, each.source.contents()
            if contents is None:
                digest.note_unknown("data that another library reads from elsewhere")
                # One label often serves the training and the validation data.
                rows = np.arange(0, segments.length, segments.length // 4 + 1)
                sample = each.source.read(rows, dict.fromkeys(each.source.fields, LOOSE))
                files = [File(path) for path in segments.paths if path]
                contents = [files, segments.length, list(map(as_array, sample.values()))]
            digest.add((list(map(shown, segments.paths)), list(segments.groups or ()), contents))
    return digest.hash.hexdigest()
