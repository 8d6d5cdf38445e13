"""Random graphs, in random layouts and with random options, against PyTorch.

A failure prints its graph and options. For more seeds, from `tests/`:

    python -m compiler.test_random_graphs 16 400
"""

import sys

import pytest
import torch
from random_graphs import Grower
from support import as_list, on_vulkan

from etvk_lab.graph.eager import run_node


def expected_values(graph, tensors, length):
    """Runs the graph in PyTorch. Gives, for each value, the largest magnitude that led to it."""
    peaks = {}
    for node in graph.nodes:
        results = run_node(node, tensors, {"S": length})
        tensors |= results
        sizes = [
            float(result.double().abs().max()) for result in results.values() if result.numel()
        ]
        peak = max([1, *sizes, *(peaks.get(value, 1) for value in node.inputs)])
        peaks |= dict.fromkeys((*results, *node.mutated), peak)
    return peaks


def try_seed(seed):
    grower = Grower(seed)
    graph, options = grower.graph, grower.options()
    print(graph, options, sep="\n")
    tolerance = 1e-2 if options["precision"] or grower.dtype == torch.float16 else 2e-5
    tensors = {state: torch.zeros(state.shape, dtype=state.dtype) for state in graph.states}
    with on_vulkan(graph, **options) as program:
        for length in (grower.randint(2, 8), 9, 1):
            inputs = grower.inputs(length)
            # The check leaves NaN in padding and unwritten memory, and says where a fault starts.
            print(f"S = {length}:", program.check(*inputs))
            found = as_list(program(*inputs))
            tensors |= zip(graph.inputs, inputs, strict=True)
            peaks = expected_values(graph.pruned(), tensors, length)
            for value, result in zip(graph.outputs, found, strict=True):
                allowed = tolerance * peaks[value] * value.dtype.is_floating_point
                torch.testing.assert_close(result, tensors[value], rtol=0, atol=allowed)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 2)) for seed in range(16)]
)
def test_random_graph(seed):
    try_seed(seed)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(f"\nSeed {seed}")
        try_seed(seed)
