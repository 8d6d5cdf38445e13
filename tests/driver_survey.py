"""Compiles the library's shaders on the default driver, runs none, and lists those that spill.

    python tests/driver_survey.py [--blocks]

It suits a driver without its hardware: see docs/install.md. `--blocks` leaves out the ops' cases,
and keeps the products and attention of a decoder block of Llama 3.2 1B's sizes.
"""

import re
import sys
from dataclasses import replace

import torch
from test_shader_lint import KERNELS, dispatches, first_case_of_each_shader

import etvk_lab as lab
from etvk_lab.base.options import Options
from etvk_lab.compiler.lowering import lower
from etvk_lab.compiler.partition import partition
from etvk_lab.gpu.device import open_device
from etvk_lab.measure.machine_code import statistics

CONFIG = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 256,
}


def of_blocks(devices):
    for weights in ("fp16", "fp32", "int4"):
        graph = lab.llama(CONFIG, weights=weights, progress=False)
        for device in devices:
            split = partition(graph, Options(), device)
            for length in (1, 32, 512):
                for dispatch in lower(split, {"S": length}, {}).dispatches:
                    yield f"{weights}, S={length}", dispatch


def of_cases(devices):
    for op, case in first_case_of_each_shader().values():
        for device in devices:
            for storage in ("buffer", "texture"):
                for dispatch in dispatches(op, case, device, precision="fp16", storage=storage):
                    yield f"a case, {storage}", dispatch


def main():
    torch.set_grad_enabled(False)
    device = open_device()
    own = device.adapter.capabilities
    print(device.adapter.name, device.adapter.driver, own, sep="\n")
    devices = dict.fromkeys([own, replace(own, cooperative_matrix=None, cooperative_matrix2=False)])
    found = [*of_blocks(devices), *(() if "--blocks" in sys.argv else of_cases(devices))]
    distinct = {dispatch.shader: (where, dispatch) for where, dispatch in found}
    for shader, (where, dispatch) in distinct.items():
        numbers = statistics(device, shader, robust=False)
        spills = {
            name: n for name, n in numbers.items() if n and re.search("(?i)spill|scratch", name)
        }
        if spills:
            print(f"{dispatch.kernel} ({where}), {numbers['subgroup_size']} lanes: {spills}")
    sources = "".join(shader.source for shader in distinct)
    absent = [path.name for path in KERNELS if f'"{path.name}"' not in sources]
    print(f"{len(distinct)} shaders compiled. Not among them: {', '.join(absent)}")


if __name__ == "__main__":
    main()
