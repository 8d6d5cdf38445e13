"""What ExecuTorch's partitioner accepts, and ET-VK's runtime aborts on or misreads.

Each row was read from the runtime's source at cff6f4dd (August 2026, between 1.4.1 and 1.5.1).
A file does not say which runtime will load it, so every row applies to every file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from ...base import sizes
from ...base.options import Layout, Storage
from ...graph.nodes import leaves
from ...importers.pte import Method
from ...importers.pte.files import Body, Call, DelegateCall, Members, Stored, SymInt

_EXACT_IN_FLOAT = 1 << 24
_HALF, _FLOAT, _INT, _BOOL = torch.float16, torch.float32, torch.int32, torch.bool
_CASTS = {_INT: (_FLOAT, _HALF), _BOOL: (_FLOAT, _HALF, _INT), torch.uint8: (_FLOAT, _HALF, _INT)}
_CASTS |= {_FLOAT: (_INT, _HALF), _HALF: (_FLOAT, _INT)}


@dataclass(frozen=True)
class Site:
    """A call in a delegate, or one that may go there. Index it for its arguments.

    Its tensors have no layout until the file is written.
    """

    op: str
    """Without its namespace, or its overload if that is `default`."""
    arguments: list[Any]
    out: Any
    """Its first result."""
    dynamic: bool

    def __getitem__(self, place: int) -> Any:
        return self.arguments[place]

    @property
    def rank(self) -> int:
        return len(self[0].shape)

    @property
    def tensors(self) -> list[Stored]:
        return [each for each in leaves([self.arguments, self.out]) if isinstance(each, Stored)]

    def stored_as(self, storage: Storage) -> bool:
        return self[0].layout is not None and self[0].layout.storage == storage

    def lacks_constant(self, *places: int) -> bool:
        return any(self[place] is not None and self[place].data is None for place in places)

    @property
    def axes(self) -> list[int]:
        """Those that its second argument names, counted from the front. None means all."""
        given = [dim for dim in leaves(self[1]) if dim is not None]
        return [dim % max(self.rank, 1) for dim in given] or list(range(self.rank))


class Gap(NamedTuple):
    ops: str
    """Their names, or "*" for all."""
    effect: Literal["aborts on", "misreads"]
    what: str
    source: str
    """In `backends/vulkan/runtime/graph/ops`."""
    applies: Callable[[Site], object] = lambda site: True
    versions: str = "cff6f4dd; no later fix is known"

    @property
    def reason(self) -> str:
        return f"ET-VK {self.effect} {self.what} ({self.source}, at {self.versions})"


def _runs_across_batches(site: Site) -> bool:
    """A texture stacks its batches along the channels."""
    return site.rank == 4 and (0 in site.axes or (1 in site.axes and site[0].shape[0] > 1))


def _is_irreducible(site: Site) -> bool:
    if site.axes == [site.rank - 1]:
        return site[1] == [] or (site.stored_as("texture") and not site[2])
    return not 1 <= len(site.axes) <= 2 or not site[1] or site.rank > 4 or site.stored_as("buffer")


def _is_depthwise(site: Site) -> bool:
    return site[1].shape[:2] == (site[8], 1) and not site[6]


def _is_untiled_depthwise(site: Site) -> bool:
    return site.rank == 4 and _is_depthwise(site) and site[1].shape[2:] not in ((3, 3), (5, 5))


def pads_wrongly(site: Site) -> bool:
    """One shader loses its place in the kernel at the right edge.

    Two others take whatever lies past the edge for zeros, and a larger call leaves its data there.
    """
    if _is_untiled_depthwise(site):
        return site[4][-1] > 0 and site[1].shape[2] > 1
    if site.rank == 3:
        is_unchecked = not _is_depthwise(site) and not site[6]
    else:
        is_unchecked = _is_depthwise(site) and site[3] != site[5]
    return is_unchecked and site.dynamic and any(site[4])


def _is_not_whole_texels(site: Site) -> bool:
    """Whether the groups of a convolution, other than a depthwise one, split a texel."""
    (outputs, inputs, *kernel), transposed, groups = site[1].shape, site[6], site[8]
    if groups == 1 or site.rank == 3 or _is_depthwise(site):
        return False
    return transposed or kernel == [1, 1] or inputs % 4 or outputs // groups % 4


def _is_not_plain_pointwise(site: Site) -> bool:
    return site[1].shape[2:] == (1,) and (site[3], site[4], site[8]) != ([1], [0], 1)


def _resamples_wrongly(site: Site) -> bool:
    """Its ratio is fixed when the file is loaded, and its "nearest" is PyTorch's nearest-exact."""
    pairs = list(zip(site[0].shape[2:], site.out.shape[2:], strict=True))
    if site.op == "upsample_nearest2d.vec":
        wrong = any(new % old for old, new in pairs)
    else:
        wrong = site[2] and (site.dynamic or 1 in site.out.shape[2:])
    if site[-1] is None:
        return wrong or site.dynamic
    exact = all(old * scale == new for (old, new), scale in zip(pairs, site[-1], strict=True))
    return wrong or not exact or (site.dynamic and any(scale % 1 for scale in site[-1]))


