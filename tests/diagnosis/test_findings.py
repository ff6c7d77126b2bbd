"""Findings about calls whose results are kept, and about time with no known cause.

Profiles are made of written stacks, and lines are timed by a clock that the dataset moves.
"""

import inspect
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from torch.utils import data
from torch.utils.data._utils.fetch import _MapDatasetFetcher

import stoker
from stoker.diagnosis import doctor, findings, line_times, profiling, remedies, timing, trials
from stoker.diagnosis.anatomy import Anatomy, hottest_lines
from stoker.diagnosis.calls import Calls, Read
from stoker.diagnosis.comparing import Comparison
from stoker.diagnosis.report import Report
from stoker.diagnosis.time_budget import TimeBudget
from stoker.diagnosis.timing import Timing
from stoker.diagnosis.user_lines import Line


def frame(function):
    if not (code := getattr(inspect.unwrap(function), "__code__", None)):
        return f"{function.__name__}\0<built-in>\0" + "0"
    return f"{code.co_name}\0{code.co_filename}\0{code.co_firstlineno}"


def spent_in(function, caller="__getitem__", calls=None):
    """An anatomy in which line 7 of the user's calls `function` for 90% of the time."""
    outer = [frame(timing.timed), frame(_MapDatasetFetcher.fetch)]
    users = f"{caller}\0{__file__}\0" + "1\1l"
    records = [([*outer, users + "7", frame(function)], 9), ([*outer, users + "8"], 1)]
    return Anatomy(Timing(), profiling.summary(records, "pad"), calls or Calls(rows=8))


def found_in(anatomy, dataset=range(9)):
    return list(findings.from_anatomy(data.DataLoader(dataset), anatomy))


@pytest.mark.parametrize(
    ("module", "name", "code"),
    [
        ("numpy", "loadtxt", "per-sample-load"),
        ("cv2", "imread", "per-sample-load"),
        ("soundfile", "read", "per-sample-load"),
        ("nibabel", "Nifti1Image.get_fdata", "per-sample-load"),
        ("transformers", "PreTrainedTokenizerBase.__call__", "per-sample-tokenizing"),
    ],
)
def test_a_call_that_can_be_kept_gets_the_changed_import_and_its_epochs(module, name, code):
    function = pytest.importorskip(module)
    for part in name.split("."):
        function = getattr(function, part)
    [found] = found_in(spent_in(function))
    assert (found.code, found.file, found.line, found.gains_later) == (code, __file__, 7, True)
    assert "90%" in found.evidence and "from the third" in found.evidence
    assert found.remedy == remedies.changed_import(data.DataLoader(range(9)))


def test_no_later_gain_is_promised_where_nothing_is_kept():
    class Batched(list):
        def __getitems__(self, indices):
            return indices

    assert found_in(spent_in(np.loadtxt, caller="pad")) == []
    [found] = found_in(spent_in(np.loadtxt), data.Subset(Batched([1]), [0]))
    assert not found.gains_later and "third" not in found.evidence


@pytest.mark.parametrize("opened", [0, 8])
def test_reads_of_h5py_are_kept_only_if_each_row_opens_its_file(opened):
    calls = Calls(8, Counter({"a.h5": opened}), {("a.h5", "x"): Read(None, 9, calls=8)})
    [found] = found_in(spent_in(pytest.importorskip("h5py").Dataset.__getitem__, calls=calls))
    assert (found.code, found.gains_later) == ("h5py-row-reads", bool(opened))


def test_a_slower_first_epoch_does_not_condemn_a_remedy_that_keeps():
    [found] = found_in(spent_in(np.loadtxt))
    other = findings.finding("per-sample-transform", None, "transforms", found.remedy)
    trial = trials._Trial(Comparison("identical", "all"), Timing(rows=9, seconds=1, epochs=1))
    both = [trials._with_gain(x, trial, Timing(rows=10, seconds=1), "now") for x in (found, other)]
    assert "before the third epoch" in both[0].measured
    assert "not worth pasting" not in str(Report(findings=both))
    assert "not worth pasting" in str(Report(findings=both[1:]))


def test_arithmetic_is_charged_to_its_own_line(monkeypatch):
    class Clock:
        now = 0

        def __iadd__(self, seconds):
            Clock.now += seconds
            return self

    class Rows(list):
        def __getitem__(self, index):
            clock = Clock()
            clock += 3
            clock += 1
            return abs(index)

    monkeypatch.setattr(line_times, "time", SimpleNamespace(perf_counter=lambda: Clock.now))
    # As a library's, its time goes to the line that uses it.
    Clock.__iadd__.__code__ = Clock.__iadd__.__code__.replace(co_filename=np.__file__)
    first = Rows.__getitem__.__code__.co_firstlineno
    assert hottest_lines(data.DataLoader(Rows(range(4))), 60) == [
        (Line(__file__, first + 2), 0.75),
        (Line(__file__, first + 3), 0.25),
    ]


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ({"ceiling": 3.0}, True),
        ({"trials": {"as it is": 100, "2 workers": 130}}, True),
        ({"hottest": [(Line("a.py", 1), 0.9)]}, True),
        ({"hottest": [(Line("a.py", 1), 0.05)], "trials": {"as it is": 100}}, False),
    ],
)
def test_what_counts_as_headroom(shown, expected):
    assert doctor._shows_headroom(Report(rows_per_second=100, **shown)) == expected


@pytest.mark.parametrize(
    ("anatomy", "expected"),
    [
        (spent_in(sum), "test_findings.py:7 (90%), test_findings.py:8 (10%)"),
        (
            Anatomy(Timing(1, 1, 1), profiling.Profile({"collate": 1}, Counter(), {}, []), Calls()),
            "collate (100%)",
        ),
        (None, "no profile"),
    ],
)
def test_headroom_never_ends_in_no_findings(monkeypatch, anatomy, expected):
    monkeypatch.setattr(TimeBudget, "attempt", lambda *_: Timing(1, 1, 1, total_batches=1))
    monkeypatch.setattr(doctor, "_anatomy", lambda _: anatomy)
    monkeypatch.setattr(trials, "other_workers", lambda _: [])
    report = doctor.examine(data.DataLoader(range(9)), 0.5, 1, None)
    [found] = report.findings
    assert found.code == "unexplained-time" and expected in found.evidence
    assert report.ceiling == 3 and "No findings" not in str(report)


def test_stokers_loader_is_sent_to_explain():
    found = findings.unexplained_time(stoker.DataLoader(range(9)), [(Line("a.py", 1), 0.9)], {})
    assert "loader.explain()" in found.remedy
