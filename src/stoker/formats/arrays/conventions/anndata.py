"""How AnnData keeps sparse matrices, genes and the columns of `obs`, in all its versions.

Since 0.8 a categorical column is a group. In 0.7 it is an array of codes, whose names are under
`__categories`. Before that, `obs` and `var` were arrays of records, with the names under `uns`.
"""

from typing import Any

import numpy as np

from stoker.arrays import Array, ints
from stoker.batch.meaning import NO_MEANING, Dimension, Meaning
from stoker.batch.values import as_array
from stoker.errors import DataError, listing
from stoker.formats.arrays.conventions.node import Node, error_at, items_of, text_of
from stoker.sources.layouts import InMemory, Layout, SparseRows
from stoker.storage import limits

_OLD_INDEXES = ("index", "obs_names", "var_names")
# Which axes of the arrays in each group run over the genes.
_GENE_AXES = {"layers": (1,), "var": (0,), "varm": (0,), "varp": (0, 1)}


def is_anndata(group: Node) -> bool:
    obs = group.get("obs")
    return _encoding(obs) == "dataframe" or bool(_old_columns(obs) and group.get("X"))


def columns_of(frame: Node | None) -> list[str]:
    """Return the columns of `obs` or `var`, without the index."""
    if frame is None or _encoding(frame) != "dataframe":
        return _old_columns(frame)[1:]
    names: list[Any] = _as_text(items_of(frame, "column-order")).tolist()
    if "column-order" not in frame.attributes or not all(isinstance(n, str) for n in names):
        raise _damaged(frame, "its column-order is no list of names")
    return names


def default_fields(root: Node) -> list[str]:
    """Return `X`, if the file has one, and the columns of `obs`."""
    columns = [f"obs/{name}" for name in columns_of(root.get("obs"))]
    if root.get("X") is not None:
        return ["X", *columns]
    if not columns:
        layers = root.get("layers")
        names = [f"layers/{name}" for name in (layers.keys() if layers else ())]
        remedy = f"Name fields, such as: {listing(names)}" if names else "Check the file"
        raise error_at(root, f"it has no X, and obs has no columns. {remedy}.")
    return columns


def element(group: Node, name: str, item: Node | None) -> tuple[Layout, Meaning] | None:
    """Describe `item`, which is at `name` in `group`, if AnnData reads it in a way of its own."""
    if item is None:
        return _old_column(group, name)
    match _encoding(item):
        case "csr_matrix":
            return _sparse_rows(item), NO_MEANING
        case "csc_matrix":
            raise error_at(
                item,
                "this matrix is stored by columns (CSC), so one cell's row is spread over all of "
                "it. Convert it with .tocsr(), as in adata.X = adata.X.tocsr(), and write the file "
                "again.",
            )
        case "categorical":
            codes, names = _vector(item, "codes"), _member(item, "categories")
            return _categorical(item, codes.values(), names, item.attributes.get("ordered"))
        case "nullable-integer" | "nullable-boolean" | "nullable-string-array":
            return _nullable(item), NO_MEANING
    last = item.name.rpartition("/")[2]
    if last == "codes" and item.parent and _encoding(item.parent) == "categorical":
        return element(group, name, item.parent)
    if "categories" in item.attributes and item.parent and _encoding(item.parent) == "dataframe":
        names = _member(item.parent, f"__categories/{last}")
        return _categorical(item, item.values(), names, names.attributes.get("ordered"))
    return None


def dimensions_of(item: Node, axes: int, row_axis: int | None) -> list[Dimension]:
    """Return a dimension for each axis of an array that runs over genes, and else none."""
    *_, above, last = f"/{item.name}".split("/")
    is_main = last in ("X", "raw.X")
    if not (is_main or above in _GENE_AXES) or item.parent is None:
        return []
    root = item.parent if is_main else item.parent.parent
    var = root.get("raw.var" if last == "raw.X" else "var") if root else None
    if (genes := _index(var)) is None:
        return []
    along = {1} if is_main else set(_GENE_AXES[above])
    named = Dimension.of("genes", genes) if along - {row_axis} else Dimension("genes")
    other = Dimension("cells" if along == {1} else None)
    return [named if axis in along else other for axis in range(axes)]


def _index(frame: Node | None) -> Array | None:
    if frame is not None and _encoding(frame) == "dataframe":
        return _values(_member(frame, text_of(frame, "_index") or "_index"))
    columns = _old_columns(frame)
    return _as_text(frame.values()[columns[0]]) if frame and columns else None


