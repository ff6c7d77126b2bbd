"""The `stoker` command."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import counting, numbers, write_h5
from vision_files import photo

import stoker
from stoker.cli.main import main
from stoker.diagnosis.isolation import ExperimentFailure
from stoker.diagnosis.timing import Timing
from stoker.runtime import settings


def as_json(capsys, *arguments):
    assert main(["--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def test_help_and_version_do_not_import_torch():
    for option in ("--help", "--version"):
        command = [sys.executable, "-X", "importtime", "-m", "stoker", option]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0 and "stoker" in done.stdout and "torch" not in done.stderr


@pytest.mark.parametrize(
    ("arrays", "needs", "rows"),
    [
        ({"x": numbers(6, 4), "y": numbers(6)}, "a.h5')", 6),
        ({"x": numbers(6, 4), "y": numbers(6), "names\x1b[2J": numbers(3)}, "fields=['x', 'y']", 6),
        (
            {"data/demo_0/x": numbers(6, 4), "data/demo_1/x": numbers(6, 4), "mask": numbers(1)},
            "group='data/demo_*'",
            12,
        ),
    ],
)
def test_info_gives_a_line_that_opens_the_file(tmp_path, capsys, arrays, needs, rows):
    path = write_h5(tmp_path / "a.h5", arrays, compression="gzip")
    line = as_json(capsys, "info", path)["open"]
    assert needs in line and len(eval(line)) == rows
    assert main(["info", str(path)]) == 0
    text = capsys.readouterr().out
    assert "chunks of (6, 4), deflate" in text and "\x1b" not in text


@pytest.mark.parametrize("kind", ["h5", "npy", "pt", "jpg", "jsonl", "csv"])
def test_bench(tmp_path, capsys, kind):
    for number in range(3):
        path = tmp_path / f"{number}.{kind}"
        writers = {
            "h5": lambda path: write_h5(path, {"x": numbers(9, 2)}),
            "npy": lambda path: np.save(path, numbers(9, 2)),
            "pt": lambda path: torch.save(torch.ones(2), path),
            "jpg": photo(8 + number, 8).save,
            "jsonl": lambda path: path.write_text('{"a": [1]}\n{"a": []}\n'),
            "csv": lambda path: path.write_text("a,b\n1,2\n"),
        }
        writers[kind](path)
    result = as_json(capsys, "bench", tmp_path, "--seconds", 0.2, "--batch-size", 2)
    assert len(result["loaders"]) == 3 and result["ratio"] > 0


def test_a_long_bench_is_not_taken_for_a_hang(tmp_path, capsys, monkeypatch):
    def at_once(work, patience):
        return second if patience > 100 else ExperimentFailure("hangs", "")

    second = Timing(batches=1, rows=2, seconds=1)
    monkeypatch.setattr("stoker.cli.bench.timed", lambda loader, seconds: second)
    monkeypatch.setattr("stoker.cli.bench.isolated", at_once)
    np.save(tmp_path / "a.npy", numbers(9, 2))
    assert as_json(capsys, "bench", tmp_path, "--seconds", 300)["ratio"] == 1


def test_doctor_runs_an_unchanged_script(tmp_path):
    torch.save(torch.ones(3), tmp_path / "one.pt")
    (tmp_path / "train.py").write_text(
        "import sys, torch\n"
        "class Files(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 999\n"
        "    def __getitem__(self, index): return torch.load(sys.argv[2])\n"
        "loader = torch.utils.data.DataLoader(Files(), 8)\n"
        "while True:\n"
        "    for batch in loader: print('step')\n"
    )
    arguments = ["doctor", "--json", "--seconds", "2", "train.py", "--data", "one.pt"]
    command = [sys.executable, "-m", "stoker", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    [report] = json.loads(done.stdout)["loaders"]
    assert report["line"] == 7 and report["step_seconds"] > 0
    assert (report["findings"][0]["code"], report["findings"][0]["line"]) == ("per-sample-load", 4)


def test_cache_deletes_only_what_stoker_wrote(capsys):
    counting(100).cache(disk=True)[0]
    [entry] = as_json(capsys, "cache")["caches"]
    names = ("mine.txt", "mine.stoker/0.bin", f"{entry['path']}/notes.txt")
    others = [settings.cache_dir() / name for name in names]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("keep")
    assert as_json(capsys, "cache", "clear")["bytes"] == entry["bytes"] > 800
    assert all(path.exists() for path in others) and as_json(capsys, "cache")["bytes"] == 0
    assert stoker.concat([counting(100)]).cache(disk=True)["i"][99] == 99


def test_a_users_mistake_gets_one_line_and_an_exit_code(tmp_path, capsys):
    (tmp_path / "idle.py").write_text("pass")
    (tmp_path / "broken.py").write_text("1 / 0")
    for command, name in [
        ("info", "none.h5"),
        ("bench", "idle.py"),
        ("doctor", "none.py"),
        ("doctor", "idle.py"),
        ("doctor", "broken.py"),
    ]:
        assert main([command, str(tmp_path / name)]) == 1
        error = capsys.readouterr().err
        assert name in error and error.count("\n") == 1
    with pytest.raises(SystemExit, match="2"):
        main(["bench"])
