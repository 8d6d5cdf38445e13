"""Quantizes a model to static int8 as ExecuTorch's users do, with PT2E."""

from __future__ import annotations

import torch

from ...base.errors import LabError


def convert_to_int8(
    model: torch.nn.Module,
    inputs: tuple[torch.Tensor, ...],
    per_channel: bool = True,
    dynamic_shapes: tuple[object, ...] | None = None,
) -> torch.fx.GraphModule:
    """The converted model, with its activations' scales calibrated on `inputs`."""
    try:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    except ImportError as error:
        raise LabError(f"Quantizing needs ExecuTorch and torchao: {error}.") from error

    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=per_channel)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    exported = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
    prepared = prepare_pt2e(exported.module(), quantizer)
    with torch.no_grad():
        prepared(*inputs)
    return convert_pt2e(prepared).requires_grad_(False)
