import pytest
from torchvision import transforms

from tests import vision_files


@pytest.fixture
def images(tmp_path_factory, monkeypatch):
    """Makes a small dataset of the class with this name."""
    vision_files.trust_any_checksum(monkeypatch)

    def make(name):
        steps = transforms.Compose([transforms.CenterCrop(4), transforms.PILToTensor()])
        return vision_files.make(name, tmp_path_factory.mktemp("images"), steps)

    return make
