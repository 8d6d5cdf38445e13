"""Compiles the library's shaders on the default driver, runs none, and lists those that spill.

    python tests/driver_survey.py [--blocks]

So it suits a driver without its hardware: see docs/performance.md. It compiles every op's cases in
both storages, and decoder blocks of real sizes. `--blocks` leaves out the cases.
"""

import sys
from dataclasses import replace

import pandas as pd
import torch
from shader_lint import CASES, KERNELS, dispatches

import etvk_lab as lab
from etvk_lab.base.options import Options
from etvk_lab.compiler.lowering import lower
from etvk_lab.compiler.partition import partition
from etvk_lab.gpu import instance
from etvk_lab.gpu.device import open_device
from etvk_lab.measure.machine_code import statistics
from etvk_lab.runtime.matrix_units import without_matrices

# A layer of Llama 3.2 1B, with a small vocabulary.
CONFIG = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 256,
}
BLOCKS = [
    ("fp16", 64, {}),
    ("fp32", 64, {}),
    ("int4", 64, {}),
    ("fp16", 128, {}),
    ("fp16", 64, {"attention": "staged"}),
    ("fp16", 64, {"storage": "texture"}),
    ("fp16", 64, {"limits": "android-2025"}),  # with few bindings, decoding merges apart
]


def of_blocks(device):
    for weights, head_dim, options in BLOCKS:
        graph = lab.llama(CONFIG | {"head_dim": head_dim}, weights=weights, progress=False)
        split = partition(graph, Options(**options), device)
        for length in (1, 32, 512):
            where = " ".join([weights, f"D={head_dim}", f"S={length}", *options.values()])
            for dispatch in lower(split, {"S": length}, {}).dispatches:
                yield where, dispatch


def of_cases(device):
    for op, case in CASES:
        for storage, precision in (("buffer", "fp16"), ("texture", None)):
            for dispatch in dispatches(op, case, device, precision=precision, storage=storage):
                yield f"{op.name} {storage}", dispatch


def describe(device, where, dispatch):
    numbers = pd.Series(statistics(device, dispatch.shader))
    return {
        "shader": dispatch.shader_name,
        "where": where,
        "lanes": numbers["subgroup_size"],
        "spills": numbers.filter(regex="(?i)spill").sum(),
        "scratch": numbers.filter(regex="(?i)scratch").sum(),
    }


def main():
    torch.set_grad_enabled(False)
    instance.enable_validation()
    device = open_device()
    own = device.adapter.capabilities
    found = [*of_blocks(own), *of_blocks(without_matrices(own))]
    if "--blocks" not in sys.argv:
        found += of_cases(own)
    if not own.cooperative_matrix2:  # that path has helpers that any driver can compile
        helpers = of_blocks(replace(own, cooperative_matrix2=True))
        found += [each for each in helpers if "coopmat" not in each[1].shader.source]
    distinct = {dispatch.shader.source: (where, dispatch) for where, dispatch in found}
    table = pd.DataFrame([describe(device, *each) for each in distinct.values()])
    absent = [path.stem for path in KERNELS if not any(f'"{path.name}"' in s for s in distinct)]
    print(f"{device.adapter.name}, {device.adapter.driver}: {len(table)} shaders compiled.")
    print(f"Not among them: {', '.join(absent)}.")
    spilling = table.query("spills > 0 or scratch > 0").drop_duplicates()
    print(
        spilling.sort_values("shader").to_string(index=False) if len(spilling) else "None spills."
    )
    assert not instance.validation_messages, instance.validation_messages[0]


if __name__ == "__main__":
    main()
