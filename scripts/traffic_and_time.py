"""Sets each kernel's counted traffic beside its time, to see where one predicts the other.

    python scripts/traffic_and_time.py [SIDE]

SIDE is 4096 by default, which makes the tensors larger than a GPU's cache.
"""

import sys

import torch

import etvk_lab as lab

SIDE = int(sys.argv[1]) if sys.argv[1:] else 4096
LAYOUTS = [{"storage": s, "packing": p} for s in ("buffer", "texture") for p in ("width", "height")]
TILE = """shared float tile[32][{}];
int column = THREAD % 32, across = x_columns / 32;
int top = GROUP.x / across * 32, left = GROUP.x % across * 32;
for (int row = THREAD / 32; row < 32; row += 8)
  tile[row][column] = x_load(top + row, left + column);
barrier();
for (int row = THREAD / 32; row < 32; row += 8)
  out_store(left + row, top + column, tile[column][row]);"""


def graph_of(op, *shapes, weight=None):
    g = lab.Graph()
    inputs = [g.input(f"x{place}", shape) for place, shape in enumerate(shapes)]
    g.output(g.op(op, *inputs, *([] if weight is None else [g.constant("weight", weight)])))
    return g


def custom(glsl, function, shape, threads):
    @lab.custom_op(glsl=glsl, threads=threads, example=(torch.ones(shape),))
    def kernel(x):
        return function(x)

    return graph_of(kernel.definition, shape)


def strided(stride):
    glsl, count = f"out_store(GLOBAL.x, x_load({stride} * GLOBAL.x));", SIDE**2 // 2
    return custom(glsl, lambda x: x[::stride] + 0, (stride * count,), count)


def sum_of_eight(index, length):
    glsl = f"float sum = 0.0; for (int i = 0; i < 8; i++) sum += x_load({index});"
    glsl += "out_store(GLOBAL.x, sum);"
    return custom(glsl, lambda x: x[: SIDE**2 // 4] + 0, (length,), SIDE**2 // 4)


def variants():
    for stride in (1, 2, 4, 8):
        yield "strided copy", f"stride {stride}", strided(stride), {}
    square, direct = (SIDE, SIDE), "int i = GLOBAL.x / x_columns, j = GLOBAL.x % x_columns;"
    direct += "out_store(j, i, x_load(i, j));"
    yield "transpose", "direct", custom(direct, torch.t, square, SIDE**2), {}
    for pitch in (32, 33):
        graph = custom(TILE.format(pitch), torch.t, square, SIDE**2 // 4)
        yield "transpose", f"tile[32][{pitch}]", graph, {}
    for name, index, length in [
        ("far apart", "GLOBAL.x + i * out_numel", 2 * SIDE**2),
        ("adjacent", "8 * GLOBAL.x + i", 2 * SIDE**2),
        ("a sliding window", "GLOBAL.x + i", SIDE**2 // 4 + 8),
    ]:
        yield "sum of eight", name, sum_of_eight(index, length), {}
    graph = graph_of("linear", (1, 2 * SIDE), weight=torch.randn(2 * SIDE, 2 * SIDE))
    for precision in (None, "fp16"):
        yield "linear of one row", precision or "fp32", graph, {"precision": precision}
    half = (SIDE // 2, SIDE // 2)
    for name, graph in {
        "rms_norm": graph_of("et_vk.rms_norm", square),
        "linear of many rows": graph_of("linear", half, weight=torch.randn(half)),
        "the tour's block": lab.llama_block(),
    }.items():
        for layout in LAYOUTS:
            yield name, "{packing}-packed {storage}".format(**layout), graph, layout


if __name__ == "__main__":
    for kernel, variant, graph, options in variants():
        with lab.compile(graph, fallback="error", **options) as program:
            inputs = program.example_inputs()
            counts, profile = program.accesses(*inputs), program.profile(*inputs)
            passes = counts.table["bank_passes"].fillna(0).max()
            figures = f"{counts.bytes_moved / 2**20:.4g} MiB, {passes:.3g} bank passes at most"
            time = f"{1000 * profile.gpu_ms:.1f} ± {1000 * profile.gpu_spread_ms:.1f} µs"
            print(f"{kernel}, {variant}: {figures}, {time}", *counts.notes, flush=True)
    print(program.device)
