"""ET-VK's ops that have no kernel here. They are known by name, so that an error can say why."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from ..base.errors import LabError
from .registry import OP_LIBRARIES, REGISTRY, Op, full_name, torch_op

_PER_TOKEN = "the lab has no kernels for the older per-token int8 ops; quantise with torchao"
_TRAINING = "the lab has no kernels for ET-VK's training ops; it runs inference"


class _Unsupported(Op):
    """ExecuTorch defines these ops for PyTorch, and it may be imported later or never."""

    @property
    def signature(self) -> inspect.Signature:
        try:
            return Op(self.name, torch_op(self.name)).signature
        except AttributeError:
            return inspect.signature(self.reference)


def _reference(name: str, reason: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        overload = torch_op(name)
    except AttributeError:
        raise LabError(f"{reason}. To run it on the CPU, import {OP_LIBRARIES['et_vk']}") from None
    return overload(*args, **kwargs)


_NAMES = {
    _TRAINING: [
        f"et_vk.{name}"
        for name in (
            "fused_ce",
            "linear_dW",
            "linear_q4gsw_backward",
            "q4gsw_requant",
            "adamw_step",
        )
    ],
    _PER_TOKEN: [
        f"quantized_decomposed.{name}"
        for name in (
            "choose_qparams_per_token_asymmetric",
            "quantize_per_token",
            "dequantize_per_token",
        )
    ],
}
for _reason, _names in _NAMES.items():
    for _name in map(full_name, _names):
        REGISTRY[_name] = _Unsupported(
            _name, partial(_reference, _name, _reason), unsupported_reason=_reason
        )
REGISTRY["et_vk.adamw_step.default"].mutates = ("param", "m", "v")
