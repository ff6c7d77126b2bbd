"""What follows a redirect."""

import pytest

import stoker
from tests.storage.remote.helpers import TOKEN, levels, tokens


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
