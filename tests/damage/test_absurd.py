"""Input that is well formed but absurd is refused, within caps on memory and time."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

if sys.platform != "linux":
    pytest.skip("uses Linux's limits and signals", allow_module_level=True)

import stoker
from tests.damage.absurd import CASES
from tests.damage.seeds import SEEDS, copy
from tests.damage.trials import Sandbox, outcome_of, reads


def attempts_for(good, name):
    copy(good, bad := Path(tempfile.mkdtemp(dir=good.parent)) / good.name)
    CASES[name][1](bad)
    return reads(f"{bad}{SEEDS[good.name].inside}", **SEEDS[good.name].options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", dict.fromkeys(kind for kind, _ in CASES.values()))
def test_absurd_input_is_refused(tmp_path, kind):
    stoker.configure(memory="8MB")  # a loader reads ahead as far as its budget allows
    SEEDS[kind].write(good := tmp_path / kind)
    assert not outcome_of(reads(f"{good}{SEEDS[kind].inside}", **SEEDS[kind].options)).fault
    with Sandbox(partial(attempts_for, good)) as sandbox:
        for name in (name for name in CASES if CASES[name][0] == kind):
            refusal, fault, detail = sandbox.run(name)
            assert refusal and kind in refusal, f"{name}: {fault or refusal}\n{detail}"
