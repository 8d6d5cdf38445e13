"""All that differs among Linux, macOS and Windows in setting up and finding an environment.

Conda uses `bin`, `lib` and `share` on Linux and macOS, and has them under `Library` on Windows.
`scripts/launch.py` loads this file before there is an environment, so it needs only Python 3.8.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import MutableMapping
from pathlib import Path
from typing import NoReturn

SYSTEM = sys.platform
_GPU_DRIVERS = {"darwin": ["mesa-kosmickrisp"]}
_SHADERC = ("lib/libshaderc*.so*", "lib/libshaderc*.dylib", "Library/bin/shaderc*.dll")
# By the loader's variable: folders of manifests, and manifests that lie among the DLLs.
_MANIFESTS = {
    "VK_ADD_DRIVER_FILES": ("share/vulkan/icd.d", "Library/share/vulkan/icd.d"),
    "VK_ADD_LAYER_PATH": ("share/vulkan/explicit_layer.d", "Library/bin/VkLayer_*.json"),
}
# Where conda keeps the loader, and the variable in which a program looks for libraries.
_LOADERS = {
    "linux": ("lib/libvulkan.so.1", "LD_LIBRARY_PATH"),
    "darwin": ("lib/libvulkan.1.dylib", "DYLD_FALLBACK_LIBRARY_PATH"),
    "win32": ("Library/bin/vulkan-1.dll", "PATH"),
}


def is_conda(prefix: Path) -> bool:
    return (prefix / "conda-meta").is_dir()


def program_folders(prefix: Path) -> list[Path]:
    """What activating an environment would put on PATH. The first holds its Python."""
    if SYSTEM != "win32":
        return [prefix / "bin"]
    scripts = prefix / "Scripts"
    return [prefix, prefix / "Library" / "bin", scripts] if is_conda(prefix) else [scripts]


def python(prefix: Path) -> Path:
    return program_folders(prefix)[0] / _program("python")


def _program(name: str) -> str:
    return f"{name}.exe" if SYSTEM == "win32" else name


def gpu_drivers() -> list[str]:
    """Conda packages to add to environment.yml. Linux and Windows have drivers of their own."""
    return _GPU_DRIVERS.get(SYSTEM, [])


def is_root() -> bool:
    return SYSTEM != "win32" and os.getuid() == 0


def wait_for(command: list[str]) -> int:
    """Run a last command, and leave Ctrl+C to it."""
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command)


def hand_over(command: list[str]) -> NoReturn:
    """Become this command, or on Windows, which has no exec, end as it does."""
    if SYSTEM == "win32":
        sys.exit(wait_for(command))
    os.execv(command[0], command)


def _matches(prefix: Path, patterns: tuple[str, ...]) -> list[str]:
    return [str(path) for pattern in patterns for path in sorted(prefix.glob(pattern))]


def announce_drivers(prefix: Path, variables: MutableMapping[str, str]) -> None:
    """Name an environment's drivers and layers to the loader, which does not look inside one."""
    for variable, patterns in _MANIFESTS.items():
        known = [entry for entry in variables.get(variable, "").split(os.pathsep) if entry]
        if new := [path for path in _matches(prefix, patterns) if path not in known]:
            variables[variable] = os.pathsep.join(known + new)


def lend_loader(prefix: Path, folder: Path, variables: MutableMapping[str, str]) -> None:
    """Let another program use an environment's Vulkan loader and drivers.

    The loader is copied to `folder`, so that its neighbours do not replace the system's libraries.
    """
    announce_drivers(prefix, variables)
    loader, variable = _LOADERS.get(SYSTEM, _LOADERS["linux"])
    if (prefix / loader).is_file():
        shutil.copy(prefix / loader, folder)
        variables[variable] = os.pathsep.join(filter(None, (variables.get(variable), str(folder))))


def shaderc_libraries(prefix: Path) -> list[str]:
    return _matches(prefix, _SHADERC)


def glslc(prefix: Path) -> str | None:
    """The environment's, whether or not it is activated, or else the system's."""
    own = (folder / _program("glslc") for folder in program_folders(prefix))
    return next((str(path) for path in own if path.is_file()), None) or shutil.which("glslc")
