"""Epilogues: pointwise code that a product, a convolution or a norm runs before it stores."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..base import dtypes
from ..codegen.builder import Builder
from ..codegen.views import View
from .formulas import Step, chain_code, chain_reference, numbered
from .registry import ANY_TENSOR, FLOAT_ROWS, Op


@dataclass(frozen=True)
class Epilogue:
    """GLSL that sets `result` from `product0` and the operands, which broadcast to the output."""

    statement: str = "result = product0;"
    operands: Mapping[str, View] = field(default_factory=dict)

    @property
    def constants(self) -> dict[str, Any]:
        """What `include/epilogue.glsl` needs."""
        return {"epilogue": self.statement, "operands": tuple(self.operands)}

    def after(self, statement: str, **operands: View | None) -> Epilogue:
        """With a statement that updates `product0` first. An operand of None leaves it out."""
        given = {name: view for name, view in operands.items() if view is not None}
        if len(given) < len(operands):
            return self
        return Epilogue(f"{statement}\n{self.statement}", {**given, **self.operands})

    def converted(self, kind: str, expression: str, **operands: View) -> Epilogue:
        """With `product0` first replaced by an expression of it, whose GLSL type is `kind`."""
        inner = textwrap.indent(f"{kind} product0 = converted;\n{self.statement}", "  ")
        statement = f"{kind} converted = {expression};\n{{\n{inner}\n}}"
        return Epilogue(statement, {**operands, **self.operands})


NO_EPILOGUE = Epilogue()


def _reference(
    op: Op, arguments: dict[str, Any], steps: Sequence[Step], operands: Sequence[torch.Tensor]
) -> torch.Tensor:
    result = op.call(arguments)
    products = numbered(result if isinstance(result, list | tuple) else [result], "product")
    return chain_reference(steps, products | numbered(operands))


def _lower(
    build: Builder,
    out: View,
    op: Op,
    arguments: dict[str, Any],
    steps: Sequence[Step],
    operands: Sequence[View],
) -> None:
    assert op.lower
    epilogue = Epilogue(chain_code(steps), numbered(operands))
    op.lower(build, out, *op.gather(arguments), epilogue=epilogue)


WITH_EPILOGUE = Op(
    "fused.product.default", _reference, replace(ANY_TENSOR, supports_prepacking=True), _lower
)
"""A call of any op that `takes_epilogue`, and the pointwise steps after it."""

LINEAR_WITH_EPILOGUE = replace(
    WITH_EPILOGUE,
    name="fused.linear.default",
    features=replace(FLOAT_ROWS, input_dtypes=dtypes.ALL),
)
"""The same for linears, whose kernels need width-packed tensors."""
