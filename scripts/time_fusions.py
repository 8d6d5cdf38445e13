"""Times the three fusions of notebook 08 at a model's sizes, without Jupyter.

python scripts/time_fusions.py [tokens]
"""

import json
import sys
from pathlib import Path

import pandas as pd
import torch

notebook = Path(__file__).parent.parent / "notebooks" / "08-prototyping-a-fused-op.ipynb"
ops = {}
for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"]:
    if "fusion" in cell["metadata"].get("tags", ()):
        exec("".join(cell["source"]), ops)

S = int(sys.argv[1]) if len(sys.argv) > 1 else 2048
SHAPES = {
    "add_norm": [(S, 4096), (S, 4096), 4096],
    "norm_rope": [(1, S, 32, 128), (1, S, 8, 128), 128, 128, (S, 128), (S, 128)],
    "capped_softmax": [(1, 8, S, S), (S, S)],
}
rows = []
for name, shapes in SHAPES.items():
    inputs = [torch.randn(shape) for shape in shapes]
    for precision in (None, "fp16"):
        best = ops[name].tune(*inputs, precision=precision, progress=False).best
        result = ops[name].compare(*inputs, precision=precision)
        if not result.ok or result.speedup is None:
            sys.exit(repr(result))
        rows.append(
            {
                "op": name,
                "precision": precision or "fp32",
                **best,
                **{f"{label} (us)": time for label, time in result.table.us.items()},
                "GB/s": result.table.gb_per_s["custom op"],
                "over unfused": result.speedup,
                "over built-in": result.speedup_over_builtin,
            }
        )
print(f"{result.device}, {S} tokens; a plain copy reaches {result.ceilings.gb_per_s:.0f} GB/s")
print(pd.DataFrame(rows).round(2).to_string(index=False))
