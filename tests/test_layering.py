"""Imports run one way, and the core needs none of the heavy packages."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import etvk_lab

PACKAGE = Path(etvk_lab.__file__).parent
BASE = {"capabilities", "dtypes", "errors", "files", "options", "sizes"}
# Names on one level may not import each other. The facades are all the other top-level names.
LEVELS = [
    {"base"},
    {"kernels", "gpu"},
    {"ops"},
    {"graph"},
    {"importers", "compiler"},
    {"runtime"},
    {"measure"},
    {"facades"},
    {"widgets"},
]
LEVEL = {name: index for index, names in enumerate(LEVELS) for name in names}
ONLY_IN = {"vulkan": "gpu", "executorch": "importers", "anywidget": "widgets"}
HEAVY = ("executorch", "ipywidgets", "anywidget", "pygraphviz", "matplotlib", "transformers")


def layer(module):
    name = [*module.split("."), ""][1]
    return "base" if name in BASE else name if name in LEVEL else "facades"


def imports():
    """(importing module, imported module), those within functions too."""
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((".".join(parts), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                origin = [*parts[: -node.level], *filter(None, [node.module])]
                yield from ((".".join(parts), ".".join([*origin, a.name])) for a in node.names)


def test_imports_go_downwards():
    own = [pair for pair in imports() if pair[1].partition(".")[0] == "etvk_lab"]
    assert len(own) > 100
    assert not [
        f"{user} imports {used}"
        for user, used in own
        if layer(user) != layer(used) and LEVEL[layer(used)] >= LEVEL[layer(user)]
    ]


def test_each_outside_system_has_one_folder():
    assert not [
        f"{user} imports {used}"
        for user, used in imports()
        if ONLY_IN.get(used.partition(".")[0], layer(user)) != layer(user)
    ]


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = [*project["dependencies"], *extras["executorch"], *extras["llama"]]
    declared = {re.split("[<>=]", each)[0].replace("-", "_") for each in listed} | {"etvk_lab"}
    used = {name.partition(".")[0] for _, name in imports()} - sys.stdlib_module_names
    assert {name.lower().replace("pil", "pillow") for name in used} <= declared


def test_every_public_name_exists():
    assert all(getattr(etvk_lab, name) for name in etvk_lab.__all__)


@pytest.mark.slow
def test_the_core_loads_nothing_heavy(tmp_path):
    script = f"""
import sys, etvk_lab as lab
assert "vulkan" not in sys.modules
g = lab.Graph()
g.output(g.op("silu", g.input("x", (5,))))
g.save(sys.argv[1])
program = lab.compile(lab.load(sys.argv[1]))
assert program.check().ok and program.profile().gpu_ms and program.memory.peak_bytes
print(*sorted(sys.modules.keys() & {HEAVY}), end="")
"""
    command = [sys.executable, "-c", script, tmp_path / "g.etvk"]
    assert subprocess.check_output(command, cwd=PACKAGE.parent, text=True) == ""
