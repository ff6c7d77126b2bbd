"""Notes the steps of a lifted batch, and estimates from them what lifting saves.

Steps are counted and never timed, so that whether a batch is lifted does not depend on the
machine's load. Prices are rough microseconds, and err in favour of the user's own code.
"""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Price:
    """What a lifted step takes for a batch, and what it saves on each row, which can be negative.

    `in_bulk` is what `explain()` calls the step.
    """

    per_batch: float
    saved_per_row: float
    in_bulk: str = ""


ROW_BY_ROW = Price(8, -0.3)
ROW_BY_ROW_ON_ARRAYS = Price(12, -2.5)  # a stack is taken apart, and each row is inspected
ONCE_FOR_ALL_ROWS = Price(4, 0.1)
NUMBER_ARITHMETIC = Price(10, 0.05)
ARRAY_OPERATION = Price(20, 1.5)
NUMBERS_OF_ARRAY = Price(25, 0.2, "rows of an array")
ROWS_OF_ARRAY = Price(25, 1.2, "rows of an array")
CELLS_OF_FRAME = Price(80, 4, "rows of a frame")
ROWS_OF_FRAME = Price(300, 30, "rows of a frame")
HDF5_FILE = Price(150, 150)
HDF5_LOOKUP = Price(30, 30)
NUMPY_FILES = Price(200, 60, "saved arrays")
TORCH_FILES = Price(200, 200, "saved arrays")
IMAGES = Price(50, 20, "images")
TRANSFORMS = Price(400, 50, "transforms")


def price_of_hdf5_rows(size: int, is_compressed: bool) -> Price:
    """Return the price of reading rows of `size` bytes."""
    return Price(100, (100 if is_compressed else 12) + size / 5000, "rows of HDF5")


def price_of_image_files(size: int) -> Price:
    """Return the price of opening images whose files have about `size` bytes."""
    return Price(300, 80 + size / 50, "images")


@dataclass
class Trace:
    """The sum of a batch's steps.

    `layouts` holds what decides how the user's results lie in memory, such as an array's strides.
    It is only compared with that of other batches.
    """

    per_batch: float = 30.0
    saved_per_row: float = 0.0
    in_bulk: set[str] = field(default_factory=set)
    layouts: list[object] = field(default_factory=list)

    def add(self, price: Price, layout: object = None) -> None:
        self.per_batch += price.per_batch
        self.saved_per_row += price.saved_per_row
        self.layouts.append(layout)
        if price.in_bulk:
            self.in_bulk.add(price.in_bulk)

    def rows_to_save(self, microseconds: float) -> float:
        """Return how many rows it takes to save so much, which is infinite if nothing is saved."""
        return microseconds / self.saved_per_row if self.saved_per_row > 0 else math.inf

    @property
    def opens_images(self) -> bool:
        return IMAGES.in_bulk in self.in_bulk

    @property
    def least_batch_size(self) -> float:
        return self.rows_to_save(self.per_batch)
