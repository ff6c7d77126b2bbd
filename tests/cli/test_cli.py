"""The `stoker` command."""

import io
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import stoker
from stoker.cli.main import main
from stoker.diagnosis.isolation import ExperimentFailure
from stoker.diagnosis.timing import Timing
from stoker.runtime import settings
from tests.support import ROOT, counting, numbers, run_script, write_h5
from tests.vision_files import photo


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


def doctor_of(folder, code, seconds):
    (folder / "train.py").write_text(textwrap.dedent(code))
    command = [sys.executable, "-m", "stoker", "doctor", "--json", "--seconds", seconds, "train.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True)
    [report] = json.loads(done.stdout)["loaders"]
    return report


@pytest.mark.slow
def test_doctor_advises_a_script_without_a_loader(tmp_path):
    write_h5(tmp_path / "a.h5", {"x": numbers(500, 3)}, compression="gzip")
    code = """
        import h5py, random
        x = h5py.File("a.h5")["x"]
        while True:
            x[random.randrange(500)]
    """
    [finding] = doctor_of(tmp_path, code, "1")["findings"]
    exec(finding["remedy"], names := {})
    assert (finding["line"], finding["verdict"]) == (5, "identical")
    assert names["column"][[7, 2]].tolist() == numbers(500, 3)[[7, 2]].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("item", ["abs", "lambda n: n"])
def test_doctor_starts_workers_as_the_script_does(tmp_path, method, item):
    code = f"""
        import multiprocessing, torch
        class Rows(torch.utils.data.Dataset):
            def __init__(self): self.item = {item}
            def __len__(self): return 64
            def __getitem__(self, n): return self.item(n)
        if __name__ == "__main__":
            multiprocessing.set_start_method("{method}")
            list(torch.utils.data.DataLoader(Rows(), 8, num_workers=1))
    """
    report = doctor_of(tmp_path, code, "2")
    found = [finding["code"] for finding in report["findings"]]
    assert (report["status"] == "ok") == ("workers-cannot-start" not in found) == (item == "abs")
    assert item != "abs" or (report["start_up"] > 0.2 and "disk-bound" not in found)


def test_info_counts_classes_and_the_sizes_and_modes_of_images(tmp_path, capsys):
    for name, size, mode in [("cat/0", 9, "RGB"), ("cat/1", 9, "L"), ("dog/0", 5, "RGB")]:
        (path := tmp_path / f"{name}.png").parent.mkdir(exist_ok=True)
        photo(size, 4).convert(mode).save(path)
    assert as_json(capsys, "info", tmp_path)["counts"] == {
        "image": {"sizes": {"9x4": 2, "5x4": 1}, "modes": {"RGB": 2, "L": 1}},
        "label": {"classes": {"cat": 2, "dog": 1}},
    }
    assert main(["info", str(tmp_path)]) == 0
    assert "label: 2 classes: cat (2), dog (1)" in capsys.readouterr().out


def test_bench_gives_no_ratio_without_a_dataset_that_a_user_would_write(tmp_path, capsys):
    numbers(9, 2).tofile(path := tmp_path / "a.bin")
    result = as_json(capsys, "bench", path, "--dtype", "f4", "--seconds", 0.1)
    assert list(result["loaders"]) == ["Stoker"] and result["ratio"] is None


def test_explain_and_stats_read_well_at_a_prompt():
    loader = stoker.DataLoader(counting(9), 3)
    list(loader)
    assert isinstance(text := loader.explain(), str) and repr(text) == text and "\n" in text
    assert repr(loader.stats()).startswith("9 rows in 3 batches") and loader.stats()["rows"] == 9


@pytest.mark.slow
def test_compile_leaves_nothing_to_compile_and_compiling_is_announced(tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    first = run_script(
        tmp_path, "import stoker, numpy; stoker.open({'x': numpy.ones(3)})[:]", env=env
    )
    assert first.stderr.count("compiling kernels") == 1
    run_script(tmp_path, "from stoker.cli.main import main; assert main(['compile']) == 0", env=env)
    kept = " ".join(path.name for path in (tmp_path / "kernels").rglob("*.nbi"))
    for path in Path(stoker.kernels.__file__).parent.rglob("*.py"):
        for name in re.findall(
            r"(?m)^@(?:kernel|image_pass.*|callback.*)\ndef (\w+)", path.read_text()
        ):
            assert f"{path.stem}.{name}-" in kept
    demo = ROOT / "examples/demo.py"
    assert "compiling" not in run_script(tmp_path, demo.read_text(), env=env).stderr


def test_names_outside_the_code_page_are_escaped(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", 数据=np.arange(4))
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["info", str(tmp_path / "a.npz")]) == 0
    out.flush()
    assert rb"\u6570\u636e" in out.buffer.getvalue()
