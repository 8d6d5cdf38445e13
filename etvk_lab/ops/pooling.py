"""Max, average and adaptive pooling in 1 to 3 dims."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch.nn import functional

from ..base import dtypes, sizes
from ..codegen.bodies import shader_file
from ..codegen.builder import Builder
from ..codegen.dispatch import Report
from ..codegen.thread_order import each_element
from ..codegen.views import View
from .cases import Case, tensor
from .reduction_kernels import Reduction, as_rows, average, reduce
from .registry import Need, OpFeatures, Spec, register
from .windows import Window, per_axis

_FEATURES = OpFeatures(
    output_dtypes=(dtypes.FLOATS, frozenset({torch.int64})), supports_highdim=True
)
_BYTES_TOO = dtypes.FLOATS | {torch.int8}
_MAX_FEATURES = OpFeatures(_BYTES_TOO, _BYTES_TOO, supports_highdim=True)
_PoolKind = Literal["avg", "max", "max_with_indices"]


class _Pool(NamedTuple):
    """The arguments of any pool. An adaptive one has an `output_size` in place of a window."""

    kind: _PoolKind
    rank: int
    self: Any
    kernel_size: Any = None
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: bool = False
    count_include_pad: bool = False
    divisor_override: int | None = None
    output_size: Any = None

    @property
    def window(self) -> Window | None:
        if self.kernel_size is None:
            return None
        size = per_axis("kernel_size", self.kernel_size, self.rank, 1)
        return Window.of(size, self.stride or size, self.padding, self.dilation)


def _shape(need: Need, call: _Pool) -> Spec | list[Spec]:
    x, rank = call.self, call.rank
    need(len(x.shape) - rank in (1, 2), f"the input must have {rank + 1} or {rank + 2} dims")
    for length in x.shape[-rank - 1 :]:
        need(length > 0, "only the batch may be empty")
    need(call.divisor_override != 0, "the divisor must not be zero")
    if window := call.window:
        fits = all(2 * p <= size for p, size in zip(window.padding, window.size, strict=True))
        need(fits, "the padding may be at most half of the kernel's size")
        space = window.places(need, x.shape[-rank:], call.ceil_mode)
    else:
        wanted = call.output_size
        space = tuple(wanted) if isinstance(wanted, list) else (wanted,) * rank
        need(len(space) == rank, f"output_size must have {rank} lengths")
        for length in space:
            need(length >= 0, "output_size must not be negative")
    spec = Spec((*x.shape[:-rank], *space), x.dtype)
    return [spec, Spec(spec.shape, torch.int64)] if call.kind == "max_with_indices" else spec


def _pool(build: Builder, out: View, call: _Pool, result: str) -> None:
    """`result` is GLSL over a window's `total`, `count`, `peak`, and the `place` of that peak."""
    x, window = call.self, call.window
    if x.rank == call.rank + 1:
        out, x = (view.reshape(1, *view.shape) for view in (out, x))
    if window is None and out.shape[2:] == (1,) * call.rank and result != "place":
        rows = as_rows(x, range(2, x.rank))  # one window is the whole plane, so threads share it
        mean = Reduction("sum", x.dtype, finish=average(rows))
        reduce(build, out, rows, Reduction("max", x.dtype) if result == "peak" else mean)
        return
    body = shader_file(
        "pool",
        window=window,
        space=out.shape[2:],
        pitch=tuple(sizes.product(x.shape[axis + 1 :]) for axis in range(2, x.rank)),
        counts_padding=call.count_include_pad,
        result=result,
    )
    report = Report(
        flops=out.numel * sizes.product(map(sizes.minimum, window.size, x.shape[2:]))
        if window
        else x.numel
    )
    each_element(build, body, {"x": x}, out, report)


def _lower(build: Builder, out: View | tuple[View, View | None], call: _Pool) -> None:
    values, indices = (out, None) if isinstance(out, View) else out
    mean = f"total / float({call.divisor_override or 'count'})"
    _pool(build, values, call, mean if call.kind == "avg" else "peak")
    if indices is not None:
        _pool(build, indices, call, "place")


def _avg_pool3d(x: torch.Tensor, *args: Any) -> torch.Tensor:
    """PyTorch has no CPU kernel for halves."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.ops.aten.avg_pool3d.default(wide, *args).to(x.dtype)


_avg_pool3d._schema = torch.ops.aten.avg_pool3d.default._schema  # type: ignore[attr-defined]

_X = tensor(2, 3, 7, 9)
_LINE, _VOLUME = tensor(2, 3, 11), tensor(2, 4, 5, 6)

_REFERENCES = {
    "avg_pool3d": _avg_pool3d,
    "_adaptive_avg_pool2d": lambda self, output_size: functional.adaptive_avg_pool2d(
        self, output_size
    ),
}
_OPS: list[tuple[str, _PoolKind, int, list[Case]]] = [
    ("max_pool1d", "max", 1, [Case(_LINE, [3], [2], [1])]),
    ("max_pool2d", "max", 2, [Case(tensor(3, 7, 9, low=-9, high=-1), [3], [2], [1])]),
    ("max_pool2d_with_indices", "max_with_indices", 2, [Case(_X, [3, 2], [2], [1], [1, 2], True)]),
    ("max_pool3d_with_indices", "max_with_indices", 3, [Case(_VOLUME, [2])]),
    ("adaptive_max_pool2d", "max_with_indices", 2, [Case(_X, [3, 4])]),
    ("adaptive_max_pool3d", "max_with_indices", 3, [Case(_VOLUME, [1, 2, 4])]),
    ("avg_pool1d", "avg", 1, [Case(_LINE, [4], [3], [1], True, False)]),
    ("avg_pool2d", "avg", 2, [Case(_X, [3, 4], [2, 3], [1, 2], True)]),
    ("avg_pool3d", "avg", 3, [Case(_VOLUME, [2], divisor_override=3)]),
    ("_adaptive_avg_pool2d", "avg", 2, [Case(_X, [3, 11]), Case(_X, [1, 1])]),
    ("_adaptive_avg_pool3d", "avg", 3, [Case(_VOLUME, [1, 2, 4])]),
]
for _name, _kind, _rank, _cases in _OPS:
    register(
        f"aten.{_name}",
        _REFERENCES.get(_name),
        aliases=[f"aten.{_name[1:]}"] if _name.startswith("_") else [],
        features=_MAX_FEATURES if _name == "max_pool2d" else _FEATURES,
        parse=partial(_Pool, _kind, _rank),
        shape=_shape,
        lower=_lower,
        optional_outputs=(1,),
        cases=_cases,
    )
