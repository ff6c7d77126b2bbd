"""A store belongs to its table, and its secrets go nowhere else."""

import copy
import gc
import json
import os
import pickle
import sys
import traceback

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from PIL import Image

import stoker
from stoker.cli.main import main
from tests import servers
from tests.support import ids, run_script

TOKEN = {"headers": {"Authorization": "Bearer hidden-token", "X-Api-Key": "hidden-key"}}


@pytest.fixture
def twins(tmp_path):
    """Two servers whose bucket has one name. Their files differ, in nothing but their values."""
    with servers.Server(tmp_path / "1") as one, servers.Server(tmp_path / "2") as two:
        for number, each in enumerate((one, two), 1):
            each.folder.mkdir()
            np.save(each.folder / "a.npy", np.full(4, number))
            torch.save({"x": number}, each.folder / "a.pt")
            Image.new("RGB", (2, 2), (number,) * 3).save(each.folder / "a.bmp")
            (each.folder / "a.csv").write_text(f"x,url,name\n{number},s3://same/a.bmp,a.bmp\n")
            for path in each.folder.iterdir():
                os.utime(path, (1e9, 1e9))
        yield one, two


def levels(source, field="url", **options):
    loader = stoker.DataLoader(source, 1, **options)
    return [int(batch[field].flatten()[0]) for batch in loader]


def tokens(server):
    return {request.headers["Authorization"] for request in server.requests}


def listed(folder, *urls):
    (path := folder / f"{len(list(folder.iterdir()))}.csv").write_text(
        "url,n\n" + "".join(f"{url},1\n" for url in urls)
    )
    return path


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


def test_paths_that_are_joined_to_a_table_in_a_bucket_get_its_options(twins):
    table, paths = (
        stoker.open("s3://same/a.pt", storage_options=twins[1].options),
        {"url": ["a.bmp"]},
    )
    for joined in (table.join(paths), stoker.open(paths).join(table)):
        assert levels(joined.decode("url", root="s3://same")) == [2]


@pytest.mark.parametrize("call", [stoker.open, stoker.stream])
def test_a_token_for_local_data_stays_with_its_rows(twins, tmp_path, call):
    ours, theirs = twins
    private = call(listed(tmp_path, f"{ours.web}/a.bmp"), storage_options=TOKEN)
    public = call(listed(tmp_path, f"{theirs.web}/a.bmp"))
    assert set(levels(stoker.mix([private, public], [1, 1], rows=4).decode("url"))) == {1, 2}
    assert levels(private.decode("url")) + levels(public.decode("url")) == [1, 2]
    assert (tokens(ours), tokens(theirs)) == ({"Bearer hidden-token"}, {None})


def test_a_token_for_a_host_does_not_follow_the_rows_of_its_file(twins):
    ours, theirs = twins
    path = listed(ours.folder, f"{ours.web}/a.bmp", f"{theirs.web}/a.bmp")
    table = stoker.open(f"{ours.web}/{path.name}", storage_options=TOKEN)
    assert levels(table.decode("url")) == [1, 2]
    assert (tokens(ours), tokens(theirs)) == ({"Bearer hidden-token"}, {None})


def test_rows_of_several_hosts_get_a_token_only_by_root(twins, tmp_path):
    ours, theirs = twins
    path = listed(tmp_path, f"{ours.web}/a.bmp", f"{theirs.web}/a.bmp")
    with pytest.raises(ValueError, match="several stores.*root="):
        stoker.open(path, storage_options=TOKEN).decode("url")
    assert not ours.requests + theirs.requests
    assert levels(stoker.open(path).decode("url", root=ours.web, storage_options=TOKEN)) == [1, 2]
    assert (tokens(ours), tokens(theirs)) == ({"Bearer hidden-token"}, {None})
    plain = {"headers": {"User-Agent": "mine"}}
    assert levels(stoker.open(path, storage_options=plain).decode("url")) == [1, 2]
    assert [each.requests[-1].headers["User-Agent"] for each in twins] == ["mine", "mine"]


