"""The registry: each op is declared once, and everything else is derived from that."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch._ops import OpOverload

from ..base import dtypes
from ..base.errors import LabError, suggest
from ..base.options import PACKINGS, PRECISIONS, STORAGES, Packing, Precision, Storage
from ..base.sizes import Condition, Shape
from .cases import Case, ValueKind

DtypeSets = frozenset[torch.dtype] | tuple[frozenset[torch.dtype], ...]
Need = Callable[[Condition, str], None]
WIDTH: frozenset[Packing] = frozenset({"width"})


class Operand(Protocol):
    """A tensor argument as shape rules and feature checks see it: a value of the graph."""

    name: str
    shape: Shape
    dtype: torch.dtype
    kind: ValueKind

    @property
    def type(self) -> str: ...


class Spec(NamedTuple):
    """The shape and dtype of a tensor."""

    shape: Shape
    dtype: torch.dtype


class Unknown(NamedTuple):
    """An integer result that only a call can tell."""

    min: int
    max: int


@dataclass(frozen=True)
class OpFeatures:
    """What an op's kernels accept. Dtype sets are one for all tensors, or one for each position."""

    input_dtypes: DtypeSets = dtypes.FLOATS
    output_dtypes: DtypeSets = dtypes.FLOATS
    input_storage: frozenset[Storage] = frozenset(STORAGES)
    output_storage: frozenset[Storage] = frozenset(STORAGES)
    input_packing: frozenset[Packing] = frozenset(PACKINGS)
    output_packing: frozenset[Packing] = frozenset(PACKINGS)
    supports_resize: bool = True
    supports_highdim: bool = False
    supports_prepacking: bool = False
    """The op lays out its own constants, so the compiler converts none of them."""
    check: Callable[..., str | None] | None = None
    """Takes the op's arguments, and gives the reason to refuse them, if any."""
    precisions: frozenset[Precision] = frozenset(PRECISIONS)
    """Without "fp16", its float32 tensors are never halves. Without "fp32", they must be."""


ANY_TENSOR = OpFeatures(dtypes.ALL, dtypes.ALL, supports_highdim=True)
FLOAT_ROWS = OpFeatures(
    input_packing=WIDTH, output_packing=WIDTH, supports_highdim=True, supports_prepacking=True
)


