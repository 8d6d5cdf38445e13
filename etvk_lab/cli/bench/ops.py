"""The op rows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from ...base.options import Layout
from ...graph.graph import Graph
from ...measure.profile import gpu_microseconds, median_and_spread
from ...ops.four_bit import dequantize_4bit, quantize_4bit
from ...program import compile
from .timing import KHR_MATRICES, SAMPLES, Measurement, Row, checked_error, torch_microseconds

_ROTATED_BYTES = 128 << 20  # more than any GPU's cache, so that weights come from memory
_HEADS, _KV_HEADS, _DEPTH, _CONTEXT = 32, 8, 64, 2048


@dataclass(frozen=True)
class _Case:
    graph: Graph
    inputs: list[Any]
    in_torch: Callable[..., Any]
    operands: list[torch.Tensor]
    """Of `in_torch`."""
    bytes_moved: int
    flops: int = 0
    weight_bytes: int = 0


def _random(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.randn(shape).to(dtype)


def _graph(op: str, inputs: list[torch.Tensor], *rest: Any, **keywords: Any) -> Graph:
    graph = Graph()
    values = [graph.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(inputs)]
    graph.output(graph.op(op, *values, *rest, **keywords))
    return graph


def _linear(rows: int, depth: int, columns: int, four_bits: bool = False) -> _Case:
    x, weight = _random(rows, depth), _random(columns, depth) * depth**-0.5
    graph, stored = _graph("linear", [x], weight), weight.nbytes
    if four_bits:
        packed, scales = quantize_4bit(weight, 128)
        graph, stored = (
            _graph("linear_q4gsw", [x], packed, scales, 128),
            packed.nbytes + scales.nbytes,
        )
        weight = dequantize_4bit(packed, scales, 128).half()  # PyTorch runs the fp16 linear
    moved = stored + 2 * rows * (depth + columns)
    return _Case(
        graph, [x], functional.linear, [x, weight], moved, 2 * rows * depth * columns, stored
    )


def _attention(length: int, pos: int) -> _Case:
    graph = Graph()
    q, k, v = (_random(1, length, heads, _DEPTH) for heads in (_HEADS, _KV_HEADS, _KV_HEADS))
    values = [graph.input(name, x.shape, x.dtype) for name, x in zip("qkv", (q, k, v), strict=True)]
    caches = [_random(1, _CONTEXT, _KV_HEADS, _DEPTH) for _ in "kv"]
    states = [graph.state(f"cache{i}", x.shape, x.dtype, x) for i, x in enumerate(caches)]
    graph.output(graph.op("sdpa_with_kv_cache", *values, *states, graph.scalar("pos")))
    seen = [torch.cat((cache[:, :pos], new), 1) for cache, new in zip(caches, (k, v), strict=True)]

    def in_torch(*operands: torch.Tensor) -> torch.Tensor:
        q, k, v = (operand.transpose(1, 2) for operand in operands)
        mixed = functional.scaled_dot_product_attention(
            q, k, v, is_causal=length > 1, enable_gqa=True
        )
        return mixed.transpose(1, 2)

    flops = 4 * _HEADS * _DEPTH * (length * pos + length * (length + 1) // 2)
    return _Case(
        graph,
        [q, k, v, pos],
        in_torch,
        [q, *seen],
        2 * (q.nbytes + seen[0].nbytes + 2 * k.nbytes),
        flops,
    )


def _full_attention(heads: int, length: int, depth: int) -> _Case:
    inputs = [_random(1, heads, length, depth) for _ in "qkv"]
    graph, in_torch = (
        _graph("scaled_dot_product_attention", inputs),
        functional.scaled_dot_product_attention,
    )
    return _Case(
        graph, inputs, in_torch, inputs, 4 * inputs[0].nbytes, 4 * heads * depth * length**2
    )


def _rotary(length: int) -> _Case:
    inputs = [_random(1, length, heads, _DEPTH) for heads in (_HEADS, _KV_HEADS)]
    inputs += [_random(length, _DEPTH // 2) for _ in range(2)]
    graph = _graph("apply_rotary_emb", inputs)
    return _Case(
        graph,
        inputs,
        graph.nodes[0].op.reference,
        inputs,
        2 * (inputs[0].nbytes + inputs[1].nbytes),
    )


def _rms_norm(rows: int, length: int) -> _Case:
    x, weight = _random(rows, length), _random(length)

    def in_torch(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, [length], weight, 1e-5)

    return _Case(_graph("rms_norm", [x], weight, 1e-5), [x], in_torch, [x, weight], 2 * x.nbytes)


def _softmax(rows: int, length: int) -> _Case:
    x = 4 * _random(rows, length)
    return _Case(_graph("softmax", [x], -1), [x], lambda x: x.softmax(-1), [x], 2 * x.nbytes)


def _transpose(side: int) -> _Case:
    x = _random(side, side)
    graph = Graph()
    graph.output(graph.op("permute", graph.input("x", x.shape, x.dtype), [1, 0], name="turned"))
    return _Case(graph, [x], lambda x: x.T.contiguous(), [x], 2 * x.nbytes)


def _add(side: int) -> _Case:
    inputs = [_random(side, side), _random(side, side)]
    return _Case(_graph("add", inputs), inputs, torch.add, inputs, 3 * inputs[0].nbytes)


def _cast(side: int) -> _Case:
    x = _random(side, side, dtype=torch.float32)
    graph = _graph("_to_dim_order_copy", [x], dtype=torch.float16)
    return _Case(graph, [x], torch.Tensor.half, [x], 6 * x.numel())


def time_case(case: _Case, options: dict[str, Any], peer: str) -> Measurement:
    copies = (
        1 if peer == "cpu" or not case.weight_bytes else -(-_ROTATED_BYTES // case.weight_bytes)
    )
    expected = case.in_torch(*(operand.to(peer).float() for operand in case.operands))
    with contextlib.ExitStack() as stack:
        runs = []
        for _ in range(copies):
            program = stack.enter_context(compile(case.graph, fallback="error", **options))
            result = program(*case.inputs)
            call, specialization = stack.enter_context(program._executor.trial(case.inputs))
            runs.append((specialization, call))
        error = checked_error(result, expected, 5e-3)
        ours = median_and_spread(gpu_microseconds(runs, SAMPLES[peer]))
    # A CPU without fp16 arithmetic takes a hundred times as long on halves.
    wide = [x.float() if peer == "cpu" and case.flops else x for x in case.operands]
    operands = [[x.to(peer, copy=True) for x in wide] for _ in range(copies)]
    theirs = torch_microseconds([functools.partial(case.in_torch, *own) for own in operands], peer)
    return Measurement(*ours, theirs, error, case.bytes_moved, case.flops)


def op_rows(small: bool) -> Iterator[Row]:
    def row(name: str, build: Callable[..., _Case], *arguments: Any, **own: Any) -> Row:
        def measure(options: dict[str, Any], peer: str) -> Measurement:
            torch.manual_seed(0)
            return time_case(build(*arguments), options, peer)

        return Row(name, measure, options=own)

    depth, columns = (512, 1024) if small else (2048, 8192)
    for rows in (1, 128, depth):
        yield row(f"linear {rows}x{depth}x{columns}", _linear, rows, depth, columns)
    for rows in (1, 128):
        yield row(f"linear_q4gsw {rows}x{depth}x{columns}", _linear, rows, depth, columns, True)
    yield row("sdpa_with_kv_cache S=1 pos=1023", _attention, 1, 1023)
    yield row("sdpa_with_kv_cache S=128", _attention, 128, 0)
    length = 256 if small else 1024
    name = f"sdpa_with_kv_cache S={length}"
    yield row(name, _attention, length, 0)
    yield row(f"{name} (KHR matrices)", _attention, length, 0, **KHR_MATRICES)
    yield row(f"{name} (staged)", _attention, length, 0, attention="staged", align=4)
    for heads, length, depth in ((16, 128 if small else 2048, 128), (8, 577, 80)):
        name = f"attention {heads} heads of {depth}, S={length}"
        yield row(name, _full_attention, heads, length, depth)
    yield row("apply_rotary_emb S=1024", _rotary, 1024)
    yield row("rms_norm 1024x2048", _rms_norm, 1024, 2048)
    yield row("softmax 64x128256", _softmax, 64, 128256)
    # A value with a layout of its own is stored. Otherwise this one would be a view, and free.
    yield row("transpose 4096x4096", _transpose, 4096, layouts={"turned": Layout()})
    yield row("add 4096x4096", _add, 4096)
    yield row("cast fp32->fp16 4096x4096", _cast, 4096)
