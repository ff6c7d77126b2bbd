import pytest

from stoker.datasets.lifting import fetcher, history
from stoker.datasets.lifting.trace import Trace
from tests.datasets.lifting import corpus


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    corpus.write_files(path := tmp_path_factory.mktemp("corpus"))
    return path


@pytest.fixture
def always_lifted(monkeypatch):
    """Every batch is tried, however small, and however many have been refused."""
    monkeypatch.setattr(Trace, "rows_to_save", lambda *_: 0)
    monkeypatch.setattr(fetcher, "_CHEAP_ROWS", 0)
    monkeypatch.setattr(history, "_PAUSES", (0,))
