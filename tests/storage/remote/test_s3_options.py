"""The options that people pass to pandas and s3fs."""

from datetime import timedelta

import botocore
import pytest

import stoker
from stoker.storage.remote.s3_options import store_arguments
from tests.servers import KEYS
from tests.storage.remote.helpers import X, opened
from tests.support import same

USUAL = [
    {"client_kwargs": None, "config_kwargs": None, "s3_additional_kwargs": None, "token": None},
    {"use_ssl": False, "default_block_size": 2**20, "default_cache_type": "none"},
    {"skip_instance_cache": True, "use_listings_cache": False, "default_fill_cache": False},
    {"version_aware": False, "cache_regions": True, "anon": False, "requester_pays": False},
    {"client_kwargs": {"region_name": "eu-west-1", "verify": False}},
    {"config_kwargs": {"signature_version": "s3v4", "s3": {"addressing_style": "path"}}},
    {"config_kwargs": {"retries": {"max_attempts": 9}, "max_pool_connections": 50}},
    {"config_kwargs": {"connect_timeout": 5, "read_timeout": 30.5, "user_agent": "mine"}},
    {"s3_additional_kwargs": {"ServerSideEncryption": "AES256", "ACL": "private"}},
]


@pytest.mark.parametrize("options", USUAL)
def test_usual_options_are_taken(server, options):
    same(opened(server, **options)["data"][7], X[7])


def test_options_reach_the_request(server):
    opened(server, s3_additional_kwargs={"RequestPayer": "requester"})
    assert server.requests[-1].headers["x-amz-request-payer"] == "requester"
    opened(server, config_kwargs={"signature_version": botocore.UNSIGNED, "user_agent": "mine"})
    assert "Authorization" not in server.requests[-1].headers
    assert server.requests[-1].headers["User-Agent"] == "mine"
    host = server.options["endpoint_url"].removeprefix("http://")
    assert len(opened(server, endpoint_url=host, use_ssl=False)) == len(X)


def test_addressing_and_certificates(tmp_path):
    (tmp_path / "ca.pem").write_text("a certificate")
    config = {"s3": {"addressing_style": "virtual"}, "read_timeout": 3}
    given = KEYS | {"endpoint_url": "https://store.test", "config_kwargs": config}
    found = store_arguments(given | {"verify": tmp_path / "ca.pem"}, {}, "photos", None)
    assert (
        found["endpoint"] == "https://photos.store.test" and found["virtual_hosted_style_request"]
    )
    expected = {"read_timeout": timedelta(seconds=3), "root_certificate": "a certificate"}
    assert found["client_options"] == expected


def test_an_option_that_would_change_what_is_read_is_refused(server):
    with pytest.raises(stoker.DataError, match="(?i)VersionId.*Check storage_options"):
        opened(server, s3_additional_kwargs={"VersionId": "3"})
