"""Matrix products other than `linear`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from ..base import dtypes, sizes
from ..base.sizes import Size
from ..codegen import glsl
from ..codegen.builder import Builder, is_constant
from ..codegen.views import View, lanes
from .aligned_operands import in_rows
from .cases import Case, tensor, weight
from .epilogues import NO_EPILOGUE, Epilogue
from .linear import linear, lower_linear
from .matmul_kernels import MATVEC_ROWS, Weights, multiply
from .registry import FLOAT_ROWS, Need, Operand, Spec, register


def contract(build: Builder, out: View, left: View, right: View, epilogue: Epilogue) -> None:
    """out[b, m, n] = epilogue(sum over k of left[b, m, k] * right[b, n, k]), in any shape.

    The kernels suit few rows and write along n, so the operands change places where that helps.
    """
    shape = (*left.shape[:2], right.shape[1])
    views = {name: view.broadcast(*out.shape) for name, view in epilogue.operands.items()}
    views = {name: view.reshape(*shape) for name, view in {**views, "out": out}.items()}
    transposed = {name: view.permute(0, 2, 1) for name, view in views.items()}
    rows, columns = (sizes.largest(size) > MATVEC_ROWS for size in shape[1:])
    if rows and (not columns or _in_texels(transposed["out"]) > _in_texels(views["out"])):
        left, right, views = right, left, transposed
    multiply(build, views.pop("out"), left, Weights(right), Epilogue(epilogue.statement, views))


def row_sums(build: Builder, weights: View) -> View:
    """Of constant int8 weights [..., K], since sum((x - zero) * w) = sum(x * w) - zero * sum(w)."""
    return build.prepack(
        "sums", [weights], weights.shape[:-1], torch.int32, lambda w: w.sum(-1, dtype=torch.int32)
    )


def _in_texels(view: View) -> bool:
    return lanes(view.format, view.shape, view.address) != "apart"


def _prepacked(build: Builder, view: View) -> View:
    """A constant with K along its aligned rows. Any other operand is read as it lies."""
    if not is_constant(view) or 0 in view.shape:
        return view
    return in_rows(build, view)


def _matmul(build: Builder, out: View, a: View, b: View, epilogue: Epilogue = NO_EPILOGUE) -> None:
    a = a if a.rank > 1 else a.reshape(1, *a.shape)
    b = _prepacked(build, b.move_last(-2) if b.rank > 1 else b.reshape(1, *b.shape))
    if b.rank == 2:  # one matrix serves every batch, so the batches are simply more rows
        a = a.rows()
    batch = sizes.broadcast(a.shape[:-2], b.shape[:-2])
    a, b = (
        view.broadcast(*batch, *view.shape[-2:]).reshape(sizes.product(batch), *view.shape[-2:])
        for view in (a, b)
    )
    contract(build, out, a, b, epilogue)


def _addmm(
    build: Builder,
    out: View,
    bias: View,
    a: View,
    b: View,
    beta: Size,
    alpha: Size,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    scale, factor = (glsl.constant(number, torch.float32) for number in (alpha, beta))
    # With beta = 0 the bias is not read, so its NaNs do not spread.
    epilogue = epilogue.after(f"product0 += {factor} * bias;", bias=None if beta == 0 else bias)
    _matmul(build, out, a, b, epilogue if alpha == 1 else epilogue.after(f"product0 *= {scale};"))


for _name, _lower, *_cases in [
    ("mm", _matmul, Case(tensor(9, 37), weight(37, 13))),
    ("bmm", _matmul, Case(tensor(3, 9, 7), tensor(3, 7, 13))),
    (
        "matmul",
        _matmul,
        Case(tensor(2, 1, 3, 5), tensor(3, 5, 7)),
        Case(tensor(2, 9, 5), tensor(5)),
    ),
    ("addmm", _addmm, Case(weight(13), tensor(3, 24), weight(24, 13))),
    ("baddbmm", _addmm, Case(tensor(5, 1), tensor(2, 5, 7), tensor(2, 7, 6), beta=-2, alpha=0.5)),
]:
    register(f"aten.{_name}", features=FLOAT_ROWS, lower=_lower, takes_epilogue=True, cases=_cases)


# Weights quantised with one scale for each output channel


def _per_channel_shape(per_byte: int) -> Callable[..., Spec]:
    def shape(need: Need, x: Operand, weights: Operand, scales: Operand) -> Spec:
        need(len(weights.shape) == 2 and len(x.shape) > 0, "it takes x [..., K] and a matrix")
        columns, depth = weights.shape[0], per_byte * weights.shape[1]
        message = f"the input {sizes.show_shape(x.shape)} must end in the weight's K, {depth}"
        need(sizes.equal(sizes.round_up(x.shape[-1], per_byte), depth), message)
        need(scales.shape == (columns,), f"the scales must be [{columns}]")
        return Spec((*x.shape[:-1], columns), x.dtype)

    return shape


def _int8_reference(self: torch.Tensor, mat2: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """PyTorch's own CPU kernel assumes that K is a multiple of its vector width."""
    return (linear(self.float(), mat2) * scales).to(self.dtype)


def _int8(
    build: Builder,
    out: View,
    x: View,
    weights: View,
    scales: View,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    epilogue = epilogue.after("product0 *= scale;", scale=scales)
    _matmul(build, out, x, weights.permute(1, 0), epilogue)


def linear_qcs4w(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Bytes [N, K / 2] hold two weights each, offset by 8, the high half first."""
    packed = weight.view(torch.uint8)
    values = torch.stack((packed >> 4, packed & 15), -1).flatten(-2).float() - 8
    return (linear(x.float(), values[:, : x.shape[-1]]) * scales).to(x.dtype)


def _int4(build: Builder, out: View, x: View, weights: View, scales: View) -> None:
    columns, length = weights.shape
    words = sizes.round_up(sizes.divide_up(length, 4), 4)

    def pack(data: torch.Tensor) -> torch.Tensor:
        data = data.view(torch.uint8)
        padding = (0, 4 * words - length)
        return torch.nn.functional.pad(data >> 4 | data << 4, padding, value=0x88).view(torch.int32)

    values = build.prepack("swapped_words", [weights], (1, columns, words), torch.int32, pack)
    one_group = Weights(values, scales.reshape(columns, 1), sizes.round_up(2 * length, 4))
    lower_linear(build, out, x, one_group, [None])


register(
    "aten._weight_int8pack_mm",
    _int8_reference,
    lower=_int8,
    takes_epilogue=True,
    cases=[
        Case(tensor(2, 37), weight(13, 37, dtype=torch.int8, low=-128, high=128), weight(13)),
        Case(tensor(9, 32), weight(7, 32, dtype=torch.int8, low=-128, high=128), weight(7)),
    ],
    shape=_per_channel_shape(1),
    features=replace(
        FLOAT_ROWS, input_dtypes=(dtypes.FLOATS, frozenset({torch.int8}), dtypes.FLOATS)
    ),
)
register(
    "et_vk.linear_qcs4w",
    linear_qcs4w,
    lower=_int4,
    shape=_per_channel_shape(2),
    features=replace(
        FLOAT_ROWS,
        input_dtypes=(dtypes.FLOATS, frozenset({torch.int8, torch.uint8}), dtypes.FLOATS),
        check=lambda x, w, _: None if w.kind == "constant" else "its weights must be a constant",
    ),
    cases=[
        Case(tensor(1, 64), weight(13, 32, dtype=torch.uint8, low=0, high=256), weight(13)),
        Case(tensor(9, 29), weight(7, 15, dtype=torch.uint8, low=0, high=256), weight(7)),
    ],
)