def test_keys_are_for_the_buckets_among_urls_of_several_kinds(twins, tmp_path):
    bucket, site = twins
    table = stoker.open(["s3://same/a.bmp", f"{site.web}/a.bmp"], storage_options=bucket.options)
    path = listed(tmp_path, "s3://same/a.bmp", f"{site.web}/a.bmp")
    assert levels(table, "image") == [1, 2]
    assert levels(stoker.open(path, storage_options=bucket.options).decode("url")) == [1, 2]
    assert tokens(site) == {None}


@pytest.mark.parametrize("user", ["", "me:hidden-word@"])
def test_a_redirect_takes_no_secret_to_another_host(twins, user):
    ours, theirs = twins
    ours.fault = lambda _: (302, b"", {"Location": f"{theirs.web}/a.npy?own=1"})
    url = ours.web.replace("//", f"//{user}") + "/a.npy?sig=hidden-sign"
    assert levels(stoker.open(url, storage_options=TOKEN), "data") == [2] * 4
    assert {request.path for request in theirs.requests} == {"/files/a.npy?own=1"}
    assert tokens(theirs) == {None} and "hidden" not in str(
        [str(r.headers) for r in theirs.requests]
    )


def test_a_redirect_within_the_host_keeps_the_token(twins):
    ours, _ = twins
    ours.fault = lambda r: (307, b"", {"Location": "a.npy"}) if r.key == "moved.npy" else None
    assert levels(stoker.open(f"{ours.web}/moved.npy", storage_options=TOKEN), "data") == [1] * 4
    assert tokens(ours) == {"Bearer hidden-token"}


@pytest.mark.parametrize("options", [{}, {"anon": True}], ids=["keys", "anon"])
def test_the_environments_token_does_not_go_with_other_keys(twins, monkeypatch, options):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "hidden-for-amazon")
    table = stoker.open("s3://same/a.npy", storage_options=twins[0].options | options)
    assert levels(table, "data") == [1] * 4
    assert "hidden" not in str([str(request.headers) for request in twins[0].requests])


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


def lines(path):
    with open(path) as file:
        yield {"x": int(file.readlines()[1][0])}


def with_secrets(bucket, site):
    """Returns sources that need a secret, each with the field that shows where it was read."""
    keys = bucket.options | {"token": "hidden-session"}
    bucket.fault = lambda r: None if r.headers["x-amz-security-token"] == "hidden-session" else 403
    site.fault = lambda r: None if "hidden" in f"{r.path}{r.headers}" else 403
    rows = stoker.open({"url": ["a.bmp"]})
    return [
        (stoker.open("s3://same/a.npy", storage_options=keys).subset([0]), "data"),
        (stoker.open("s3://same/a.csv", storage_options=keys).decode("url"), "url"),
        (stoker.stream("s3://same/a.csv", storage_options=keys, reader=lines), "x"),
        (stoker.open(f"{site.web}/a.pt", storage_options=TOKEN), "x"),
        (stoker.stream(f"{site.web}/a.csv?sig=hidden-sign"), "x"),
        (rows.decode("url", root=f"{site.web}?sig=hidden-sign"), "url"),
    ]


def test_no_dump_holds_a_secret(twins, monkeypatch):
    for name in ("AWS_SECRET_ACCESS_KEY", "GOOGLE_API_KEY", "AZURE_OPENAI_API_KEY"):
        monkeypatch.setenv(name, "hidden-variable")
    found = []
    for source, field in with_secrets(*twins):
        found += levels(source, field)
        loader = stoker.DataLoader(source, seed=0)
        dumps = [pickle.dumps(source), pickle.dumps(copy.deepcopy(source)), pickle.dumps(loader)]
        dumps += [yaml.dump(source), repr(source), loader.explain(), loader.state_dict()]
        assert not any(word in repr(dumps) for word in ("hidden-", *servers.KEYS.values()))
        assert levels(pickle.loads(dumps[0]), field) == found[-1:]
    assert found == [1, 1, 1, 2, 2, 2]
    files = [p for p in stoker.runtime.settings.cache_dir().rglob("*") if p.is_file()]
    assert files and not [path for path in files if b"hidden-" in path.read_bytes()]


