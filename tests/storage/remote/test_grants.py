"""Which store gets a call's options."""

import json
import sys

import pytest

import stoker
from tests.storage.remote.helpers import TOKEN, levels, listed, tokens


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


@pytest.mark.parametrize("options", [{}, {"anon": True}], ids=["keys", "anon"])
def test_the_environments_token_does_not_go_with_other_keys(twins, monkeypatch, options):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "hidden-for-amazon")
    table = stoker.open("s3://same/a.npy", storage_options=twins[0].options | options)
    assert levels(table, "data") == [1] * 4
    assert "hidden" not in str([str(request.headers) for request in twins[0].requests])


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
