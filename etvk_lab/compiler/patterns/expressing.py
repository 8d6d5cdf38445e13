"""A node as terms over its inputs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import sympy
import torch

from ...base import sizes
from ...base.sizes import Shape, Size
from ...codegen.views import IndexMap
from ...graph.nodes import Node, Value, leaves, map_arguments, with_sizes
from ...ops.copies import COPIES
from . import terms
from .terms import Term

# Each function takes the shapes of the node's outputs, and then its arguments. None declines.
Expressions = dict[str, Callable[..., Any]]
_TENSOR = "tensor"
_known: weakref.WeakKeyDictionary[Node, tuple[Term, ...]] = weakref.WeakKeyDictionary()


def _views(
    view: Callable[..., Any], several: bool, out: list[Shape], x: Term, *rest: Any
) -> list[Term]:
    """A view op's results, by the same function that lowers it."""
    blanks = [IndexMap(shape, ()) for shape in out]

    def arrange(place: int, index: IndexMap) -> IndexMap:
        return view(blanks, index, *rest)[place] if several else view(blanks[0], index, *rest)

    return [x.view(shape, partial(arrange, place)) for place, shape in enumerate(out)]


def _broadcast(out: list[Shape], x: Term, *rest: Any) -> Term:
    return x.view(out[0], lambda index: index.broadcast(*out[0]))


def _reduction(reduce: Callable[[Term, Sequence[int]], Term]) -> Callable[..., Term | None]:
    def to_terms(out: list[Shape], x: Term, dims: Any = None, *rest: Any) -> Term | None:
        axes = dims if isinstance(dims, list) and dims else range(len(x.shape))
        return reduce(x, axes).reshape(*out[0]) if x.shape else None

    return to_terms


def _scaled(y: Any, alpha: Any) -> Any:
    return y if alpha == 1 else Term.of(y) * alpha


def _sigmoid(x: Term) -> Term:
    return (terms.pointwise("map", [-x], ("exp", (_TENSOR,))) + 1) ** -1


def _softmax(out: list[Shape], x: Term, dim: int, *rest: Any) -> Term:
    return Term("call", x.shape, (x,), ("softmax", (_from_end(dim, x),), 0))


def _aten_rms_norm(out: list[Shape], x: Term, shape: Shape, weight: Any, eps: Any) -> Term:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return terms.rms_norm(x, weight, eps, range(-len(shape), 0))


def _both(rotate: Callable[..., Term]) -> Callable[..., list[Term]]:
    return lambda out, q, k, *tables: [rotate(q, *tables), rotate(k, *tables)]


_FLOAT_ARITHMETIC: Expressions = {
    "add": lambda out, x, y, alpha=1: Term.of(x) + _scaled(y, alpha),
    "sub": lambda out, x, y, alpha=1: Term.of(x) - _scaled(y, alpha),
    "rsub": lambda out, x, y, alpha=1: Term.of(y) - _scaled(x, alpha),
    "mul": lambda out, x, y: Term.of(x) * y,
    "div": lambda out, x, y, rounding=None: None if rounding else Term.of(x) / y,
    "neg": lambda out, x: -x,
    "pow": lambda out, x, y: x**y if isinstance(x, Term) and isinstance(y, int | float) else None,
    "square": lambda out, x: x * x,
    "sqrt": lambda out, x: x**0.5,
    "rsqrt": lambda out, x: x**-0.5,
    "reciprocal": lambda out, x: x**-1,
    "sigmoid": lambda out, x: _sigmoid(x),
    "silu": lambda out, x: x * _sigmoid(x),
    "sum": _reduction(Term.sum),
    "mean": _reduction(Term.mean),
    "cat": lambda out, parts, dim: terms.cat(parts, dim),
    "stack": lambda out, parts, dim: terms.stack(parts, dim),
    "softmax": _softmax,
    "_softmax": _softmax,
    "rms_norm": _aten_rms_norm,
    "scalar_tensor": lambda out, number, *rest: Term.of(number),
    "full": lambda out, shape, number, *rest: _broadcast(out, Term.of(number)),
}
FUSED: Expressions = {
    "et_vk.rms_norm.default": lambda out, x, weight, eps: terms.rms_norm(x, weight, eps),
    "et_vk.apply_rotary_emb.default": _both(terms.rotate_neighbours),
    "et_vk.apply_rotary_emb_hf.default": _both(terms.rotate_halves),
}