@pytest.mark.parametrize(
    "context",
    ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.slow)],
)
def test_a_worker_that_starts_gets_its_tables_keys(twins, context):
    if context not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"there is no {context} here")
    stoker.configure(disk=0)
    sources = [source.select({"x": field}) for source, field in with_secrets(*twins)]
    tables = [each.map(first_value) for each in sources if isinstance(each, stoker.Table)]
    workers = {"num_workers": 1, "multiprocessing_context": context}
    assert levels(stoker.concat(tables), "x", **workers) == [1, 1, 2, 2]
    assert levels(sources[2], "x", **workers) == [1]


def first_value(row):
    return {"x": int(np.ravel(row["x"])[0])}


def test_a_pickle_is_read_elsewhere_with_that_processs_keys(twins, tmp_path):
    bucket, site = twins
    stoker.configure(disk=0)
    tables = [stoker.open("s3://same/a.npy", storage_options=bucket.options)]
    tables += [stoker.open(f"{site.web}/a.npy"), stoker.open(f"{site.web}/a.npy?sig=hidden")]
    (tmp_path / "tables").write_bytes(pickle.dumps(tables))
    code = f"""
import pickle, stoker
for table in pickle.load(open({str(tmp_path / "tables")!r}, "rb")):
    try:
        print(table[0]["data"])
    except stoker.DataError as error:
        print(error)
"""
    env = {"AWS_ACCESS_KEY_ID": "other-key", "AWS_SECRET_ACCESS_KEY": "other"}
    done = run_script(tmp_path, code, env=env)
    one, two, refusal = getattr(done, "stdout", done).splitlines()
    assert (one, two) == ("1", "2") and "Call stoker.open again" in refusal
    assert "other-key" in bucket.requests[-1].headers["Authorization"]


def test_the_commands_show_no_secret_and_no_tag(twins, capsys):
    url = twins[0].web.replace("//", "//me:hidden-word@") + "/a.csv?sig=hidden-sign"
    twins[0].fault = lambda request: None if "hidden-sign" in request.path else 403
    stoker.open(url).cache(disk=True)[:]
    for command in (["info", url], ["info", url, "--json"], ["cache", "--json"], ["bench", url]):
        assert main(command) == 0
    assert main(["info", url.replace("a.csv", "b.csv")]) != 0
    shown = "".join(capsys.readouterr())
    assert "hidden" not in shown and "::" not in shown


def test_notices_and_errors_about_images_show_no_secret(twins, tmp_path, caplog):
    server = twins[0]
    Image.new("RGBA", (2, 2), (1, 1, 1, 9)).save(server.folder / "clear.png")
    (server.folder / "bad.png").write_bytes(b"no image")
    root = server.web.replace("//", "//me:hidden-word@")
    urls = [f"{root}/{name}.png?sig=hidden-sign" for name in ("clear", "bad", "missing")]
    table, shown = stoker.open(listed(tmp_path, *urls)).decode("url"), []
    assert table[0]["url"].flatten()[0] == 1
    for row in (1, 2):
        with pytest.raises(stoker.DataError) as caught:
            table[row]
        shown += traceback.format_exception(caught.value)
    assert f"{server.web}/clear.png has" in caplog.text
    assert "hidden" not in "".join(shown) + caplog.text


def test_expired_keys_are_renewed(twins, tmp_path, monkeypatch):
    bucket, _ = twins
    stoker.configure(disk=0)
    (program := tmp_path / "keys.py").write_text(f"print(open({str(tmp_path / 'keys')!r}).read())")
    config = f"[profile mine]\ncredential_process={sys.executable} -S {program}"
    (tmp_path / "config").write_text(config)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    expired, table = (400, b"<Error><Code>ExpiredToken</Code></Error>"), None
    for token in ("first", "second", "third"):
        keys = {"AccessKeyId": "dummy", "SecretAccessKey": "dummy", "SessionToken": token}
        (tmp_path / "keys").write_text(json.dumps({"Version": 1, **keys}))
        bucket.fault = lambda r, t=token: (
            None if r.headers["x-amz-security-token"] == t else expired
        )
        options = {"profile": "mine", "endpoint_url": bucket.options["endpoint_url"]}
        table = table or stoker.open("s3://same/a.npy", storage_options=options)
        assert table[:]["data"].tolist() == [1] * 4
    bucket.fault = lambda _: expired
    with pytest.raises(stoker.DataError, match="keys have expired"):
        table[:]
