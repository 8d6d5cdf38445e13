"""Made-up devices, and what a dispatch that is lowered for one of them must satisfy."""

import functools
import itertools
import math
import re
from dataclasses import replace

from support import LAYOUTS

from etvk_lab.base.capabilities import Capabilities, Limits
from etvk_lab.base.options import Options
from etvk_lab.codegen import templates
from etvk_lab.compiler.lowering import lower
from etvk_lab.compiler.partition import partition
from etvk_lab.gpu.shaderc import compile_glsl
from etvk_lab.gpu.spirv import shared_bytes
from etvk_lab.graph.examples import example_graph
from etvk_lab.ops.registry import REGISTRY

DESKTOP = Capabilities(
    max_buffer_bytes=2**31,
    max_texture_extent=16384,
    max_workgroup_count=(2**31 - 1, 65535, 65535),
    max_workgroup_size=(1024, 1024, 64),
    max_threads=1024,
    max_shared_bytes=49152,
    max_buffer_bindings=64,
    max_image_bindings=64,
    subgroup_size=32,
    fp16=True,
    int8=True,
    int64=True,
    subgroups=True,
    cooperative_matrix=(16, 16, 16),
    cooperative_matrix2=True,
    keeps_nan=True,
    integer_dot_product=True,
    device_scope=True,
)
ANDROID = DESKTOP.within(Limits.named("android-2022"))
DEVICES = {
    "matrix2": DESKTOP,
    "wave64": replace(
        DESKTOP,
        subgroup_size=64,
        subgroup_sizes=(32, 64),
        pins_subgroups=True,
        cooperative_matrix2=False,
    ),
    # Vulkan's minimums, which are Android 2022's but for smaller textures.
    "bare": replace(
        ANDROID,
        max_texture_extent=256,
        subgroup_size=4,
        keeps_nan=False,
    ),
}
SETTINGS = list(itertools.product(DEVICES, [None, "fp16"], LAYOUTS))
CASES = [(op, case) for op in REGISTRY.values() for case in op.cases]
KERNELS = sorted(templates.SHADERS.glob("*.glsl"))
DEBUG_CODE = re.compile("DEBUG_MODE|GL_EXT_debug_printf|debugPrintf")

EXTENSIONS = {
    "fp16": "float16",
    "int8": "int8",
    "int64": "int64",
    "subgroups": "subgroup",
    "cooperative_matrix": "cooperative_matrix",
    "cooperative_matrix2": "cooperative_matrix2",
}

graph_of = functools.cache(example_graph)
to_spirv = functools.cache(compile_glsl)


def dispatches(op, case, device, **options):
    """Those of a case, in each mode of attention if it has any."""
    for mode in ["staged", "flash"] if re.search("sdpa|attention", op.name) else ["auto"]:
        split = partition(
            graph_of(op, case), Options(attention=mode, fuse=False, **options), device
        )
        assert not split.reasons or not device.int64, split.reasons
        yield from lower(split, {}, {}).dispatches


def lint_launch(dispatch, device):
    assert math.prod(dispatch.threads) <= device.max_threads
    assert dispatch.shader.descriptors.count("buffer") <= device.max_buffer_bindings
    assert dispatch.shader.descriptors.count("image") <= device.max_image_bindings
    if re.search(r"^shared ", dispatch.shader.source, re.MULTILINE):
        assert shared_bytes(to_spirv(dispatch.shader.source, (1, 3))) <= device.max_shared_bytes


def lint(dispatch, device):
    text = dispatch.shader.source
    assert not DEBUG_CODE.search(text)
    lint_launch(dispatch, device)
    for feature, extension in EXTENSIONS.items():
        assert getattr(device, feature) or not re.search(f"#extension .*{extension}", text)
    assert to_spirv(text, (1, 3)).startswith(b"\x03\x02\x23\x07")  # SPIR-V's magic number
