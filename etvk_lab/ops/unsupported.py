"""ET-VK's ops that have no kernel here. They are known by name, so that a refusal can say why."""

from __future__ import annotations

import inspect
from typing import Any

from ..base.errors import LabError
from .registry import REGISTRY, Op, full_name, torch_op

_STATIC_INT8 = "the lab has no kernels for ET-VK's static int8 ops; export with float activations"
_PER_TOKEN = "the lab has no kernels for the older per-token int8 ops; quantise with torchao"
_TRAINING = "the lab has no kernels for ET-VK's training ops; it runs inference"


class _Refused(Op):
    """ExecuTorch defines these ops for PyTorch, and it may be imported later or never."""

    @property
    def signature(self) -> inspect.Signature:
        try:
            return Op(self.name, torch_op(self.name)).signature
        except AttributeError:
            return inspect.signature(self.reference)


def _refuse(name: str, reason: str, *mutates: str) -> None:
    def reference(*args: Any, **kwargs: Any) -> Any:
        try:
            overload = torch_op(name)
        except AttributeError:
            raise LabError(
                f"{reason}. To run it on the CPU, import executorch.backends.vulkan.custom_ops_lib"
            ) from None
        return overload(*args, **kwargs)

    REGISTRY[full_name(name)] = _Refused(
        full_name(name), reference, mutates=mutates, refusal=reason
    )


for _name in (
    "linear_q8ta_q8csw",
    "q8ta_add",
    "q8ta_conv2d",
    "q8ta_conv2d_dw",
    "q8ta_conv2d_pw",
    "q8ta_conv2d_transposed",
    "q8ta_linear",
    "q8ta_linear_gemv",
    "q8ta_pixel_shuffle",
    "q8ta_relu",
):
    _refuse(f"et_vk.{_name}", _STATIC_INT8)
for _name in ("fused_ce", "linear_dW", "linear_q4gsw_backward", "q4gsw_requant"):
    _refuse(f"et_vk.{_name}", _TRAINING)
_refuse("et_vk.adamw_step", _TRAINING, "param", "m", "v")
for _name in ("choose_qparams_per_token_asymmetric", "quantize_per_token", "dequantize_per_token"):
    _refuse(f"quantized_decomposed.{_name}", _PER_TOKEN)
