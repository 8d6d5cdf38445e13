"""Setting up and finding an environment on each system, in made-up folder trees."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import ROOT

from etvk_lab.base import platforms

# Where conda-forge's recipes put Python, a driver, the layer, libshaderc and glslc.
UNIX = (
    "bin/python",
    "share/vulkan/icd.d/lvp_icd.x86_64.json",
    "share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json",
)
TREES = {
    "linux": (*UNIX, "lib/libshaderc.so.1", "bin/glslc"),
    "darwin": (*UNIX, "lib/libshaderc.1.dylib", "bin/glslc"),
    "win32": (
        "python.exe",
        "Library/share/vulkan/icd.d/lvp_icd.x86_64.json",
        "Library/bin/VkLayer_khronos_validation.json",
        "Library/bin/shaderc.dll",
        "Library/bin/glslc.exe",
    ),
}


def make_tree(prefix, system):
    files = [prefix / name for name in (*TREES[system], "conda-meta/history")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    return files[:-1]


@pytest.mark.parametrize("system", TREES)
def test_each_part_is_found(monkeypatch, tmp_path, system):
    monkeypatch.setattr(platforms, "SYSTEM", system)
    prefix = tmp_path / "my [lab] é"
    python, driver, layer, library, glslc = make_tree(prefix, system)
    variables = {"VK_ADD_DRIVER_FILES": "mine.json"}
    for _ in range(2):  # a child process inherits them, and adds nothing
        platforms.announce_drivers(prefix, variables)
    assert variables == {
        "VK_ADD_DRIVER_FILES": f"mine.json{os.pathsep}{driver.parent}",
        "VK_ADD_LAYER_PATH": str(layer if system == "win32" else layer.parent),
    }
    assert platforms.python(prefix) == python
    assert platforms.shaderc_libraries(prefix) == [str(library)]
    assert platforms.glslc(prefix) == str(glslc)


def test_a_venv_announces_nothing(tmp_path):
    variables = {}
    platforms.announce_drivers(tmp_path, variables)
    assert variables == {} and platforms.shaderc_libraries(tmp_path) == []


@pytest.fixture(params=TREES)
def checkout(request, monkeypatch, tmp_path):
    """A checkout on each system, whose commands are logged. Those with a `failing` word fail."""
    root, system = tmp_path / "a checkout", request.param
    for name in ("scripts/launch.py", "etvk_lab/base/platforms.py", "environment.yml"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, root / name)
    (root / "pyproject.toml").touch()
    launch = runpy.run_path(str(root / "scripts/launch.py"))
    launch["platforms"].SYSTEM = system
    made = SimpleNamespace(root=root, system=system, tools={"mamba"}, failing=set(), log=[])

    def call(command, **_):
        made.log.append(" ".join(command).replace(f"{root}{os.sep}", "").replace(os.sep, "/"))
        if command[1:3] == ["env", "create"]:
            make_tree(root / ".env", system)
        if "venv" in command:
            (root / ".venv").mkdir()
        lacks_pip = "--version" in command and not (root / ".venv").exists()
        return int(lacks_pip or bool(made.failing.intersection(command)))

    def lab(*words):
        made.log.clear()
        try:
            launch["main"](list(words))
        except SystemExit as end:
            return end.code
        return 0

    made.lab = lab
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"PATH": "elsewhere"})
    monkeypatch.setattr(os, "execv", lambda _, command: sys.exit(call(command)))
    monkeypatch.setattr(subprocess, "call", call)
    monkeypatch.setattr(shutil, "which", lambda name: name if name in made.tools else None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return made


def test_the_two_commands_with_conda(checkout):
    python = f".env/{TREES[checkout.system][0]}"
    assert checkout.lab("--no-browser") == 0
    assert checkout.log[0] == "mamba env create --prefix .env --file environment.yml"
    assert any("kosmickrisp" in line for line in checkout.log) == (checkout.system == "darwin")
    assert re.fullmatch(f"{python} -m jupyterlab .*01-tour.ipynb .*--no-browser", checkout.log[-1])
    glslc = checkout.root / ".env" / TREES[checkout.system][-1]
    assert str(glslc.parent) in os.get_exec_path()[:2]

    checkout.failing = {"mypy"}
    assert checkout.lab("test", "--quick", "-x") == 1
    steps = [line.removeprefix(f"{python} -m ").split()[0] for line in checkout.log]
    assert steps == ["etvk_lab", "ruff", "ruff", "mypy", "pytest"]  # and no installation
    assert checkout.log[-1].endswith("-m not slow and not large -x")


def test_pip_installs_what_conda_does(checkout):
    checkout.tools.clear()
    assert checkout.lab("python", "-V") == 0
    python = ".venv/Scripts/python.exe" if checkout.system == "win32" else ".venv/bin/python"
    assert checkout.log[-1] == f"{python} -V"
    recipe = (ROOT / "environment.yml").read_text()
    torch, executorch = re.search(r"pytorch-cpu=(\S+).*(executorch==\S+)", recipe, re.S).groups()
    assert checkout.log[-2].startswith(f"{python} -m pip install torch=={torch}.* {executorch} ")


def test_an_installation_is_taken_up_again_and_kept_current(checkout, capsys):
    checkout.failing = {"pip"}
    assert checkout.lab("doctor") == 1 and "installation failed" in capsys.readouterr().err
    checkout.failing = {"mesa-kosmickrisp"}  # lavapipe still serves
    assert checkout.lab("doctor") == 0 and "env update" in checkout.log[0]
    assert checkout.lab("doctor") == 0 and len(checkout.log) == 1
    (checkout.root / "environment.yml").write_text("changed")
    assert checkout.lab("doctor") == 0 and "env update" in checkout.log[0]
    (checkout.root / ".env/.installed").write_text("/somewhere/else\n1")
    assert checkout.lab("doctor") == 1 and "has moved" in capsys.readouterr().err
    assert checkout.lab("docter") == 2 and not checkout.log


def test_the_script_starts_the_launcher_from_any_folder(tmp_path):
    script = ROOT / ("lab.cmd" if sys.platform == "win32" else "lab")
    assert "lab test --quick" in subprocess.check_output([script, "help"], cwd=tmp_path, text=True)
