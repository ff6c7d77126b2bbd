"""States that are saved after each batch resume on the rows that follow."""

import pytest
from torch.utils import data

import stoker
from tests.support import ids


class Rewinding(data.IterableDataset):
    def __init__(self, length):
        self.length, self.done = length, 0

    def __iter__(self):
        while self.done < self.length:
            self.done += 1
            yield {"i": self.done - 1}
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.parametrize("length", [8, 10])
def test_an_iterable_dataset_that_rewinds_itself_repeats_no_epoch(length):
    first, seen = stoker.DataLoader(Rewinding(length), 4), []
    for batch in first:
        seen += ids([batch])
        second = stoker.DataLoader(Rewinding(length), 4)
        second.load_state_dict(state := first.state_dict())
        rest = [row for _ in range(state["epoch"], 2) for row in ids(second)]
        assert seen + rest == 2 * list(range(length))
