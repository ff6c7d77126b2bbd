"""Fields that no file stores, and that have one value for each file, such as partition keys."""

from dataclasses import dataclass, field

from stoker.batch.field import Field
from stoker.batch.values import Batch


@dataclass(frozen=True, eq=False)
class FileFields:
    """Row `i` of `values` belongs to file `i`. The `hidden` ones are not shown until selected."""

    fields: dict[str, Field] = field(default_factory=dict)
    values: Batch = field(default_factory=dict)
    hidden: frozenset[str] = frozenset()