def _old_columns(frame: Node | None) -> list[str]:
    names = frame.layout().dtype.names if frame and frame.shape else None
    return list(names) if names and names[0] in _OLD_INDEXES else []


def _old_column(group: Node, name: str) -> tuple[Layout, Meaning] | None:
    frame, _, column = name.partition("/")
    if frame not in ("obs", "var") or column not in _old_columns(records := group.get(frame)):
        return None
    assert records is not None
    values, names = records.values()[column], group.get(f"uns/{column}_categories")
    if names is not None and values.dtype.kind in "iu":
        # As in AnnData, names that are too few belong to a column of the other frame.
        if values.max() < np.prod(names.shape or ()):
            return _categorical(records, values, names, False)
    return InMemory(np.ascontiguousarray(values)), NO_MEANING


def _categorical(item: Node, codes: Array, names: Node, ordered: Any) -> tuple[Layout, Meaning]:
    known = _values(names).reshape(-1).tolist()
    _check_codes(item, codes, len(known))
    return InMemory(ints(codes)), Meaning(names=known, ordered=bool(ordered))


def _check_codes(item: Node, codes: Array, count: int) -> None:
    if not _are_whole(codes, -1, count):
        raise _damaged(item, "a code has no category")


def _sparse_rows(group: Node) -> SparseRows:
    shape = items_of(group, "shape" if "shape" in group.attributes else "h5sparse_shape")
    if len(shape) != 2 or not _are_whole(shape):
        raise _damaged(group, f"its shape is {shape.tolist()!r:.60}")
    rows, width = map(int, shape)
    if not _are_whole(offsets := _vector(group, "indptr").values()):
        raise _damaged(group, "its indptr has values that are no offsets")
    values, columns = _vector(group, "data").layout(), _vector(group, "indices").layout()
    limits.check_shape((rows, width), values.dtype.itemsize, group.path, group.name)
    matrix = SparseRows((rows, width), ints(offsets), values, columns, group.path)
    if not matrix.is_consistent:
        raise error_at(group, "its indptr, indices and data do not fit together. Write it again.")
    if values.dtype.char not in "?bBhHiIlLqQfdFD":
        raise error_at(group, f"SciPy has no sparse {values.dtype}. Write it as float32.")
    return matrix


def _are_whole(values: Array, start: int = 0, stop: int = 1 << 62) -> bool:
    """Whether all are whole numbers in a range. Some programs write those as floats."""
    kind = values.dtype.kind
    if kind not in "iuf" or (kind == "f" and (values != values.round()).any()):
        return False
    return not values.size or start <= values.min().item() <= values.max().item() < stop


def _nullable(group: Node) -> InMemory:
    """Missing values follow the rules for Parquet."""
    import pyarrow as pa

    from stoker.formats.columns import arrow

    values, mask = _values(group), _vector(group, "mask").values()
    if values.shape != mask.shape or mask.dtype.kind not in "biu":
        raise _damaged(group, "its values and its mask do not fit together")
    with arrow.reporting_damage(group.path):
        column = pa.array(values, mask=mask.astype(bool))
    field = arrow.seen(column).field()
    return InMemory(as_array(arrow.values_of(column, field)), field)


def _values(item: Node) -> Array:
    """Read an array, or a group that stands for one."""
    if _encoding(item) == "categorical":
        names, codes = _values(_member(item, "categories")), _vector(item, "codes").values()
        _check_codes(item, codes, len(names := names.reshape(-1)))
        return names[ints(codes)]
    return _as_text((_vector(item, "values") if item.shape is None else item).values())


def _as_text(array: Array) -> Array:
    """Decode bytes, and leave all else as it is."""
    if array.dtype.kind not in "SO":
        return array
    items = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.flat]
    return np.array(items, object).reshape(array.shape)


def _member(group: Node, name: str) -> Node:
    if (member := group.get(name)) is None:
        raise _damaged(group, f"it lacks {name!r}")
    return member


def _vector(group: Node, name: str) -> Node:
    if len((member := _member(group, name)).shape or ()) != 1:
        raise _damaged(group, f"its {name!r} is no array with one axis")
    return member


def _damaged(item: Node, problem: str) -> DataError:
    return error_at(item, f"{problem}. The file is damaged: write it again.")


def _encoding(item: Node | None) -> str | None:
    if item is None or item.shape is not None:
        return None
    old = text_of(item, "h5sparse_format")
    return f"{old}_matrix" if old else text_of(item, "encoding-type")
