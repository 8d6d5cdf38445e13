"""What the tests share."""

import torch

import etvk_lab as lab
from etvk_lab.graph.eager import run_node
from etvk_lab.runtime.executor import initial_state

LAYOUTS = [
    {"storage": storage, "packing": packing}
    for storage in ("buffer", "texture")
    for packing in ("width", "height", "channels")
]
STORAGES = ["buffer", "texture"]


def layout_id(layout):
    return "-".join(map(str, layout.values()))


def on_vulkan(graph, **options):
    return lab.compile(graph, fallback="error", **options)


def assert_close(found, expected, tolerance=None):
    """Elementwise, relative to the element or to the tensor's typical size."""
    if not isinstance(expected, torch.Tensor):
        if isinstance(expected, tuple | list):
            assert len(found) == len(expected)
            for pair in zip(found, expected, strict=True):
                assert_close(*pair, tolerance)
        else:
            assert found == expected
        return
    if not expected.is_floating_point():
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        return
    tolerance = tolerance or (5e-3 if expected.dtype == torch.float16 else 1e-4)
    finite = expected[expected.isfinite()].double().abs()
    typical = (
        float(finite.mean().clamp(max=10 * finite.median().clamp(min=1))) if finite.numel() else 0.0
    )
    torch.testing.assert_close(
        found, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True
    )


def run_eagerly(graph, inputs, numbers=None):
    """The graph's outputs from its ops' PyTorch references. `numbers` gives any dims."""
    numbers = dict(numbers or {})
    tensors = {state: initial_state(state) for state in graph.states}
    for value, given in zip(graph.inputs, inputs, strict=True):
        if value.is_tensor:
            tensors[value] = given.clone()
        else:
            numbers[value.name] = given
    for node in graph.nodes:
        tensors |= run_node(node, tensors, numbers)
    return [tensors.get(value, value.data) for value in graph.outputs]


def as_list(result):
    return list(result) if isinstance(result, tuple) else [result]
