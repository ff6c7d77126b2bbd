"""The key of a cache on disk: a hash of all that the values of a step depend on."""

import sys

import numpy as np
import torch

from stoker.batch.box import LOOSE
from stoker.batch.values import as_array
from stoker.errors import shown
from stoker.query.step import Step
from stoker.steps.stored import Stored
from stoker.storage.files import File
from stoker.usercode.digest import Digest


def fingerprint(step: Step, label: str | None) -> str:
    """Return a hash of a step's data, code and parameters, and of those of all steps before it.

    Raises `UnknownValue` for what cannot be hashed, unless the user vouches for it with a `label`.
    """
    digest = Digest(vouched=label is not None)
    digest.add((sys.modules["stoker"].__version__, sys.version, torch.get_default_dtype(), label))
    for each in step.walk():
        digest.add(
            (type(each).__name__, len(each.inputs), repr(each.schema.fields), each.parameters())
        )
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
