"""GLSL to SPIR-V: inside this process through libshaderc, or else through its `glslc` command."""

from __future__ import annotations

import ctypes.util
import functools
import subprocess
import sys
from pathlib import Path
from typing import Any

import cffi

from ..base import platforms
from ..base.errors import LabError

_ffi = cffi.FFI()
_ffi.cdef("""
    void* shaderc_compiler_initialize(void);
    void* shaderc_compile_options_initialize(void);
    void shaderc_compile_options_set_target_env(void*, int, uint32_t);
    void shaderc_compile_options_set_generate_debug_info(void*);
    void shaderc_compile_options_release(void*);
    void* shaderc_compile_into_spv(
        void*, const char*, size_t, int, const char*, const char*, void*);
    int shaderc_result_get_compilation_status(void*);
    size_t shaderc_result_get_length(void*);
    const char* shaderc_result_get_bytes(void*);
    const char* shaderc_result_get_error_message(void*);
    void shaderc_result_release(void*);
""")
_COMPUTE_SHADER = 2
_VULKAN = 0


class ShaderError(LabError):
    """GLSL that does not compile. `log` is the compiler's own report."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


@functools.cache
def _library() -> tuple[Any, Any] | None:
    environment = platforms.shaderc_libraries(Path(sys.prefix))
    for name in (*environment, "libshaderc.so.1", "shaderc_shared"):
        try:
            library = _ffi.dlopen(name if "." in name else ctypes.util.find_library(name) or name)
            return library, library.shaderc_compiler_initialize()
        except (OSError, AttributeError):
            continue
    return None


def _refusal(log: bytes) -> ShaderError:
    report = log.decode(errors="replace").strip()
    return ShaderError(f"The shader does not compile:\n{report}", report)


def compiler_name() -> str:
    return "libshaderc" if _library() else "glslc, which is slower than libshaderc"


@functools.lru_cache(maxsize=64)
def compile_glsl(source: str, vulkan: tuple[int, int] = (1, 2), debug: bool = False) -> bytes:
    """With `debug`, the module says which line each instruction came from."""
    # Debian 12's libshaderc cannot be loaded: it leaves glslang's symbols for glslc to supply.
    found = _library()
    return (
        _in_process(*found, source, vulkan, debug) if found else _with_glslc(source, vulkan, debug)
    )


def _with_glslc(source: str, vulkan: tuple[int, int], debug: bool) -> bytes:
    if not (glslc := platforms.glslc(Path(sys.prefix))):
        raise LabError(
            "The shader compiler is missing: `apt install glslc`, conda-forge's `shaderc`, or "
            "the Vulkan SDK provides it."
        )
    target = f"--target-env=vulkan{vulkan[0]}.{vulkan[1]}"
    command = [glslc, "-fshader-stage=compute", target, *["-g"] * debug, "-o", "-", "-"]
    done = subprocess.run(command, input=source.encode(), capture_output=True)
    if done.returncode:
        raise _refusal(done.stderr.replace(b"<stdin>", b"generated"))
    return done.stdout


def _in_process(
    library: Any, compiler: Any, source: str, vulkan: tuple[int, int], debug: bool
) -> bytes:
    options = library.shaderc_compile_options_initialize()
    library.shaderc_compile_options_set_target_env(
        options, _VULKAN, vulkan[0] << 22 | vulkan[1] << 12
    )
    if debug:
        library.shaderc_compile_options_set_generate_debug_info(options)
    code = source.encode()
    result = library.shaderc_compile_into_spv(
        compiler, code, len(code), _COMPUTE_SHADER, b"generated", b"main", options
    )
    try:
        if library.shaderc_result_get_compilation_status(result):
            raise _refusal(_ffi.string(library.shaderc_result_get_error_message(result)))
        length = library.shaderc_result_get_length(result)
        return bytes(_ffi.buffer(library.shaderc_result_get_bytes(result), length))
    finally:
        library.shaderc_result_release(result)
        library.shaderc_compile_options_release(options)
