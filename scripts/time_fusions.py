"""Times the fusions of notebook 12 at a model's sizes, without Jupyter."""

import argparse
import json
import sys
from pathlib import Path

import pandas as pd
import torch

NOTEBOOK = Path(__file__).parent.parent / "notebooks" / "12-prototyping-a-fused-op.ipynb"
SHAPES = {
    "add_norm": lambda S: [(S, 4096), (S, 4096), 4096],
    "norm_rope": lambda S: [(1, S, 32, 128), (1, S, 8, 128), 128, 128, (S, 128), (S, 128)],
    "capped_softmax": lambda S: [(1, 8, S, S), (S, S)],
}
PRECISIONS = {"fp32": None, "fp16": "fp16"}


def notebook_ops():
    """`compare` verifies each op, so the cells' own calls of `verify` are left out."""
    namespace = {}
    for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
        if "fusion" in cell["metadata"].get("tags", ()):
            exec("".join(line for line in cell["source"] if ".verify()" not in line), namespace)
    return namespace


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--tokens", type=int, default=2048)
    chosen, ops, rows = parser.parse_args(), notebook_ops(), []
    for name in chosen.ops:
        inputs = [torch.randn(shape) for shape in SHAPES[name](chosen.tokens)]
        for label in chosen.precisions:
            best = ops[name].tune(*inputs, precision=PRECISIONS[label], progress=False).best
            result = ops[name].compare(*inputs, precision=PRECISIONS[label])
            if result.speedup is None:
                sys.exit(repr(result))
            print(f"{label}, {best}: {result.headline}", flush=True)
            rows.append(
                {
                    "op": name,
                    "precision": label,
                    **best,
                    **{f"{row} (us)": time for row, time in result.table.us.items()},
                    "GB/s": result.table.gb_per_s["custom op"],
                    "over unfused": result.speedup,
                    "over built-in": result.speedup_over_builtin,
                }
            )
    print(pd.DataFrame(rows).round(2).to_string(index=False))
    copy = f"a plain copy reaches {result.roofline_peaks.gb_per_s:.0f} GB/s"
    print(f"{result.device}, {chosen.tokens} tokens; {copy}")


if __name__ == "__main__":
    main()
