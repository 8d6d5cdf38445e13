"""What the driver made of a dispatch's shader: registers, spills and instructions."""

from __future__ import annotations

from ..base.errors import LabError
from ..codegen.source import Shader
from ..gpu import executables
from ..gpu.device import Device
from ..gpu.pipelines import Pipeline
from ..runtime.instrumented import ordinary_pipeline

NO_STATISTICS = "offers no statistics or assembly of shaders"


def _captured(device: Device, shader: Shader) -> Pipeline:
    """The shader built again, since a driver describes only what it was asked to beforehand."""
    if not device.adapter.describes_shaders:
        raise LabError(
            f"The driver of {device.adapter.name} {NO_STATISTICS}: it lacks "
            "VK_KHR_pipeline_executable_properties."
        )
    return ordinary_pipeline(device, shader, captures=True)


def statistics(device: Device, shader: Shader) -> dict[str, float]:
    found = executables.statistics(_captured(device, shader))
    return {name: number for name, number in found.items() if "hash" not in name.lower()}


def assembly(device: Device, shader: Shader) -> str:
    if not (listings := executables.listings(_captured(device, shader))):
        raise LabError(f"The driver of {device.adapter.name} offers no assembly of shaders.")
    return listings[-1]
