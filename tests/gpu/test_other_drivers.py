"""The kernels on a second driver, and at other subgroup sizes. A process loads its drivers once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

from etvk_lab.gpu.adapter import adapters

pytestmark = pytest.mark.slow
SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")  # from Debian's chromium-common
CHILD = "tests/on_another_driver.py::test_"
SMALL_DEVICES = "tests/codegen/test_small_devices.py::test_"


def run(request, tests, device, subgroup_size, **variables):
    variables |= {"EXPECTED_DEVICE": device, "EXPECTED_SUBGROUP_SIZE": str(subgroup_size)}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    if request.config.getoption("--no-validation"):
        command.append("--no-validation")
    command += [f"{CHILD}the_driver_is_the_one_asked_for", *tests]
    done = subprocess.run(
        command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[:3000]


def missing(driver):
    """A host with a GPU may do without these drivers. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{driver} is not installed")


def on_swiftshader(request, tests):
    if not SWIFTSHADER.exists():
        missing("SwiftShader, from Debian's chromium-common,")
    run(request, tests, "SwiftShader", 4, VK_DRIVER_FILES=str(SWIFTSHADER))


@pytest.mark.large
def test_every_case_on_swiftshader(request):
    on_swiftshader(request, [f"{CHILD}every_case"])


def test_every_lowering_and_a_block_on_swiftshader(request):
    tests = [
        f"{CHILD}a_case_of_every_lowering",
        f"{CHILD}a_block_prefills_and_decodes",
        f"{SMALL_DEVICES}rows_are_reduced_at_any_subgroup_size",
        f"{SMALL_DEVICES}a_block_is_right_at_any_subgroup_size",
        "tests/measure/test_accesses.py::test_a_texture_moves_whole_texels",
        "tests/measure/test_accesses.py::test_a_column_of_a_tile_conflicts_unless_it_is_padded",
    ]
    on_swiftshader(request, tests)


def on_lavapipe(request, tests, bits):
    if not any("llvmpipe" in adapter.name for adapter in adapters()):
        missing("lavapipe")
    variables = {"LP_NATIVE_VECTOR_WIDTH": str(bits), "VK_LOADER_DRIVERS_SELECT": "lvp*"}
    variables["GALLIVM_PERF"] = ""  # with LLVM's optimiser, which `lab test` turns off
    cache = request.getfixturevalue("tmp_path")
    run(request, tests, f"{bits} bits", bits // 32, MESA_SHADER_CACHE_DIR=str(cache), **variables)
    assert not any(cache.glob("*/*/*")), "a process with other vectors would crash on this code"


def test_a_slice_on_lavapipe_with_128_bit_vectors(request):
    tests = [
        f"{CHILD}every_family_in_fp16",
        f"{CHILD}a_block_prefills_and_decodes",
        f"{SMALL_DEVICES}a_users_shader_is_told_the_size_that_it_runs_at",
    ]
    on_lavapipe(request, tests, 128)


def test_lavapipe_with_512_bit_vectors_does_not_crash(request):
    on_lavapipe(request, [f"{CHILD}matrices_that_would_crash_the_driver_are_refused"], 512)
