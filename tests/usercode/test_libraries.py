"""A library is told from the user's code by where it came from, and not by where it lies."""

import os
import sys
import types

import hypothesis
import numpy as np
import pytest

from stoker.usercode.libraries import is_library, is_library_file, is_well_known

FROM_A_FOLDER = '{"url": "file:///home/me/project", "dir_info": {}}'
# The files that an installer leaves beside RECORD, and whether that makes a library.
INSTALLS = {
    "from an index": ({"INSTALLER": "pip\n"}, True),
    "by conda": ({"INSTALLER": "conda", "direct_url.json": FROM_A_FOLDER}, True),
    "by its author": ({"INSTALLER": "pip\n", "direct_url.json": FROM_A_FOLDER}, False),
    "copied": (None, False),
}


@pytest.mark.parametrize("name", INSTALLS)
@pytest.mark.parametrize("folder", ["lib/site-packages", ".local/dist-packages", "target"])
@pytest.mark.parametrize("file", ["thing.py", "thing/inner/deep.py"])
def test_an_install_in_any_folder(tmp_path, monkeypatch, name, folder, file):
    notes, expected = INSTALLS[name]
    (site := tmp_path / folder).mkdir(parents=True)
    installs = {"other": {"RECORD": "things/__init__.py,,\n"}}
    if notes:
        installs["some_thing"] = {"RECORD": f"{file},sha256=0,1\n", **notes}
    for project, files in installs.items():
        (info := site / f"{project}-1.dist-info").mkdir()
        for each, text in files.items():
            (info / each).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)  # as when the environment lies inside the project
    monkeypatch.syspath_prepend(site)
    assert is_library_file(str(site / file)) == expected


def test_a_checkout_is_the_users_even_if_it_has_a_librarys_name(tmp_path, monkeypatch):
    (info := tmp_path / "datasets.egg-info").mkdir()  # as an editable install leaves
    (info / "top_level.txt").write_text("datasets\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("datasets", "profile"):
        module = types.ModuleType(name)
        module.__file__ = str(tmp_path / name / "__init__.py")
        monkeypatch.setitem(sys.modules, name, module)
        assert not is_library(name) and not is_well_known(name)


def test_what_is_installed_here():
    assert all(map(is_library, ["sys", "os.path", "math", "numpy.linalg", "hypothesis", "stoker"]))
    assert all(map(is_library_file, [os.__file__, np.__file__, hypothesis.__file__, "<frozen os>"]))
    assert not any(map(is_library, [__name__, "a notebook"]))
    assert not any(map(is_library_file, [__file__, "<ipython-input-3>", "/tmp/ipykernel_1/2.py"]))
