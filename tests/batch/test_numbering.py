"""Categories, wherever files, tables or streams are joined."""

import pickle

import datasets
import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.batch.helpers import WAYS, times, write_all
from tests.support import same

pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr|[cC]onsolidated)")


def kinds(*names, **options):
    return stoker.open(
        pd.DataFrame({"kind": pd.Categorical(names, **options), "n": range(len(names))})
    )


def names_of(table, field="kind"):
    names = [*table.fields[field].names, None]
    return [names[int(code)] for code in np.ravel(table[field][:])]


@given(st.lists(st.lists(st.sampled_from([*"abcd", None]), min_size=1), min_size=1, max_size=4))
def test_one_name_has_one_code(lists):
    tables = [kinds(*names, categories=sorted(set(names) - {None})[::-1]) for names in lists]
    table = stoker.concat(tables)
    assert names_of(table) == [name for names in lists for name in names]
    same(table["kind"][: len(lists[0])], tables[0]["kind"][:])
    mixed = stoker.mix(tables, [1] * len(tables)).select(["kind", "n", "_source"])
    assert names_of(mixed) == [lists[row["_source"]][row["n"]] for row in mixed]


@pytest.mark.parametrize(
    "step",
    [
        lambda table: table.cast({"kind": "i1"}),
        lambda table: table.cast({"kind": "f4"}),
        lambda table: table.select({"other": "kind"}).select({"kind": "other"}),
        lambda table: table.filter(lambda row: True).cache(),
        lambda table: table.window({"kind": [0]}),
        lambda table: table.join({"more": [1, 2]}),
        lambda table: pickle.loads(pickle.dumps(table)),
    ],
)
def test_categories_survive_steps(step):
    table = stoker.concat([step(kinds("cat", "dog")), step(kinds("dog", "eel"))])
    assert names_of(table) == ["cat", "dog", "dog", "eel"]
    assert table.lookup("kind", ["eel", "dog", "cat"])["kind"][:].ravel().tolist() == [2, 1, 1, 0]


@pytest.mark.parametrize(
    "step",
    [
        lambda table: table.map(dict),
        lambda table: table.map(dict, batched=True),
        lambda table: table.map(lambda row: {"label": row["kind"]}),
        lambda table: table.stack("codes", ["kind"]),
    ],
)
def test_codes_that_cannot_be_renumbered_are_refused(step):
    tables = [kinds("cat", "dog"), kinds("dog", "eel")]
    with pytest.raises(stoker.DataError, match="categories.*(before .map|.stack afterwards)"):
        stoker.concat(map(step, tables))
    looked_up = (table.lookup("kind", ["cat", "dog", "eel"]) for table in tables)
    for table in (step(stoker.concat(tables)), stoker.concat(map(step, looked_up))):
        [name] = table.fields.keys() - {"n"}
        assert table[name][:].ravel().tolist() == [0, 1, 1, 2]


def test_what_a_map_computes_from_codes_has_no_names():
    is_dog = kinds("cat", "dog").map(lambda row: {"y": int(row["kind"] == 1)})
    assert is_dog.fields["y"].names is None
    merged = kinds("cat", "dog", "eel").map(lambda row: {"kind": min(row["kind"], 1)})
    assert merged.fields["kind"].names is None


def test_streams_share_their_categories_in_a_mixture(tmp_path):
    streams = []
    for number, names in enumerate((["cat", "dog"], ["eel", "cat"])):
        features = {"kind": datasets.ClassLabel(names=names), "text": datasets.Value("string")}
        rows = datasets.Dataset.from_dict(
            {"kind": [0, 1], "text": names}, datasets.Features(features)
        )
        rows.to_parquet(path := tmp_path / f"{number}.parquet")
        streams.append(stoker.stream(path).shuffle(2))
    mixed = stoker.mix(streams, [1, 1])
    names = mixed.fields["kind"].names
    assert names == ["cat", "dog", "eel"]
    assert sorted((names[row["kind"]], row["text"]) for row in mixed) == [
        (name, name) for name in ("cat", "cat", "dog", "eel")
    ]


def test_packed_documents_keep_their_categories():
    tags = [datasets.Features({"tags": [datasets.ClassLabel(names=list(n))]}) for n in ("ab", "ba")]
    tables = (stoker.open(datasets.Dataset.from_dict({"tags": [[0, 1]]}, each)) for each in tags)
    table = stoker.concat(each.pack("tags", 3, value=-100) for each in tables)
    assert table["tags"][:].tolist() == [[0, 1, -100], [1, 0, -100]]


def test_a_table_that_says_nothing_takes_on_the_meaning(tmp_path):
    [path] = write_all(tmp_path, [times([1], "days since 2020-01-01")])
    table = stoker.concat([stoker.open({"time": [0]}), stoker.open(path)])
    assert table.fields["time"].units == "days since 2020-01-01"


def test_codes_are_not_chained_to_plain_numbers():
    with pytest.raises(stoker.DataError, match="table 1 has plain int64.*lookup"):
        stoker.concat([kinds("cat"), stoker.open({"kind": [0], "n": [0]})])


def test_chaining_in_a_loop_does_not_nest():
    table = kinds("0")
    for number in range(1, 400):
        table = stoker.concat([table, kinds(str(number))])
    assert names_of(table) == list(map(str, range(400)))
    assert max(len(list(step.walk())) for step in table._step.inputs) <= 2


@pytest.mark.parametrize("way", WAYS)
def test_enumerated_types_and_flags_are_categories(tmp_path, way):
    for number, codes in enumerate(({"sea": 1, "ice": 2}, {"ice": 1, "land": 4})):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("enum", data=[*codes.values()], dtype=h5py.enum_dtype(codes, "u1"))
            file["enum"].attrs["_FillValue"] = 9
            file["flag"] = [*codes.values()]
            file["flag"].attrs.update(flag_values=[*codes.values()], flag_meanings=" ".join(codes))
    table = way(sorted(tmp_path.iterdir()), ["enum", "flag"], unpack=True)
    assert names_of(table, "enum") == names_of(table, "flag") == ["sea", "ice", "ice", "land"]
    assert table["enum"][:2].tolist() == [1, 2]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", ["u1", "u2", "i1", "f4"])
def test_a_mark_for_no_data_stays_when_flags_are_renumbered(tmp_path, way, dtype):
    for name, meanings in {"a": "sea land", "b": "land sea"}.items():
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["cover"] = np.array([0, 1, 100], dtype)
            file["cover"].attrs.update(flag_values=[0, 1], flag_meanings=meanings)
    table = way(sorted(tmp_path.iterdir()), "cover")
    same(codes := table["cover"][:], np.array([0, 1, 100, 1, 0, 100], dtype))
    assert table.fields["cover"].places_in_names(codes).tolist() == [0, 1, -1, 1, 0, -1]
