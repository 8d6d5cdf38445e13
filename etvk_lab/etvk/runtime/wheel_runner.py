"""`executor_runner`'s command line over ExecuTorch's Python runtime, as a script of its own.

It adds one thing: in server mode, a line may hold the inputs' shapes as JSON.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    for flag in ("model_path", "data_path", "inputs", "output_file", "etdump_path"):
        parser.add_argument(f"--{flag}")
    parser.add_argument("--method_name", default="forward")
    parser.add_argument("--num_executions", type=int, default=1)
    parser.add_argument("--server_mode", action="store_true")
    return parser


def _input(declared: Any, data: bytes, shape: Sequence[int] | None) -> object:
    from executorch.exir import schema
    from executorch.exir.tensor import get_scalar_type

    if isinstance(declared, schema.Tensor):
        raw = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
        order, lengths = list(declared.dim_order), shape or declared.sizes
        ordered = raw.view(get_scalar_type(declared.scalar_type)).view([lengths[d] for d in order])
        return ordered.permute(np.argsort(order).tolist())
    kinds = {schema.Int: np.int64, schema.Double: np.float64, schema.Bool: np.bool_}
    kind = kinds.get(type(declared))
    return np.frombuffer(data, kind).item() if kind else None


def main(words: Sequence[str], lines: Iterable[str], folder: Path = Path()) -> None:
    from executorch.exir._serialize._program import deserialize_pte_binary
    from executorch.runtime import Runtime

    flags = _parser().parse_args(words)
    model = folder / flags.model_path
    plans = deserialize_pte_binary(model.read_bytes()).program.execution_plan
    plan = next(plan for plan in plans if plan.name == flags.method_name)
    program = Runtime.get().load_program(
        model,
        enable_etdump=bool(flags.etdump_path),
        data_path=flags.data_path and folder / flags.data_path,
    )
    method = program.load_method(flags.method_name)
    files = [folder / name for name in (flags.inputs or "").split(",") if name]
    for line in lines if flags.server_mode else [""] * flags.num_executions:
        shapes = json.loads(line.strip() or "{}")
        inputs = [
            _input(plan.values[index].val, file.read_bytes(), shapes.get(str(index)))
            for index, file in zip(plan.inputs, files, strict=True)
        ]
        for index, output in enumerate(method.execute(inputs)):
            if isinstance(output, torch.Tensor):
                ordered = output.permute(list(plan.values[plan.outputs[index]].val.dim_order))
                raw = ordered.contiguous().flatten().view(torch.uint8).numpy()
                (folder / f"{flags.output_file}-{index}.bin").write_bytes(raw.tobytes())
                if not output.numel():
                    print(f"OutputX {index}: tensor(sizes={list(output.shape)}, [])")
    if flags.etdump_path:
        dump = folder / flags.etdump_path
        program.write_etdump_result_to_file(str(dump), str(dump.with_suffix(".debug")))


if __name__ == "__main__":
    main(sys.argv[1:], sys.stdin)
