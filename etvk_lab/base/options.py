"""What a user may ask of the compiler."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from .capabilities import Limits, as_limits
from .errors import LabError, check_choice, suggest
from .files import user_path
from .sizes import Dim

Storage = Literal["buffer", "texture"]
Packing = Literal["width", "height", "channels"]
Precision = Literal["fp32", "fp16"]
Int8Packing = Literal[
    "PACKED_INT8_4W4C",
    "PACKED_INT8_4H4W",
    "PACKED_INT8_4W",
    "PACKED_INT8_4C",
    "PACKED_INT8_4C1W",
    "PACKED_INT8_CONV2D",
]
STORAGES: tuple[Storage, ...] = get_args(Storage)
PACKINGS: tuple[Packing, ...] = get_args(Packing)
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
INT8_PACKINGS: dict[Any, Packing] = {
    "PACKED_INT8_4W4C": "channels",
    "PACKED_INT8_4H4W": "width",
    "PACKED_INT8_4W": "width",
    "PACKED_INT8_4C": "channels",
    "PACKED_INT8_4C1W": "channels",
    "PACKED_INT8_CONV2D": "channels",
}
"""ET-VK's blocks of bytes, as .pte files name them, each with the lab's nearest packing."""
CHOICES: dict[str, tuple[Any, ...]] = {
    "storage": ("auto", *STORAGES, "exported"),
    "weight_storage": STORAGES,
    "packing": ("auto", *PACKINGS),
    "precision": (None, "fp16"),
    "attention": ("auto", "staged", "flash"),
    "reuse_memory": (True, False),
    "fallback": ("cpu", "error"),
}


class SavedFolder(str):
    """A `shaders=` that came from a file or a pickle. Templates can run Python, so it is unused."""


def unused_shaders(options: Mapping[str, Any]) -> list[str]:
    """The sentence to show, if these options hold a `SavedFolder`."""
    if not isinstance(folder := options.get("shaders"), SavedFolder):
        return []
    return [
        f"The graph was saved with shaders={folder!r}, but the library's shaders are used. That "
        f"folder's files can run Python: if you trust them, set shaders={folder!r} yourself."
    ]


def _check_multiple(what: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise LabError(f"{what} must be an int of at least 1; got {value!r}.")


def _checked_padding(pad: object, keys: Any) -> dict[Any, int]:
    if not isinstance(pad, Mapping | None):
        raise LabError(f"pad must map dims to multiples, as in pad={{'S': 4}}; got {pad!r}.")
    named = {key.name if isinstance(key, Dim) else key: value for key, value in (pad or {}).items()}
    for key, multiple in named.items():
        if not isinstance(key, keys):
            raise LabError(f"pad cannot take {key!r} as a dim. Use a Dim's name, such as 'S'.")
        _check_multiple(f"The padding of dim {key!r}", multiple)
    return named


@dataclass(frozen=True)
class Layout:
    """How one tensor lies in memory. `pad` maps an axis, or a Dim's name, to a multiple."""

    storage: Storage | Literal["auto"] = "auto"
    packing: Packing | Int8Packing | Literal["auto"] = "auto"
    pad: Mapping[Any, int] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        check_choice("storage", self.storage, ("auto", *STORAGES))
        if self.packing not in tuple(INT8_PACKINGS):
            check_choice("packing", self.packing, CHOICES["packing"])
        object.__setattr__(self, "pad", _checked_padding(self.pad, int | str))


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `compile`."""

    storage: Storage | Literal["auto", "exported"] = "auto"
    packing: Packing | Literal["auto"] = "auto"
    align: int | None = None
    pad: Mapping[str, int] = field(default_factory=dict)
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    precision: Literal["fp16"] | None = None
    attention: Literal["auto", "staged", "flash"] = "auto"
    fuse: bool | Collection[str] = True
    reuse_memory: bool = True
    fallback: Literal["cpu", "error"] = "cpu"
    device: int | str | None = None
    limits: Limits = Limits()
    shaders: str | None = None
    """A folder whose files replace the library's shaders of the same name."""
    weight_storage: Storage = "buffer"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            check_choice(f"value of {name}=", getattr(self, name), choices)
        if self.align is not None:
            _check_multiple("align", self.align)
        layouts, limits = self.layouts or {}, as_limits(self.limits)
        if not isinstance(layouts, Mapping) or not all(
            isinstance(layout, Layout) for layout in layouts.values()
        ):
            raise LabError(f"layouts must map value names to lab.Layout objects; got {layouts!r}.")
        if not isinstance(self.fuse, bool | Collection):
            raise LabError(f"fuse must be True, False or a set of rule names; got {self.fuse!r}.")
        if not isinstance(self.fuse, bool):
            rules = [self.fuse] if isinstance(self.fuse, str) else self.fuse
            object.__setattr__(self, "fuse", frozenset(rules))
        object.__setattr__(self, "pad", _checked_padding(self.pad, str))
        object.__setattr__(self, "layouts", dict(layouts))
        object.__setattr__(self, "limits", limits)
        if not isinstance(self.shaders, SavedFolder | None):
            object.__setattr__(self, "shaders", str(user_path(self.shaders)))

    @property
    def stages_attention(self) -> bool:
        """`align` pads score tensors, so it asks for the attention that has them."""
        return self.attention == "staged" or (self.attention == "auto" and bool(self.align))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Options:
        for name in keywords:
            if name not in OPTION_NAMES:
                raise LabError(f"compile has no option {name!r}.{suggest(name, OPTION_NAMES)}")
        return cls(**keywords)


OPTION_NAMES = tuple(option.name for option in fields(Options))


def over_saved(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A caller's keywords over a graph's own. To pass a saved folder is to name it."""
    named = {name: str(each) for name, each in given.items() if isinstance(each, SavedFolder)}
    return {**saved, **given, **named}
