"""The counts of small shaders, against what Nsight Compute measures of their twins in CUDA."""

import io
import shutil
import subprocess

import pandas as pd
import pytest
import torch
from prototypes import forget_ops  # noqa: F401

import etvk_lab as lab

pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(not shutil.which("ncu") or not shutil.which("nvcc"), reason="needs CUDA"),
]
GROUPS, THREADS = 16, 256
TILE = """shared float tile[32][{}];
int column = THREAD % 32, first = 1024 * GROUP.x;
for (int row = THREAD / 32; row < 32; row += 8)
  tile[row][column] = x_load(first + 32 * row + column);
barrier();
for (int row = THREAD / 32; row < 32; row += 8)
  out_store(first + 32 * row + column, tile[column][row]);"""
# Each text is both GLSL and, after `CUDA`, C++.
KERNELS = {
    "copy": "out_store(GLOBAL.x, x_load(GLOBAL.x));",
    "stride_3": "out_store(GLOBAL.x, x_load(3 * GLOBAL.x));",
    "misaligned": "if (THREAD % 32 < 20) out_store(GLOBAL.x + 5, x_load(GLOBAL.x + 1));",
    "transpose": "out_store(GLOBAL.x % 64 * 64 + GLOBAL.x / 64, x_load(GLOBAL.x));",
    "tile_32": TILE.format(32),
    "tile_33": TILE.format(33),
    "tree": """shared float slots[256];
    slots[THREAD] = x_load(GLOBAL.x);
    for (int gap = 1; gap < 256; gap *= 2) {
      barrier();
      int at = 2 * gap * THREAD;
      if (at < 256) slots[at] += slots[at + gap];
    }
    barrier();
    if (THREAD == 0) out_store(GROUP.x, slots[0]);""",
}
# Volatile, so that the compiler keeps each access as it is written, and joins none with another.
CUDA = """#define shared __shared__ volatile
#define barrier __syncthreads
#define THREAD int(threadIdx.x)
#define GROUP blockIdx
#define GLOBAL make_int1(blockIdx.x * blockDim.x + threadIdx.x)
#define x_load(i) x[i]
#define out_store(i, value) out[i] = value
"""
METRICS = {
    f"{name} {action}": f"{metric}_op_{short}.sum"
    for name, metric in {
        "requests": "l1tex__t_requests_pipe_lsu_mem_global",
        "sectors": "l1tex__t_sectors_pipe_lsu_mem_global",
        "passes": "l1tex__data_pipe_lsu_wavefronts_mem_shared",
    }.items()
    for action, short in {"load": "ld", "store": "st"}.items()
}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    kernels = (
        f'extern "C" __global__ void {name}(float* x, float* out) {{\n{body}\n}}\n'
        for name, body in KERNELS.items()
    )
    launches = "".join(f"{name}<<<{GROUPS}, {THREADS}>>>(x, x + 65536);" for name in KERNELS)
    main = f"float* x; cudaMalloc(&x, 1 << 20); {launches} return cudaDeviceSynchronize();"
    (folder / "twins.cu").write_text(f"{CUDA}{''.join(kernels)}int main() {{ {main} }}\n")
    subprocess.run(["nvcc", "-arch=native", "-o", "twins", "twins.cu"], cwd=folder, check=True)
    options = ["--csv", "--clock-control", "none", "--metrics", ",".join(METRICS.values())]
    text = subprocess.check_output(["ncu", *options, folder / "twins"], text=True)
    table = pd.read_csv(io.StringIO(text[text.index('"ID"') :]), thousands=",")
    return table.set_index(["Kernel Name", "Metric Name"])["Metric Value"]


def counts(name):
    @lab.custom_op(glsl=KERNELS[name], threads=GROUPS * THREADS, workgroup=THREADS)
    def twin(x):
        return x.clone()

    table, found = twin.accesses(torch.ones(1024 * GROUPS)).table, {}
    for action, rows in table.groupby("action"):
        found[f"requests {action}"] = rows["requests"][rows["bank_passes"].isna()].sum()
        found[f"sectors {action}"] = rows["bytes_moved"].sum() // 32
        found[f"passes {action}"] = round((rows["requests"] * rows["bank_passes"]).sum())
    return found


@pytest.mark.parametrize("name", KERNELS)
def test_requests_sectors_and_bank_passes_are_the_hardwares(measured, name):
    assert counts(name) == {key: measured[name, metric] for key, metric in METRICS.items()}
