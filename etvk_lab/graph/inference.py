"""The shapes and dtypes of a call's results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher

from ..base import sizes
from ..base.errors import LabError
from ..base.sizes import Condition
from ..ops.registry import Op, Spec
from .fakes import Bridge, Conditions, Frozen, freeze, on_fakes
from .nodes import Value, leaves, map_arguments, with_sizes


def infer(
    op: Op, arguments: dict[str, Any], at: dict[str, int] | None = None
) -> tuple[Any, Conditions]:
    """A result or a list of them, and the conditions that it rests on.

    A result is a `Spec`, a size or an `Unknown`. A `Spec` may have `Unknown` dims. An op that
    returns only what it wrote in place has no result, since that tensor has a value already.
    `at` gives the symbols values that suit the op, where they cannot be chosen freely.
    """
    arguments = with_sizes(arguments)
    if op.shape is None and (simple := _pointwise_result(op, arguments)):
        return simple, []
    if op.shape is None:
        results, conditions = _from_reference(op, freeze(arguments), freeze(at) if at else None)
    else:
        results, conditions = _from_rule(op.shape, op.gather(arguments))
    if op.name.startswith("aten.") and "dim" in arguments:
        _check_dim(arguments, results)
    if op.requires:
        conditions = [*conditions, *_from_rule(op.requires, op.gather(arguments))[1]]
    return results, conditions


def _pointwise_result(op: Op, arguments: dict[str, Any]) -> Spec | None:
    """Operands of one shape need no fake tensors, whose first use imports for over a second."""
    tensors = [a for a in leaves(arguments) if isinstance(a, Value)]
    shapes = {tensor.shape for tensor in tensors if tensor.shape}
    if op.formula is None or op.mutates or len(shapes) != 1:
        return None
    tiny = map_arguments(
        lambda a: torch.ones([1] * len(a.shape), dtype=a.dtype) if isinstance(a, Value) else a,
        arguments,
    )
    try:
        shape, result = shapes.pop(), op.call(tiny)
    except Exception:  # the fake tensors then say what is wrong
        return None
    return Spec(shape, result.dtype) if result.dim() == len(shape) else None


def _check_dim(arguments: dict[str, Any], results: Any) -> None:
    """Fake tensors leave this to the kernel where the result's shape does not depend on it."""
    specs = results if type(results) in (list, tuple) else [results]
    rank = max([1, *(len(getattr(x, "shape", ())) for x in (*leaves(arguments), *specs))])
    for dim in leaves(arguments["dim"]):
        if isinstance(dim, int) and not -rank <= dim < rank:
            raise LabError(f"dim {dim} is out of range; it must lie from {-rank} to {rank - 1}")


def _from_rule(rule: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Conditions]:
    conditions: Conditions = []

    def need(condition: Condition, message: str) -> None:
        answer = sizes.decided(condition)
        if answer is None:
            conditions.append((condition, message))
        elif not answer:
            raise LabError(message)

    return rule(need, *arguments), conditions


@functools.lru_cache(maxsize=4096)
def _from_reference(op: Op, frozen: Frozen, at: Frozen | None) -> tuple[Any, Conditions]:
    def call(arguments: dict[str, Any], bridge: Bridge) -> Any:
        def describe(result: Any) -> Any:
            if isinstance(result, torch.Tensor):
                if result.layout is not torch.strided or result.is_nested:
                    raise LabError("its result is sparse or nested; a graph holds dense tensors")
                return bridge.spec(result)
            if isinstance(result, int | torch.SymInt):
                return bridge.from_torch(result)
            raise LabError(f"its result is a {type(result).__name__}, not a tensor or an integer")

        written = [x for x in leaves([arguments[name] for name in op.mutates]) if x is not None]
        before = list(map(bridge.spec, written))
        with enable_python_dispatcher():  # shape rules in C++ do not all take symbolic sizes
            result = op.call(arguments)
        if torch.Tag.inplace_view in getattr(op.reference, "tags", ()) or before != list(
            map(bridge.spec, written)
        ):
            raise LabError("a value cannot change its shape in place; use the op without the _")
        if result is None or (written and {*map(id, leaves(result))} <= {*map(id, written)}):
            return []
        if isinstance(result, list | tuple) and any(isinstance(r, list | tuple) for r in result):
            raise LabError("one of its results is a list, and a node's results are single tensors")
        return map_arguments(describe, result)

    return on_fakes(frozen, call, at)
