"""The `etvk-lab` command, and the wheel that it comes in."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import ROOT

import etvk_lab as lab
from etvk_lab.cli import main

MAIN_JOB = """
import pathlib, etvk_lab as lab
from etvk_lab.cli import main
assert pathlib.Path.cwd() in pathlib.Path(lab.__file__).parents
assert main(["notebooks", "out"]) == 0
g = lab.llama_block()
assert lab.compile(g, storage="texture", fallback="error").check().ok
lab.Workbench(g).close()
"""


def test_doctor_names_the_device(capsys):
    assert main(["doctor"]) == 0
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("runs on") and any(device.name in last for device in lab.devices())


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["loader", "driver"])
def test_doctor_names_what_is_missing(tmp_path, missing):
    environment = os.environ | {"VK_DRIVER_FILES": str(tmp_path), "PYTHONPATH": str(ROOT)}
    if missing == "loader":  # as the `vulkan` package reports it
        (tmp_path / "vulkan.py").write_text("raise OSError('Cannot find Vulkan SDK version.')")
    command = [sys.executable, "-m", "etvk_lab", "doctor"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    [problem] = (line for line in done.stdout.splitlines() if "PROBLEM" in line)
    assert missing in problem and "apt install" in problem


def test_profile(tmp_path, capsys):
    g = lab.Graph()
    g.output(g.op("silu", g.input("x", (lab.Dim("S", max=9), 5)), name="gate"))
    file, table, trace = (str(tmp_path / name) for name in ("a b.etvk", "t.csv", "t.json"))
    g.save(file)
    options = ["--size", "S=3", "--storage", "texture", "--check", "--csv", table, "--trace", trace]
    assert main(["profile", file, *options]) == 0
    out = capsys.readouterr().out
    assert "gate" in out and "x = [3, 5]" in out and "Matches PyTorch" in out
    assert any(device.name in out for device in lab.devices())
    assert list(pd.read_csv(table).node) == ["gate"]
    assert json.loads(Path(trace).read_text())
    for words, cause in ([file + "x"], "a b.etvkx"), ([file, "--size", "T=1"], "'T'"):
        assert main(["profile", *words]) == 1
        assert cause in capsys.readouterr().err


def test_notebooks_are_copied_over_nothing(tmp_path):
    names = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))
    (tmp_path / names[0]).write_text("my work")
    assert main(["notebooks", str(tmp_path)]) == 0
    assert sorted(path.name for path in tmp_path.glob("*.ipynb")) == names
    assert (tmp_path / names[0]).read_text() == "my work"
    assert (tmp_path / names[1]).read_bytes() == (ROOT / "notebooks" / names[1]).read_bytes()


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout(tmp_path):
    def run(*words, **keywords):
        subprocess.run([sys.executable, *words], cwd=tmp_path, check=True, **keywords)

    site = tmp_path / "site packagés"
    run("-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", site, ROOT)
    for folder in ("etvk_lab", "shaders", "notebooks", "data"):
        inside = site / "etvk_lab" / folder.removeprefix("etvk_lab")
        for path in (ROOT / folder).rglob("*.*"):
            name = path.relative_to(ROOT / folder)
            if not any(part.startswith((".", "__pycache__")) for part in name.parts):
                assert (inside / name).exists()
    environment = os.environ | {"PYTHONPATH": str(site)}
    run("-c", MAIN_JOB, env=environment)
    assert (tmp_path / "out" / "01-tour.ipynb").exists()
    assert (site / "bin" / "etvk-lab").exists()
