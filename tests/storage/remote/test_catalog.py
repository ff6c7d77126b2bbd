"""Each table reaches the endpoint that it was opened with."""

import gc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from tests.storage.remote.helpers import levels
from tests.support import ids


@pytest.mark.parametrize(
    ("name", "field"), [("a.npy", "data"), ("*.pt", "x"), ("a.bmp", "image"), ("a.csv", "x")]
)
def test_buckets_of_one_name_stay_apart(twins, name, field):
    one, two = (stoker.open(f"s3://same/{name}", storage_options=s.options) for s in twins)
    count, mixed = len(one), stoker.mix([one, two], [1, 1])
    joined = one.select([field]).join(two.select({"other": field}))
    chained, cached = stoker.concat([one, two]), [t.cache(disk=True) for t in (one, two)]
    del one, two
    gc.collect()
    assert levels(chained, field) == sorted(levels(mixed, field)) == [1] * count + [2] * count
    assert (levels(joined, field), levels(joined, "other")) == ([1] * count, [2] * count)
    assert [levels(table, field) for table in cached] == [[1] * count, [2] * count]
    assert chained["_file"][0] == f"s3://same/{name.replace('*', 'a')}"


@pytest.mark.parametrize("call", [stoker.open, stoker.stream])
@pytest.mark.parametrize(("field", "root"), [("url", None), ("name", "s3://same")])
def test_rows_are_decoded_from_their_own_tables_endpoint(twins, call, field, root):
    both = [call("s3://same/a.csv", storage_options=each.options) for each in twins]
    decoded = [each.decode(field, root=root) for each in both]
    assert [levels(each, field) for each in decoded] == [[1], [2]]
    assert set(levels(stoker.mix(decoded, [1, 1], rows=8), field)) == {1, 2}
    assert ids(stoker.DataLoader(both[0].select(["_file"])), "_file") == ["s3://same/a.csv"]
    mixed = stoker.mix(both, [1, 1], rows=2)
    with pytest.raises(stoker.DataError, match="different storage_options.*on each before"):
        mixed.decode(field, root=root)
    assert levels(mixed.decode(field, root=root, storage_options=twins[1].options), field) == [2, 2]


@pytest.mark.parametrize("call", [stoker.open, stoker.stream])
def test_declared_images_are_read_from_their_own_tables_endpoint(twins, call):
    features = datasets.Features({"url": datasets.Image()}).arrow_schema
    rows = pa.table({"url": [{"bytes": None, "path": "s3://same/a.bmp"}]}, features)
    for each in twins:
        pq.write_table(rows, each.folder / "a.parquet")
    both = [call("s3://same/a.parquet", storage_options=each.options) for each in twins]
    assert [levels(each) for each in both] == [[1], [2]]


def test_a_joined_field_keeps_its_own_endpoint(twins):
    one, two = (stoker.open("s3://same/a.csv", storage_options=s.options) for s in twins)
    joined = one.select(["url"]).join(two.select({"other": "url"}))
    for table in (joined.decode("url").decode("other"), joined.decode(["url", "other"])):
        assert (levels(table), levels(table, "other")) == ([1], [2])


def test_a_table_keeps_the_endpoint_that_the_environment_gave_it(twins, monkeypatch):
    (
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy"),
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "x"),
    )
    both = []
    for each in twins:
        monkeypatch.setenv("AWS_ENDPOINT_URL", each.options["endpoint_url"])
        both.append(stoker.stream("s3://same/a.csv"))
    assert [levels(each.decode("url")) for each in both] == [[1], [2]]
