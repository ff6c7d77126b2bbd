"""Stores that are slow, away, or in another region."""

import socket
import time
from collections import Counter
from datetime import timedelta
from email.utils import formatdate

import pandas as pd
import pytest

import stoker
from tests.storage.remote.helpers import X, opened
from tests.support import same
from tests.vision_files import photo


@pytest.mark.parametrize("disk", ["1GB", "0"])
@pytest.mark.parametrize("fault", [500, 503, 429, "reset", "short", "stall"])
def test_passing_faults_are_retried(server, fault, disk):
    stoker.configure(disk=disk)
    seen = Counter()

    def twice(request):
        seen[key := (request.kind, request.path, request.headers["Range"])] += 1
        return fault if seen[key] <= 2 else None

    server.fault = twice
    # Only a stall needs the short timeout. A busy machine meets it too, which takes more tries.
    limits = {"retry_timeout": timedelta(hours=1)}
    hasty = {"client_options": {"read_timeout": "150ms"}, "retry_config": limits}
    table = opened(server, "*.npy", **(hasty if fault == "stall" else {}))
    same(table["data"][::700], X[::700])


@pytest.mark.parametrize("limit", [{"max_retries": 2}, {"retry_timeout": timedelta(seconds=0.5)}])
def test_retries_have_a_limit_and_the_table_works_again_afterwards(server, limit):
    table = opened(server, retry_config=limit)
    server.fault = lambda _: 503
    tries = "3" if "max_retries" in limit else r"\d"
    with pytest.raises(stoker.DataError, match=rf"s3://.*a.npy.*{tries} tries.*503.*retry_timeout"):
        table[2000]
    server.fault = lambda _: None
    same(table["data"][2000], X[2000])


def test_a_straggler_is_asked_for_again(server):
    table, faults = opened(server, retry_config={"max_retries": 0}), iter(["stall"])
    server.fault = lambda _: next(faults, None)
    same(table["data"][2000], X[2000])


@pytest.mark.slow
@pytest.mark.parametrize("fault", [503, "reset"])
def test_an_outage_of_half_a_minute_is_waited_for(server, caplog, fault):
    table, back = opened(server), time.monotonic() + 30
    server.fault = lambda _: fault if time.monotonic() < back else None
    same(table["data"][::100], X[::100])
    assert caplog.text.count(f"Waiting for {server.url}") == 1 and "dummy" not in caplog.text


@pytest.mark.slow
def test_an_endpoint_that_has_never_answered_is_not_waited_for(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(stoker.DataError, match="9 tries.*Check the endpoint"):
            opened(server, endpoint_url=f"http://127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize(("where", "form"), [("url", "seconds"), ("web", "date")])
def test_retry_after_is_honoured_with_a_notice(server, caplog, where, form):
    opened(server)
    options = server.options if where == "url" else None
    table = stoker.open(f"{getattr(server, where)}/a.npy", storage_options=options)
    times = []

    def busy(request):
        times.extend([time.time()] * (request.kind == "GET"))
        if time.time() < times[0] + 3.5:
            pause = "4" if form == "seconds" else formatdate(time.time() + 5, usegmt=True)
            return 429, b"", {"Retry-After": pause}
        return None

    server.fault = busy
    same(table["data"][2000], X[2000])
    # On a busy machine the first request is late, and is sent twice.
    assert len(times) <= 3 and times[-1] - times[0] >= 3.9
    assert "Waiting for" in caplog.text and "429" in caplog.text


def test_a_pause_beyond_the_limit_is_an_error_at_once(server):
    table = opened(server)
    server.fault = lambda _: (503, b"", {"Retry-After": "3600"})
    with pytest.raises(stoker.DataError, match="1 tries.*asks for a pause of 3600 s"):
        table[2000]
    server.fault = lambda _: None
    same(table["data"][2000], X[2000])


@pytest.mark.parametrize("name", ["a.npy", "*.npy"])
@pytest.mark.parametrize("status", [301, 400])
def test_a_wrong_region_is_followed(server, status, name):
    code = "PermanentRedirect" if status == 301 else "AuthorizationHeaderMalformed"
    body = f"<Error><Code>{code}</Code></Error>".encode()

    def elsewhere(request):
        is_right = "/eu-north-1/s3/" in request.headers.get("Authorization", "")
        return None if is_right else (status, body, {"x-amz-bucket-region": "eu-north-1"})

    server.fault = elsewhere
    same(opened(server, name, region="us-west-2")["data"][::9], X[::9])
    assert sum(elsewhere(request) is not None for request in server.requests) == 2


def test_all_queries_of_an_outage_share_its_clock(server):
    table = opened(server, retry_config={"retry_timeout": timedelta(seconds=2)})
    server.fault = lambda _: 502
    for row, tries in ((1000, r"([2-9]|\d\d)"), (2000, "1")):
        with pytest.raises(stoker.DataError, match=rf"\({tries} tries"):
            table[row]


@pytest.mark.parametrize("name", ["a.npy", "*.png"])
def test_the_rows_of_a_bucket_that_is_away_are_not_replaced(server, caplog, name):
    stoker.configure(disk=0)
    for number in range(40):
        photo(4, 4, number).save(server.folder / f"{number}.png")
    table = opened(server, name, retry_config={"max_retries": 0})
    server.fault = lambda _: 502
    with pytest.raises(stoker.DataError, match="does not answer"):
        list(stoker.DataLoader(table, 8, True, on_error="replace"))
    assert "Replacing" not in caplog.text


def test_an_outage_is_not_taken_for_a_folder_that_is_not_there(server):
    (server.folder / "lake/_delta_log").mkdir(parents=True)
    (server.folder / "lake/_delta_log/0.json").write_text("{}")
    pd.DataFrame({"x": [1]}).to_parquet(server.folder / "lake/dead.parquet")
    server.fault = lambda request: 502 if "_delta_log" in request.path else None
    with pytest.raises(stoker.DataError, match="does not answer"):
        opened(server, "lake/*.parquet", retry_config={"max_retries": 0})


@pytest.mark.slow
def test_a_broken_link_on_a_working_host_is_not_waited_for(server):
    opened(server), stoker.open(f"{server.web}/a.npy")
    server.fault = lambda _: 500
    with pytest.raises(stoker.DataError, match="9 tries.*500"):
        stoker.open(f"{server.web}/b.npy")
