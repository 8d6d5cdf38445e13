"""Records a fault of ExecuTorch's runtime and its workarounds, for the notebook on phones.

python scripts/record_fault.py path/to/executor_runner
"""

import sys
from pathlib import Path

import torch

import etvk_lab as lab

FOLDER = Path(__file__).parent.parent / "data" / "native"

graph = lab.Graph()
q, k, v = (graph.input(name, (1, 2, 5, 8)) for name in "qkv")
scores = graph.op("matmul", q, graph.op("transpose", k, -1, -2), name="scores")
graph.output(graph.op("matmul", graph.op("softmax", scores, -1), v, name="mixed"))

torch.manual_seed(0)
with lab.native(graph, sys.argv[1], storage="texture") as native:
    report = native.check(*torch.randn(3, 1, 2, 5, 8))
    print(report)
    columns = ["node", "own_error", "total_error", "ok", "note"]
    report.table[columns].to_csv(FOLDER / "softmax-check.csv", index=False, float_format="%.2g")
    cures = report.workarounds()
    cures.to_csv(FOLDER / "softmax-workarounds.csv", index=False, float_format="%.2g")