def express(node: Node, numbers: Mapping[str, int] | None = None) -> tuple[Term, ...]:
    """A term for each output. `numbers` gives every dim and scalar a value."""
    if numbers:
        return _express(node, lambda size: sizes.evaluate(size, numbers))
    if node not in _known:
        _known[node] = _express(node, lambda size: size)
    return _known[node]


def _express(node: Node, fixed: Callable[[Size], Size]) -> tuple[Term, ...]:
    def term(argument: object) -> Any:
        if isinstance(argument, Value):
            return Term("value", tuple(map(fixed, argument.shape)), detail=argument)
        return fixed(argument) if isinstance(argument, sympy.Basic) else argument

    arguments = map_arguments(term, with_sizes(node.arguments))
    shapes = [tuple(map(fixed, value.shape)) for value in node.outputs]
    to_terms = _expression(node)
    found = to_terms(shapes, *arguments.values()) if to_terms else None
    if found is not None:
        return tuple(leaves(found))
    operands = tuple(argument for argument in leaves(arguments) if isinstance(argument, Term))
    for name in {"dim", "dims"} & arguments.keys() if operands else ():
        arguments[name] = map_arguments(lambda dim: _from_end(dim, operands[0]), arguments[name])
    name, settings = node.op.name.removesuffix(".default"), _settings(list(arguments.values()))
    if torch.Tag.pointwise in getattr(node.op.reference, "tags", ()) and len(shapes) == 1:
        return (Term("map", shapes[0], operands, (name.removeprefix("aten."), settings)),)
    return tuple(
        Term("call", shape, operands, (name, settings, index)) for index, shape in enumerate(shapes)
    )


def is_copy(node: Node) -> bool:
    """Whether the node gives its first input again, perhaps in another dtype."""
    return node.op in COPIES or node.op.name in ("aten.type_as.default", "aten.to.other")


def _expression(node: Node) -> Callable[..., Any] | None:
    aten = node.op.short_name if node.op.name.startswith("aten.") else ""
    source, target = (values[0].dtype if values else None for values in (node.inputs, node.outputs))
    if node.op.view:
        return partial(_views, node.op.view, node.returns_list)
    if source == target and is_copy(node):
        return lambda out, x, *rest: x.reshape(*out[0])
    if target is None or not target.is_floating_point:
        return None
    if is_copy(node) and source is not None and source.is_floating_point:
        return lambda out, x, *rest: Term("cast", x.shape, (x,), (source, target))
    return FUSED.get(node.op.name) or _FLOAT_ARITHMETIC.get(aten)


def _from_end(dim: Any, x: Term) -> Any:
    return dim - len(x.shape) if isinstance(dim, int) and dim >= 0 else dim


def _settings(argument: object) -> Any:
    if isinstance(argument, list):
        return tuple(map(_settings, argument))
    return _TENSOR if isinstance(argument, Term) else argument


def as_number(value: Value) -> Term | None:
    """ExecuTorch's edge dialect keeps a scalar argument as a constant of one element."""
    if value.kind == "constant" and value.data is not None and value.data.numel() == 1:
        return Term.of(value.data.item()) if not value.dtype.is_complex else None
    return None


def definition(node: Node, value: Value, numbers: Mapping[str, int] | None = None) -> Term:
    return express(node, numbers)[node.outputs.index(value)]


def computes(node: Node) -> bool:
    """Whether the node does more than rearrange, round or repeat what it is given."""

    def works(term: Term) -> bool:
        if term.kind in terms.TRANSPARENT:
            return works(term.operands[0])
        return term.kind not in ("value", "number")

    return bool(node.mutated) or any(map(works, express(node)))
