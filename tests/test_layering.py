"""Imports run one way, and the core needs none of the heavy packages."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import etvk_lab

PACKAGE = Path(etvk_lab.__file__).parent
# Each imports only from those before it.
ORDER = [
    "base",
    "gpu",
    "codegen",
    "ops",
    "graph",
    "importers",
    "models",
    "compiler",
    "runtime",
    "measure",
    "display",
    "program",
    "etvk",
    "custom",
    "tools",
    "widgets",
    "lessons",
    "__init__",
    "cli",
    "__main__",
]
PURE = {"codegen", "ops", "graph", "importers", "models", "compiler"}
ONLY_IN = {"vulkan": "gpu", "executorch": "etvk", "anywidget": "widgets"}
HEAVY = ("executorch", "ipywidgets", "anywidget", "pygraphviz", "matplotlib", "transformers")


def layer(module):
    return [*module.split("."), "__init__"][1]


def module_of(name):
    """The file that an imported name comes from, as a dotted name."""
    path = PACKAGE.parent.joinpath(*name.split("."))
    if path.is_dir():
        return f"{name}.__init__"
    return name if path.with_suffix(".py").is_file() else module_of(name.rpartition(".")[0])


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


def own_imports():
    own = {(user, module_of(used)) for user, used in imports() if used.startswith("etvk_lab")}
    assert len(own) > 500
    return own


def test_every_module_has_a_known_place():
    found = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {name.removesuffix(".py") for name in found} == set(ORDER)


def test_imports_go_one_way():
    assert not [
        f"{user} imports {used}"
        for user, used in own_imports()
        if ORDER.index(layer(used)) > ORDER.index(layer(user))
        or (layer(user) in PURE and layer(used) == "gpu")
        or (layer(user) == "compiler" and layer(used) in ("importers", "models"))
    ]


def test_no_modules_import_each_other():
    sorter = graphlib.TopologicalSorter()
    for user, used in own_imports():
        sorter.add(user, used)
    assert len(list(sorter.static_order())) > 100  # it raises for a cycle, and names the members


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
