"""Max, average and adaptive pooling in 1 to 3 dims."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..base import dtypes, sizes
from ..codegen.builder import Builder
from ..codegen.views import View
from .cases import Case, tensor
from .reduction_kernels import Fold, as_rows, average, reduce
from .registry import Need, OpFeatures, Spec, register
from .windows import Window, per_axis

_FEATURES = OpFeatures(
    output_dtypes=(dtypes.FLOATS, frozenset({torch.int64})), supports_highdim=True
)


def _window(rank: int, given: dict[str, Any]) -> Window | None:
    """None for an adaptive pool."""
    if "kernel_size" not in given:
        return None
    size = per_axis("kernel_size", given["kernel_size"], rank, 1)
    return Window.of(size, given["stride"] or size, given["padding"], given.get("dilation", 1))


def _shape(need: Need, rank: int, x: Any, given: dict[str, Any]) -> Spec:
    need(len(x.shape) - rank in (1, 2), f"the input must have {rank + 1} or {rank + 2} dims")
    need(0 not in x.shape[-rank - 1 :], "only the batch may be empty")
    need(given.get("divisor_override") != 0, "the divisor must not be zero")
    if window := _window(rank, given):
        fits = all(2 * p <= size for p, size in zip(window.padding, window.size, strict=True))
        need(fits, "the padding may be at most half of the kernel's size")
        space = window.places(need, x.shape[-rank:], given["ceil_mode"])
    else:
        wanted = given["output_size"]
        space = tuple(wanted) if isinstance(wanted, list) else (wanted,) * rank
        need(len(space) == rank, f"output_size must have {rank} lengths")
        for length in space:
            need(length >= 0, "output_size must not be negative")
    return Spec((*x.shape[:-rank], *space), x.dtype)


def _pool(
    build: Builder, out: View, x: View, rank: int, result: str, given: dict[str, Any]
) -> None:
    if x.rank == rank + 1:
        out, x = (view.reshape(1, *view.shape) for view in (out, x))
    window = _window(rank, given)
    if window is None and out.shape[2:] == (1,) * rank and result != "place":
        rows = as_rows(x, range(2, x.rank))  # one window is the whole plane, so a team shares it
        mean = Fold("sum", x.dtype, finish=average(rows))
        reduce(build, out, rows, Fold("max", x.dtype) if result == "peak" else mean)
        return
    build.map(
        "pool",
        out,
        {"x": x},
        window=window,
        space=out.shape[2:],
        pitch=tuple(sizes.product(x.shape[axis + 1 :]) for axis in range(2, x.rank)),
        counts_padding=bool(given.get("count_include_pad")),
        result=result,
        flops=out.numel * sizes.product(window.size) if window else x.numel,
    )


def _pool_op(name: str, rank: int, *cases: Case, indices: bool = False, **fields: Any) -> None:
    def named(arguments: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(op.signature.parameters, arguments, strict=True))

    def shape(need: Need, *arguments: Any) -> Spec | list[Spec]:
        spec = _shape(need, rank, arguments[0], named(arguments))
        return [spec, Spec(spec.shape, torch.int64)] if indices else spec

    def lower(build: Builder, out: Any, *arguments: Any) -> None:
        given = named(arguments)
        mean = f"total / float({given.get('divisor_override') or 'count'})"
        results = ("peak", "place") if "max" in name else (mean,)
        for view, result in zip(out if indices else [out], results, strict=False):
            if view is not None:
                _pool(build, view, arguments[0], rank, result, given)

    op = register(
        f"aten.{name}",
        features=_FEATURES,
        shape=shape,
        lower=lower,
        optional_outputs=(1,),
        cases=cases,
        **fields,
    )


def _avg_pool3d(x: torch.Tensor, *args: Any) -> torch.Tensor:
    """PyTorch has no CPU kernel for halves."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.ops.aten.avg_pool3d.default(wide, *args).to(x.dtype)


_avg_pool3d._schema = torch.ops.aten.avg_pool3d.default._schema  # type: ignore[attr-defined]

_X = tensor(2, 3, 7, 9)
_LINE, _VOLUME = tensor(2, 3, 11), tensor(2, 4, 5, 6)

_pool_op("max_pool1d", 1, Case(_LINE, [3], [2], [1]))
_pool_op("max_pool2d", 2, Case(tensor(3, 7, 9, low=-9, high=-1), [3], [2], [1]))
_pool_op("max_pool2d_with_indices", 2, Case(_X, [3, 2], [2], [1], [1, 2], True), indices=True)
_pool_op("max_pool3d_with_indices", 3, Case(_VOLUME, [2]), indices=True)
_pool_op("adaptive_max_pool2d", 2, Case(_X, [3, 4]), indices=True)
_pool_op("avg_pool1d", 1, Case(_LINE, [4], [3], [1], True, False))
_pool_op("avg_pool2d", 2, Case(_X, [3, 4], [2, 3], [1, 2], True))
_pool_op("avg_pool3d", 3, Case(_VOLUME, [2], divisor_override=3), reference=_avg_pool3d)
_pool_op(
    "_adaptive_avg_pool2d",
    2,
    Case(_X, [3, 11]),
    Case(_X, [1, 1]),
    reference=lambda self, output_size: torch.nn.functional.adaptive_avg_pool2d(self, output_size),
    aliases=["aten.adaptive_avg_pool2d"],
)
_pool_op("_adaptive_avg_pool3d", 3, Case(_VOLUME, [1, 2, 4]), aliases=["aten.adaptive_avg_pool3d"])