@dataclass(eq=False)
class Op:
    name: str
    """`namespace.name.overload`."""
    reference: Callable[..., Any]
    """PyTorch code: the oracle, the CPU fallback and, on fake tensors, the shape rule."""
    features: OpFeatures = OpFeatures()
    lower: Callable[..., Any] | None = None
    """`lower(build, out, *arguments)` writes `out`, or returns views that serve as the outputs."""
    shape: Callable[..., Any] | None = None
    """`shape(need, *arguments)`, where the reference cannot tell. `need` states a condition."""
    requires: Callable[..., None] | None = None
    """`requires(need, *arguments)` states conditions that the reference skips on fake tensors."""
    parse: Callable[..., object] | None = None
    """Gathers the arguments, given by name, into one record, so that ops whose signatures differ
    can share code. `shape`, `lower` and `features.check` then get that record alone."""
    view: Callable[..., Any] | None = None
    """For an op that only reshapes, slices or permutes: `view(out, x, *arguments)` gives the
    result's index map. It serves as `lower`, and lets patterns see through the op."""
    mutates: tuple[str, ...] = ()
    """The names of the arguments that it writes in place."""
    in_place: Op | None = None
    """If it returns a changed copy of its first argument, the op that changes the original."""
    takes_epilogue: bool = False
    """Whether `lower` takes `epilogue=`: pointwise code to run before each result is stored."""
    tuned: Callable[[str], Callable[..., Any]] | None = None
    """Gives a custom op's `lower` for a device, with its tuned constants and its files as they
    are now. Two results are equal if nothing changed in between."""
    optional_outputs: tuple[int, ...] = ()
    """Outputs that `lower` gets as None when nothing reads them."""
    formula: str | Callable[..., str] | None = None
    """Set for pointwise ops, which can then be fused."""
    unsupported_reason: str = "the registry has no Vulkan kernel for it"
    """Why it runs on the CPU, if it has no `lower`."""
    cases: Sequence[Case] = field(default=(), repr=False)
    example: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """For a custom op, which has no `cases`: tensors and numbers that suit it, by name."""
    files: Sequence[Path] = ()
    """The files that its shader comes from. When one changes, a Workbench compiles again."""

    @property
    def short_name(self) -> str:
        return self.name.split(".")[1]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        schema = getattr(self.reference, "_schema", None)
        if schema is None:
            return inspect.signature(self.reference)
        Parameter = inspect.Parameter
        parameters = [
            Parameter(
                "from_" if argument.name == "from" else argument.name,
                Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=_schema_default(argument),
                annotation=str(argument.real_type),
            )
            for argument in schema.arguments
        ]
        return inspect.Signature(parameters, __validate_parameters__=False)

    def gather(self, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """A full set of arguments by name, as `shape`, `lower` and `features.check` take them."""
        return (self.parse(**arguments),) if self.parse else tuple(arguments.values())

    def split(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments by name, as the positional ones and the keywords of a call."""
        bound = inspect.BoundArguments(self.signature, arguments)  # type: ignore[arg-type]
        return bound.args, bound.kwargs

    def call(self, arguments: dict[str, Any]) -> Any:
        """The reference's result, for a full set of arguments by name."""
        args, kwargs = self.split(arguments)
        return self.reference(*args, **kwargs)


# A schema gives these defaults by their numbers in PyTorch's C++ enumerations.
_ENUMERATIONS: dict[str, tuple[Any, ...]] = {
    "ScalarType": (
        *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.float32, torch.float64),
        *(torch.complex32, torch.complex64, torch.complex128),
        *(torch.bool, torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
    ),
    "MemoryFormat": (
        *(torch.contiguous_format, torch.preserve_format),
        *(torch.channels_last, torch.channels_last_3d),
    ),
}


def _schema_default(argument: Any) -> Any:
    if not argument.has_default_value():
        return None if "Optional" in str(argument.type) else inspect.Parameter.empty
    for kind, members in _ENUMERATIONS.items():
        if kind in str(argument.real_type) and isinstance(argument.default_value, int):
            return members[argument.default_value]
    return argument.default_value


REGISTRY: dict[str, Op] = {}
_ALIASES: dict[str, str] = {}

OP_LIBRARIES = {
    "et_vk": "executorch.backends.vulkan.custom_ops_lib",
    "llama": "executorch.extension.llm.custom_ops.custom_ops",
    "cadence": "executorch.backends.cadence.aot.ops_registrations",
}
"""For each of ExecuTorch's namespaces, the module whose import defines its ops for PyTorch."""


def full_name(name: str) -> str:
    return name if name.count(".") == 2 else f"{name}.default"


def torch_op(name: str) -> Any:
    return functools.reduce(getattr, full_name(name).split("."), torch.ops)


def register(
    name: str,
    reference: Callable[..., Any] | None = None,
    aliases: Sequence[str] = (),
    **fields: Any,
) -> Op:
    """Add an op. The reference defaults to PyTorch's op of that name."""
    name = full_name(name)
    if name in REGISTRY:
        raise LabError(f"The op {name!r} is registered twice.")
    if view := fields.get("view"):
        fields["lower"] = lambda build, *arguments: view(*arguments)
    REGISTRY[name] = Op(name, reference or torch_op(name), **fields)
    _ALIASES.update(dict.fromkeys(map(full_name, aliases), name))
    return REGISTRY[name]


def register_custom(op: Op, alias: str) -> None:
    """Add a user's op, which unlike the lab's own can be removed again."""
    REGISTRY[op.name], _ALIASES[alias] = op, op.name


def remove_custom(op: Op) -> None:
    del REGISTRY[op.name]
    for alias in [alias for alias, name in _ALIASES.items() if name == op.name]:
        del _ALIASES[alias]


@functools.cache
def _unregistered(overload: OpOverload) -> Op:
    written = (a.name for a in overload._schema.arguments if a.alias_info and a.alias_info.is_write)
    return Op(str(overload), overload, mutates=tuple(written))


def from_torch(overload: OpOverload) -> Op:
    """The op for a PyTorch overload: the registry's, or one that runs on the CPU."""
    name = str(overload)
    return REGISTRY.get(_ALIASES.get(name, name)) or _unregistered(overload)


def candidates(name: str) -> list[Op]:
    """The ops that a name may mean, the likeliest first. The arguments then decide among them."""
    words = name.replace("::", ".").removeprefix("torch.ops.").split(".")

    def matches(full: str) -> bool:
        parts = full.split(".")
        return words in (parts, parts[:2], parts[1:], parts[1:2])

    found = [REGISTRY[_ALIASES.get(full, full)] for full in (*REGISTRY, *_ALIASES) if matches(full)]
    for qualified in (words, ["aten", *words]):
        packet = None
        if 2 <= len(qualified) <= 3 and all(word.isidentifier() for word in qualified):
            packet = getattr(getattr(torch.ops, qualified[0], None), qualified[1], None)
        if isinstance(packet, torch._ops.OpOverloadPacket):
            overloads = [getattr(packet, overload) for overload in packet.overloads()]
            found += [
                from_torch(overload)
                for overload in overloads
                if matches(str(overload)) and not any(a.is_out for a in overload._schema.arguments)
            ]
    if not found:
        known = sorted({op.short_name for op in REGISTRY.values()})
        raise LabError(f"There is no op named {name!r}.{suggest(name, known)}")
    usual = (".Tensor", ".default")
    return sorted(
        dict.fromkeys(found), key=lambda op: (op.name not in REGISTRY, not op.name.endswith(usual))
    )