def _passes_the_axis(site: Site) -> bool:
    length = site[0].shape[site[1]]
    return any(type(end) is int and length < abs(end) < 2**63 - 1 for end in site.arguments[2:4])


def _has_ragged_rows(site: Site) -> bool:
    """Attention loads four elements at a time, and a buffer's rows have no padding."""
    ragged_keys = site.op == "sdpa" and (site.dynamic or site[1].shape[2] % 4)
    return site.stored_as("buffer") and (site[0].shape[-1] % 4 or ragged_keys)


_BINARY = (
    "add.Tensor sub.Tensor mul.Tensor div.Tensor div.Tensor_mode pow.Tensor_Tensor minimum "
    "eq.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor"
)
_WITH_SCALAR = "eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar pow.Tensor_Scalar"
_FILLS = "full full_like scalar_tensor constant_pad_nd clamp arange.start_step"
REDUCTIONS = ("sum.dim_IntList", "mean.dim", "amax", "amin")
_REDUCTIONS = " ".join(REDUCTIONS)
_CONVOLUTIONS = "convolution conv_with_clamp"
_POOLS = "avg_pool2d max_pool2d max_pool2d_with_indices"
_NORMS = "native_layer_norm native_group_norm _native_batch_norm_legit_no_training"
_UPSAMPLES = "upsample_nearest2d.vec upsample_bilinear2d.vec"
_UNREGISTERED = (
    "t_copy quantize_per_channel dequantize_per_channel quantize_per_token dequantize_per_token "
    "quantize_affine dequantize_affine quantize_per_tensor.tensor dequantize_per_tensor.tensor "
    "choose_qparams.tensor choose_qparams_per_token_asymmetric embedding_4bit.dtype lt le gt ge eq"
)
_REFUSED_FROM_1_6 = "cff6f4dd; the partitioner of 1.6.0 refuses it"

