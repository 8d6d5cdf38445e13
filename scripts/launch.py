"""Sets up an environment inside the checkout when needed, then runs something in it.

`lab` and `lab.cmd` start this with any Python from 3.8 on, so it uses only the standard library.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

USAGE = """\
lab [jupyter options]        open JupyterLab on the first notebook
lab test [pytest options]    ruff, mypy and the tests
lab test --quick             the same, without the slow tests
lab python ...               Python, in the environment
lab doctor                   the devices, and the fix for whatever is missing
lab profile FILE             time a .pte, .pt2 or .etvk file
lab notebooks FOLDER         copy the notebooks out
lab bench                    the benchmarks"""
ROOT = Path(__file__).resolve().parent.parent
# As in environment.yml. ExecuTorch is built against one PyTorch, and does not tell pip which.
PINS = ["torch==2.14.*", "executorch==1.5.1"]
FROM_CONDA_FORGE = ["--override-channels", "--channel", "conda-forge"]
CHECKS = {
    "ruff-check": ["ruff", "check", "."],
    "ruff-format": ["ruff", "format", "--check", "."],
    "mypy": ["mypy"],
}

# The package as a whole needs the environment, so this one file is loaded alone.
_spec = importlib.util.spec_from_file_location("platforms", ROOT / "etvk_lab/base/platforms.py")
platforms = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(platforms)


def say(text: str) -> None:
    print(f"lab: {text}", file=sys.stderr, flush=True)


def fail(text: str) -> NoReturn:
    say(text)
    sys.exit(1)


def succeeds(*command: object, quiet: bool = False) -> bool:
    """Run a step of the installation. It asks nothing, and leaves stdout to the user's command."""
    # Older tools have no --yes for `env create`, and all of them read these variables.
    variables = {**os.environ, "CONDA_ALWAYS_YES": "true", "MAMBA_ALWAYS_YES": "true"}
    output = subprocess.DEVNULL if quiet else sys.stderr
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    try:
        return subprocess.call([str(word) for word in command], env=variables, **streams) == 0
    except OSError:
        return False


def find_conda() -> str | None:
    # Shell integration hides these tools behind functions, and leaves their paths in variables.
    names = ("micromamba", "mamba", os.getenv("MAMBA_EXE"), "conda", os.getenv("CONDA_EXE"))
    return next(filter(None, (shutil.which(name) for name in names if name)), None)


def install_with_conda(prefix: Path, recipe: Path) -> bool:
    conda = find_conda()
    if not conda:
        fail(f"updating {prefix} needs micromamba, mamba or conda. Delete it to use pip.")
    action = "update" if platforms.is_conda(prefix) else "create"
    if not succeeds(conda, "env", action, "--prefix", prefix, "--file", recipe):
        return False
    for driver in platforms.gpu_drivers():
        if not succeeds(conda, "install", "--prefix", prefix, *FROM_CONDA_FORGE, driver):
            say(f"{driver} could not be installed. Without a GPU driver, the lab runs on the CPU.")
    pip = [platforms.python(prefix), "-m", "pip"]
    return succeeds(*pip, "install", "--quiet", "--no-deps", "--editable", ROOT)


def install_with_pip(prefix: Path, recipe: Path) -> bool:
    pip = [platforms.python(prefix), "-m", "pip"]
    if not succeeds(*pip, "--version", quiet=True):
        is_recent = "import sys; sys.exit(sys.version_info < (3, 11))"
        names = ("python3.13", "python3.12", "python3.11", sys.executable)
        system = next((name for name in names if succeeds(name, "-c", is_recent, quiet=True)), None)
        if not system:
            fail("install micromamba, mamba or conda, or else Python 3.11 or later.")
        if not succeeds(system, "-m", "venv", "--clear", prefix):
            fail("Python lacks venv. On Debian: apt install python3-venv")
    return succeeds(*pip, "install", *PINS, "--editable", f"{recipe.parent}[dev]")


def set_up() -> str:
    """Gives the environment's Python, and puts its programs first on PATH."""
    if platforms.is_conda(ROOT / ".env") or (find_conda() and not (ROOT / ".venv").is_dir()):
        prefix, recipe, install = ROOT / ".env", ROOT / "environment.yml", install_with_conda
    else:
        prefix, recipe, install = ROOT / ".venv", ROOT / "pyproject.toml", install_with_pip
    os.environ["PYTHONNOUSERSITE"] = "1"

    # The stamp is written last, so an interrupted installation is taken up again.
    stamp, place = prefix / ".installed", os.fsencode(ROOT) + b"\n"
    wanted = place + hashlib.sha256(recipe.read_bytes() + str(PINS).encode()).hexdigest().encode()
    found = stamp.read_bytes() if stamp.exists() else b""
    if found and not found.startswith(place):
        fail(f"the checkout has moved, and an environment cannot. Delete {prefix} and try again.")
    if found != wanted:
        say(f"installing {recipe.name} into {prefix}; the first time takes a few minutes.")
        if not install(prefix, recipe):
            fail(f"the installation failed. Run this again, or delete {prefix} first.")
        stamp.write_bytes(wanted)
    folders = [*map(str, platforms.program_folders(prefix)), *os.get_exec_path()]
    os.environ["PATH"] = os.pathsep.join(folders)
    return str(platforms.python(prefix))


def examine(python: str) -> None:
    os.chdir(ROOT)
    if status := subprocess.call([python, "-m", "etvk_lab", "doctor"]):
        sys.exit(status)


def run_tests(python: str, options: list[str]) -> None:
    examine(python)
    failed = [name for name, check in CHECKS.items() if subprocess.call([python, "-m", *check])]
    # The report lists each skipped test with its reason, such as a missing browser.
    pytest = [python, "-m", "pytest", "--numprocesses", "2", "--dist", "worksteal", "-r", "fEs"]
    for option in options:
        pytest += ["-m", "not slow and not large"] if option == "--quick" else [option]
    os.environ["OMP_NUM_THREADS"] = "1"
    # Most of the tests' shaders run once, on a few elements, so LLVM's optimiser only costs time.
    os.environ.setdefault("GALLIVM_PERF", "nopt")
    if platforms.wait_for(pytest):
        failed.append("pytest")
    if failed:
        fail(f"failed: {' '.join(failed)}")


def open_jupyterlab(python: str, options: list[str]) -> NoReturn:
    examine(python)
    if platforms.is_root():
        options = ["--allow-root", *options]
    tour = "--LabApp.default_url=/lab/tree/notebooks/01-tour.ipynb"
    platforms.hand_over([python, "-m", "jupyterlab", tour, *options])


def main(words: list[str]) -> None:
    command = words[0] if words else ""
    if command in ("-h", "--help", "help"):
        print(USAGE)
    elif command == "test":
        run_tests(set_up(), words[1:])
    elif command == "python":
        platforms.hand_over([set_up(), *words[1:]])
    elif command in ("bench", "doctor", "notebooks", "profile"):
        platforms.hand_over([set_up(), "-m", "etvk_lab", *words])
    elif not command or command.startswith("-"):
        open_jupyterlab(set_up(), words)
    else:
        say(f"there is no command {command!r}.\n{USAGE}")
        sys.exit(2)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
