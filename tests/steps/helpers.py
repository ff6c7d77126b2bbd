"""Kinds of workers, steps to put first, and a count of reads."""

import numpy as np

from stoker.steps.stored import Stored

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "worker_method": "thread"}]


def count_reads(monkeypatch):
    reads, read = [], Stored.read
    monkeypatch.setattr(Stored, "read", lambda s, r: reads.append(set(r.wanted)) or read(s, r))
    return reads


BEFORE = [
    lambda t: t,
    lambda t: t.map(dict),
    lambda t: t.cache(),
    lambda t: t.select({"x": ("x", np.s_[::-1]), "y": "y"}).select(
        {"x": ("x", np.s_[::-1]), "y": "y"}
    ),
]