# fmt: off
GAPS = (
    Gap("logical_not", "aborts on", "an op that it lacks", "impl/UnaryOp.cpp",
        versions="cff6f4dd, and until PR 22786"),
    Gap(_UNREGISTERED, "aborts on", "an op that it lacks", "impl/"),
    Gap("*", "aborts on", "an empty tensor, or one of more than 8 dims", "impl/Staging.cpp",
        lambda s: any(0 in x.shape or len(x.shape) > 8 for x in s.tensors)),
    Gap("_to_copy _to_dim_order_copy", "aborts on", "this pair of dtypes",
        "glsl/view_convert_buffer.yaml",
        lambda s: s.out.dtype not in (s[0].dtype, *_CASTS.get(s[0].dtype, ()))),
    Gap(f"{_BINARY} cat clamp where.self", "misreads", "operands of two dtypes",
        "impl/BinaryOp.cpp and others",
        lambda s: len({x.dtype for x in s.tensors} - {_BOOL}) > 1),
    Gap(f"{_BINARY} bitwise_and.Tensor bitwise_or.Tensor logical_and logical_or", "aborts on",
        "two scalars", "impl/utils/TensorUtils.cpp", lambda s: not s.out.shape),
    Gap("div.Tensor_mode pow.Tensor_Tensor", "misreads", "integers, and any rounding but floor",
        "glsl/binary_op_buffer.yaml", lambda s: s.out.dtype == _INT or s[-1] in ("trunc", None)),
    Gap("pow.Tensor_Tensor", "misreads", "a base that may not be positive",
        "glsl/binary_op_buffer.yaml", lambda s: s.lacks_constant(0) or s[0].data.min() <= 0),
    Gap("where.self", "misreads", "a condition of fewer dims, with dynamic shapes",
        "impl/Where.cpp", lambda s: s.dynamic and s.rank < len(s.out.shape)),
    Gap("eq.Tensor", "aborts on", "integers, whose shader has another name",
        "glsl/binary_op_buffer.yaml", lambda s: s[0].dtype == _INT),
    Gap("eq.Tensor", "misreads", "floats, which it calls equal within 1e-5",
        "glsl/binary_op_buffer.yaml"),
    Gap(_FILLS, "misreads", "an integer that a float cannot hold", "impl/Full.cpp",
        lambda s: s.out.dtype == _INT and any(
            type(n) is int and abs(n) > _EXACT_IN_FLOAT for n in s.arguments)),
    Gap(f"{_WITH_SCALAR} full full_like clamp scalar_tensor constant_pad_nd {_UPSAMPLES} {_POOLS}",
        "aborts on", "a number that changes from call to call", "impl/Pad.cpp and others",
        lambda s: any(isinstance(n, SymInt) for n in leaves(s.arguments[s.op == "full":]))),
    Gap("arange.start_step", "misreads", "a start or step that is not a fixed, rising integer",
        "impl/Arange.cpp", lambda s: {type(s[0]), type(s[2])} != {int} or s[2] < 0
        or type(s[1]) is float),
    Gap(_REDUCTIONS, "aborts on", "this choice of dims", "impl/Reduce.cpp", _is_irreducible),
    Gap(f"{_REDUCTIONS} _softmax _log_softmax", "aborts on",
        "a scalar, a change of dtype, or a dim that crosses batches", "impl/Softmax.cpp",
        lambda s: not s.rank or s[0].dtype != s.out.dtype or _runs_across_batches(s)),
    Gap("argmax argmin", "aborts on", "any dim but a buffer's last", "impl/ArgReduce.cpp",
        lambda s: s.axes != [s.rank - 1] or s.stored_as("texture"), _REFUSED_FROM_1_6),
    Gap(_POOLS, "aborts on", "a stride or size that is not two numbers", "impl/Pool.cpp",
        lambda s: any(isinstance(each, list) and len(each) != 2 for each in s.arguments)),
    Gap(f"{_CONVOLUTIONS} linear {_NORMS} rms_norm", "aborts on", "a weight that is no constant",
        "impl/Staging.cpp", lambda s: any(
            isinstance(x, Stored) and x.data is None for x in s.arguments[1:])),
    Gap("embedding", "aborts on", "a table that is no constant", "impl/Embedding.cpp",
        lambda s: s.lacks_constant(0)),
    Gap("embedding", "misreads", "indices that are packed by channels", "impl/Embedding.cpp",
        lambda s: s[1].layout == Layout("texture", "channels")
        and (s.dynamic or s[1].shape[-2:-1] > (4,))),
    Gap(_CONVOLUTIONS, "aborts on", "one number for two axes, or dilation when transposed",
        "impl/Convolution.cpp", lambda s: any(len(s[n]) != s.rank - 2 for n in (3, 4, 5))
        or (s[6] and max(s[5]) > 1)),
    Gap(_CONVOLUTIONS, "aborts on", "a stride or dilation with this depthwise kernel",
        "impl/Conv2dDW.cpp", lambda s: _is_untiled_depthwise(s) and s[3] != s[5]),
    Gap(_CONVOLUTIONS, "misreads", "this padding", "glsl/conv1d.glsl, conv2d_dw*.glsl",
        pads_wrongly),
    Gap(_CONVOLUTIONS, "misreads", "these groups", "glsl/conv2d.glsl", _is_not_whole_texels),
    Gap(_CONVOLUTIONS, "misreads", "a 1-D kernel of 1 with a stride, padding or groups",
        "impl/Conv1dPW.cpp", _is_not_plain_pointwise),
    Gap("native_layer_norm", "aborts on", "several dims, or no weight or bias",
        "impl/NativeLayerNorm.cpp", lambda s: len(s[1]) > 1 or None in (s[2], s[3])),
    Gap("native_group_norm _native_batch_norm_legit_no_training", "aborts on",
        "a tensor that is not 4-D, or no weight or bias", "impl/BatchNorm.cpp, GroupNorm.cpp",
        lambda s: s.rank != 4 or None in (s[1], s[2])),
    Gap(_UPSAMPLES, "misreads", "this ratio of sizes", "impl/Upsample.cpp", _resamples_wrongly),
    Gap("index_select split_with_sizes_copy", "misreads", "dynamic shapes",
        "impl/IndexSelect.cpp, Split.cpp", lambda s: s.dynamic),
    Gap("gather index_select", "misreads", "a scalar, or a negative dim to gather along",
        "impl/Gather.cpp", lambda s: not s.rank or (s.op == "gather" and s[1] < 0)),
    Gap("index.Tensor", "aborts on", "integers, or an index of any dim but the first",
        "impl/IndexTensor.cpp", lambda s: len(s[1]) > 1 or s[0].dtype == _INT,
        "cff6f4dd; 1.5.1 takes other dims"),
    Gap("index.Tensor", "misreads", "an index that may be negative", "glsl/index_tensor_*.glsl",
        lambda s: s[1][0].data is None or s[1][0].dtype != _INT or s[1][0].data.min() < 0),
    Gap("slice_copy.Tensor", "misreads", "a bound beyond the axis", "impl/Slice.cpp",
        _passes_the_axis),
    Gap("permute_copy", "aborts on", "a negative dim with dynamic shapes", "impl/Permute.cpp",
        lambda s: s.dynamic and min(s[1], default=0) < 0),
    Gap("permute_copy", "aborts on", "int8", "glsl/permute_texture.yaml",
        lambda s: s.out.dtype == torch.int8),
    Gap("squeeze_copy.dims", "aborts on", "dynamic shapes, unless it drops one inner dim",
        "impl/Squeeze.cpp", lambda s: s.dynamic and (
            len(s[1]) != 1 or s[1][0] < s.stored_as("texture"))),
    Gap("sdpa_with_kv_cache", "aborts on", "a batch, a mask, a scale, or no causality",
        "impl/SDPA.cpp", lambda s: s[0].shape[0] != 1 or s[3].shape != s[4].shape
        or (s[7], s[9], s[10]) != (None, True, None)),
    Gap("sdpa sdpa_with_kv_cache", "misreads", "a buffer whose rows are no multiple of 4",
        "glsl/sdpa_*.glslh", _has_ragged_rows),
    Gap("apply_rotary_emb apply_rotary_emb_hf", "misreads",
        "a batch, or a width that is no multiple of 8", "impl/RotaryEmbedding.cpp",
        lambda s: s[0].shape[0] != 1 or s[0].shape[-1] % 8
        or (s.op.endswith("hf") and s[2].shape[-1] % 8)),
    Gap("linear_q4gsw linear_dq8ca_q4gsw", "aborts on", "weights that were not padded",
        "impl/Q4gswLinear.cpp", lambda s: any(
            x.dtype == torch.uint8 and (x.shape[0] % 4 or x.shape[1] % 4) for x in s.tensors)),
    Gap("embedding_q4gsw", "aborts on", "a width that is no multiple of 32",
        "impl/EmbeddingQ4gsw.cpp", lambda s: s.out.shape[-1] % 32),
)
# fmt: on
MISCOUNTED = Gap(
    "",
    "aborts on",
    "a delegate whose call passes more or fewer values than it declares",
    "../../VulkanBackend.cpp",
)
REORDERED = Gap("", "misreads", "an input or output in another dim order", MISCOUNTED.source)


