"""The fuzzer covers every format, tells of each kind of fault, and finds none in a short run."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

if sys.platform != "linux":
    pytest.skip("uses Linux's limits and signals", allow_module_level=True)

import stoker
from stoker.formats import registry
from tests.damage import trials
from tests.damage.seeds import SEEDS
from tests.support import ROOT


def test_each_format_has_a_seed():
    stoker.open({"x": [1]})  # by now the media are registered
    named = {seed.options.get("format") for seed in SEEDS.values()}
    told = {form.name for name in SEEDS if (form := registry.by_extension(name))}
    assert registry.FORMATS.keys() - named - told == {"raw"}  # which dtype= selects


def test_the_sandbox_outlives_what_it_runs(monkeypatch):
    monkeypatch.setattr(trials, "SECONDS", 2)
    cases = {
        "exit -6": os.abort,
        "hang": lambda: time.sleep(60),
        "MemoryError": lambda: np.empty(2 * trials.ADDRESS_SPACE, "u1"),
        "DataError": lambda: stoker.open({}),  # it names no file
    }
    with trials.Sandbox(lambda name: [cases[name]]) as sandbox:
        for name in cases:
            assert name in sandbox.run(name).fault


@pytest.mark.slow
def test_a_quick_slice_of_fuzzing(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "tests/fuzz.py", tmp_path, "--rounds", "8"],
        capture_output=True,
        text=True,
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")},
    )
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    assert int(done.stdout.split()[0]) > 250
