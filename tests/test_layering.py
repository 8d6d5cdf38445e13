"""Imports run one way, and the core needs none of the heavy packages."""

import ast
import graphlib
import importlib.util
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
# A graph exports itself and a result draws itself, so these two import upwards, by name.
EXCEPTIONS = {
    ("etvk_lab.graph.graph", "etvk_lab.etvk.pte.to_pte"),
    ("etvk_lab.base.display_hook", "etvk_lab.display.__init__"),
}
PURE = {"codegen", "ops", "graph", "importers", "models", "compiler"}
ONLY_IN = {"vulkan": "gpu", "executorch": "etvk", "anywidget": "widgets"}
IMPORTERS = r"(import_module|__import__)$"
HEAVY = ("executorch", "ipywidgets", "anywidget", "pygraphviz", "matplotlib", "transformers")


def layer(module):
    return [*module.split("."), "__init__"][1]


def module_of(name):
    """The file that an imported name comes from, as a dotted name."""
    path = PACKAGE.parent.joinpath(*name.split("."))
    if path.is_dir():
        return f"{name}.__init__"
    return name if path.with_suffix(".py").is_file() else module_of(name.rpartition(".")[0])


def named_module(call, package):
    """What a call of `import_module` loads. Of a computed name, the package that it starts with."""
    name = call.args[0]
    first = name.values[0] if isinstance(name, ast.JoinedStr) else name
    if isinstance(first, ast.Constant):
        return importlib.util.resolve_name(first.value, package).rstrip(".")
    if ast.unparse(first) == "{__name__}":
        return package
    assert "OP_LIBRARIES" in ast.unparse(name) or ast.unparse(name) == "library", ast.unparse(call)
    return "torch"  # libraries that register PyTorch ops


def imports():
    """(importing module, imported module), those within functions and those by name too."""
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((".".join(parts), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                origin = [*parts[: -node.level], *filter(None, [node.module])]
                yield from ((".".join(parts), ".".join([*origin, a.name])) for a in node.names)
            elif isinstance(node, ast.Call) and re.search(IMPORTERS, ast.unparse(node.func)):
                yield ".".join(parts), named_module(node, ".".join(parts[:-1]))


def own_imports():
    own = {(user, module_of(used)) for user, used in imports() if used.startswith("etvk_lab")}
    assert len(own) > 500 and own > EXCEPTIONS
    return {(user, used) for user, used in own - EXCEPTIONS if user != used}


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
