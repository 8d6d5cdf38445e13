"""Where an environment keeps Vulkan's parts, on each system.

Conda puts them under `lib` and `share` on Linux and macOS, and under `Library` on Windows.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import MutableMapping
from pathlib import Path

_WINDOWS_PROGRAMS = "Library/bin"
_SHADERC = ("lib/libshaderc*.so*", "lib/libshaderc*.dylib", f"{_WINDOWS_PROGRAMS}/shaderc*.dll")
# By the loader's variable: the manifests' folder, and their names where they lie beside the DLLs.
_MANIFESTS = {
    "VK_ADD_DRIVER_FILES": ("icd.d", "*_icd*.json"),
    "VK_ADD_LAYER_PATH": ("explicit_layer.d", "VkLayer_*.json"),
}


def announce(prefix: Path, variables: MutableMapping[str, str]) -> None:
    """Name an environment's drivers and layers to the loader, which does not look inside one."""
    for variable, (folder, pattern) in _MANIFESTS.items():
        folders = (prefix / root / "vulkan" / folder for root in ("share", "Library/share"))
        found = [*filter(Path.is_dir, folders), *sorted((prefix / _WINDOWS_PROGRAMS).glob(pattern))]
        known = [entry for entry in variables.get(variable, "").split(os.pathsep) if entry]
        if new := [str(path) for path in found if str(path) not in known]:
            variables[variable] = os.pathsep.join(known + new)


def shaderc_libraries(prefix: Path) -> list[str]:
    return [str(path) for pattern in _SHADERC for path in sorted(prefix.glob(pattern))]


def glslc(prefix: Path) -> str | None:
    """The environment's, whether or not it is activated, or else the system's."""
    own = (prefix / "bin" / "glslc", prefix / _WINDOWS_PROGRAMS / "glslc.exe")
    return next((str(path) for path in own if path.is_file()), None) or shutil.which("glslc")
