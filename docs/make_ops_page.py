"""Writes the tables of docs/ops.md from the registry: `./lab python docs/make_ops_page.py`."""

from collections import defaultdict
from pathlib import Path

import torch

from etvk_lab.base import dtypes
from etvk_lab.ops.registry import REGISTRY, Op
from etvk_lab.ops.scalars import on_host

PAGE = Path(__file__).with_name("ops.md")
MARK = "<!-- make_ops_page.py writes everything below. -->"
SETS = {
    dtypes.ALL: "any",
    dtypes.FLOATS: "floats",
    dtypes.NUMBERS: "numbers",
    dtypes.INTEGERS: "integers",
    dtypes.FLOATS | {torch.bool}: "floats or bool",
}
FAMILIES = {
    "formulas": "Pointwise",
    "rms_norm": "Softmax and norms",
    "softmax": "Softmax and norms",
    "sdpa": "Attention",
    "norms": "Softmax and norms",
    "linear": "Matrix products",
    "matmul": "Matrix products",
    "rotary": "Rotary embeddings",
    "quantized_activations": "Quantization",
    "quantized_embedding": "Quantization",
}


def family(op: Op) -> str:
    if op.lower is on_host:
        return "Integers on the host"
    function = op.view or op.lower
    module = getattr(function, "func", function).__module__.rpartition(".")[2]
    return FAMILIES.get(module, module.replace("_", " ").capitalize())


def accepted(op: Op) -> tuple[str, str]:
    features, sets = op.features, op.features.input_dtypes
    sets = [sets] if isinstance(sets, frozenset) else sets
    packings = features.input_packing
    return (
        "; ".join(SETS.get(each) or dtypes.names(each) for each in sets),
        "any" if len(packings) == 3 else ", ".join(sorted(packings)),
    )


def listing(ops: list[Op]) -> str:
    """Each name once, with its overloads."""
    overloads = defaultdict(list)
    for op in sorted(ops, key=lambda op: op.name):
        name, _, overload = op.name.removeprefix("aten.").rpartition(".")
        overloads[name].append(overload)

    def listed(name: str, forms: list[str]) -> str:
        suffix = forms[0] if len(forms) == 1 else f"{{{','.join(forms)}}}"
        return f"`{name}.{suffix}`".replace(".default`", "`")

    return ", ".join(listed(*item) for item in overloads.items())


def page() -> str:
    families, refused = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for op in REGISTRY.values():
        (families[family(op)][accepted(op)] if op.lower else refused[op.unsupported_reason]).append(
            op
        )
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for title, groups in sorted(families.items()):
        lines += ["", f"### {title}", "", "| Ops | Input dtypes | Packing |"]
        lines.append("|---|---|---|")
        lines += [f"| {listing(ops)} | {' | '.join(row)} |" for row, ops in sorted(groups.items())]
    lines += ["", "### Refused by name", "", "| Ops | Reason |", "|---|---|"]
    lines += [f"| {listing(ops)} | {reason} |" for reason, ops in sorted(refused.items())]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
