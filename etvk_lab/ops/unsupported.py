"""ET-VK's ops that have no kernel here. They are known by name, so that an error can say why."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from ..base.errors import LabError
from .registry import OP_LIBRARIES, REGISTRY, Op, full_name, torch_op

_TRAINING = "the lab has no kernels for ET-VK's training ops; it runs inference"


class _Unsupported(Op):
    """ExecuTorch defines these ops for PyTorch, and it may be imported later or never."""

    @property
    def signature(self) -> inspect.Signature:
        try:
            return Op(self.name, torch_op(self.name)).signature
        except AttributeError:
            return inspect.signature(self.reference)


def _reference(name: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        overload = torch_op(name)
    except AttributeError:
        advice = f"To run it on the CPU, import {OP_LIBRARIES['et_vk']}"
        raise LabError(f"{_TRAINING}. {advice}") from None
    return overload(*args, **kwargs)


for _short in ("fused_ce", "linear_dW", "linear_q4gsw_backward", "q4gsw_requant", "adamw_step"):
    _name = full_name(f"et_vk.{_short}")
    REGISTRY[_name] = _Unsupported(_name, partial(_reference, _name), unsupported_reason=_TRAINING)
REGISTRY["et_vk.adamw_step.default"].mutates = ("param", "m", "v")
