"""What this machine has, and how to get what it lacks. It must work without Vulkan."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata

import torch

from .. import __version__
from ..base.capabilities import FEATURES
from ..base.errors import LabError
from ..gpu.shaderc import compile_glsl, compiler_name

# Each distribution, and what needs it.
_OPTIONAL = {
    "executorch": "lab.explain, and exporting .pte files",
    "transformers": "tokenizers and Hugging Face models",
    "jupyterlab": "the notebooks",
    "anywidget": "the widgets",
    "pygraphviz": "drawing graphs",
}


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    blocks: bool = False
    """No graph can run until this is mended."""

    def __str__(self) -> str:
        return f"{self.topic:<13}{'PROBLEM: ' * self.blocks}{self.text}"


def examine() -> list[Finding]:
    versions = f"{__version__}, on Python {platform.python_version()}, torch {torch.__version__}"
    findings = [Finding("etvk_lab", versions), *_packages()]
    steps: dict[str, Callable[[], Iterator[Finding]]] = {"compiler": _compiler, "Vulkan": _devices}
    for topic, step in steps.items():
        try:
            findings += step()
        except LabError as error:
            findings.append(Finding(topic, str(error), blocks=True))
    if not any(finding.blocks for finding in findings):
        findings.append(_trial())
    return findings


def _packages() -> Iterator[Finding]:
    for name, purpose in _OPTIONAL.items():
        try:
            yield Finding(name, metadata.version(name))
        except metadata.PackageNotFoundError:
            yield Finding(name, f"absent. For {purpose}: `pip install {name}`.")


def _compiler() -> Iterator[Finding]:
    compile_glsl("#version 450\nvoid main() {}")
    yield Finding("compiler", compiler_name())


def _devices() -> Iterator[Finding]:
    from ..gpu.adapter import adapters
    from ..gpu.cache import cache_folder
    from ..gpu.instance import NO_VALIDATION, has_validation

    for adapter in adapters():
        features = ", ".join(name for name in FEATURES if getattr(adapter.capabilities, name))
        yield Finding(
            f"device {adapter.index}", f"{adapter.name}: {adapter.kind}, {adapter.driver}"
        )
        yield Finding("", f"with {features or 'no optional features'}")
        if adapter.describes_shaders:
            yield Finding("", "its driver gives statistics of shaders: dispatches.statistics()")
    yield Finding("validation", "present" if has_validation() else NO_VALIDATION)
    yield Finding("cache", str(cache_folder()))


def _trial() -> Finding:
    """Run a graph, since a driver may list a device that it cannot use."""
    from ..gpu.adapter import choose
    from ..graph.graph import Graph
    from ..program import compile

    graph, data = Graph(), torch.arange(-3.0, 4.0)
    x = graph.input("x", data.shape)
    graph.output(graph.op("mul", x, x))
    try:
        with compile(graph, fallback="error") as program:
            if not torch.equal(program(data), data * data):
                raise LabError(f"{program.device} gave a wrong result. Update its driver.")
    except LabError as error:
        return Finding("runs on", str(error), blocks=True)
    caveat = ". No GPU was found, so timings will be a CPU's." if choose(None).kind == "CPU" else ""
    return Finding("runs on", program.device + caveat)