def _is_reordered(value: object) -> bool:
    if not isinstance(value, Stored):
        return False
    order = [dim for dim in value.order or () if value.shape[dim] > 1]
    return order != sorted(order)


def short_name(op: str) -> str:
    words = op.removesuffix(".default").split(".")
    has_namespace = len(op.split(".")) > 2
    return ".".join(words[has_namespace:])


def gap_at(site: Site) -> Gap | None:
    rows = (gap for gap in GAPS if gap.ops == "*" or site.op in gap.ops.split())
    return next((gap for gap in rows if gap.applies(site)), None)


def _argument(body: Body, index: int) -> Any:
    value = body.values[index]
    return [_argument(body, each) for each in value.ids] if isinstance(value, Members) else value


def gaps_in(method: Method) -> Iterator[tuple[str, str, Gap]]:
    """The node and the op of each call in the file that falls into a gap, and that gap."""
    varying = {
        node.name
        for node in method.graph.nodes
        if any(sizes.symbols_in(*value.shape) for value in (*node.inputs, *node.outputs))
    }
    for delegate in method.body.calls:
        if not isinstance(delegate, DelegateCall):
            continue
        body, name, op = delegate.body, "", ""
        packed: dict[int, Stored] = {}
        for call in body.calls:
            assert isinstance(call, Call)
            *arguments, out = (packed.get(i) or _argument(body, i) for i in call.arguments)
            name, op = method.nodes.get((delegate.id, call.id), name), call.name
            site = Site(short_name(op), arguments, next(leaves(out), None), name in varying)
            if site.op == "prepack":
                packed[call.arguments[-1]] = Stored(
                    out.shape, out.dtype, site[0].data, "", out.layout
                )
            elif gap := gap_at(site):
                yield name or op, op, gap
        if len(delegate.arguments) != len(body.inputs) + len(body.outputs):
            yield name or op, op, MISCOUNTED
        elif any(_is_reordered(method.body.values[index]) for index in delegate.arguments):
            yield name or op, op, REORDERED
