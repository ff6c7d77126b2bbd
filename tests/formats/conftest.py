"""Fixtures that several test files of this folder need."""

import pytest

import stoker
from stoker.codecs import compression
from stoker.formats.text import records


@pytest.fixture(params=["1GB", 0], ids=["kept", "parsed each time"])
def memory(request):
    stoker.configure(memory=request.param)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_BYTES", 64)
    monkeypatch.setattr(compression, "PIECE", 64)
