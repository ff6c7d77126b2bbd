"""Draws from keys are independent, and shared by the fields of a row."""

import numpy as np
import scipy.stats
import torch
from torchvision.transforms import v2

import stoker
from stoker.batch import keys
from stoker.media.image.draws import Draws
from tests.support import same


def test_successive_draws_and_branches_are_independent():
    draws = Draws.from_keys(keys.derive(np.uint64(0), np.arange(8000)))
    digits = [draws.below(3), draws.branch().below(3), draws.below(3), draws.below(3)]
    counts = np.bincount(np.dot([27, 9, 3, 1], digits), minlength=81)
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


def test_fields_of_other_shapes_get_the_same_flip_after_a_crop():
    """The crop takes more attempts to fit the one than the other."""
    fields = {
        name: np.broadcast_to(np.arange(width, dtype="f4"), (200, 1, height, width)).copy()
        for name, (height, width) in {"square": (40, 40), "wide": (12, 90)}.items()
    }
    transform = v2.Compose([v2.RandomResizedCrop(4), v2.RandomHorizontalFlip()])
    [batch] = stoker.DataLoader(stoker.open(fields).transform(list(fields), transform), 200, seed=0)
    square, wide = (batch[name][:, 0, 0, 0] > batch[name][:, 0, 0, -1] for name in fields)
    same(square, wide)
    assert 70 < torch.count_nonzero(square) < 130
