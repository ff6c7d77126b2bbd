import torch
from torch.utils import data

import stoker
from tests.support import same


def assert_as_pytorch(program, atol=0):
    """`program` takes a loader class, and returns what it has seen."""
    seen = []
    for kind in (stoker.DataLoader, data.DataLoader):
        torch.manual_seed(0)
        seen.append(program(kind))
    same(*seen, atol=atol)


def assert_same_epoch(dataset, **options):
    assert_as_pytorch(lambda kind: list(kind(dataset, 5, shuffle=True, **options)))


def is_known(dataset, **options):
    return "is a known dataset" in stoker.DataLoader(dataset, 5, **options).explain()
