"""Every case that an op declares, against its PyTorch reference."""

import zlib
from collections import Counter

import pytest
import torch
from support import KERNEL_OPS, LAYOUTS, as_list, assert_close, layout_id, on_vulkan, run_eagerly

from etvk_lab.graph.examples import example_graph
from etvk_lab.ops.cases import Example


def variants():
    """Width packing in both storages, in fp16 or fp32 by turns, and one other layout.

    Formulas share one kernel, and `test_special_values` has each in every dtype. So once a form of
    arguments has been through the layouts, only one formula in six takes it through them again.
    """
    others = [layout for layout in LAYOUTS if layout["packing"] != "width"]
    seen = Counter()
    for op in KERNEL_OPS:
        for index, case in enumerate(op.cases):
            turn = zlib.crc32(op.name.encode()) + index
            dtypes = [torch.float32, torch.float16][:: 1 if turn // 4 % 2 else -1]
            form = tuple((a.shape, a.dtype) for a in case.args if isinstance(a, Example))
            repeats = op.formula and seen[form] % 6
            seen[form] += bool(op.formula)
            tier = pytest.mark.large if repeats else pytest.mark.slow
            chosen = [
                (LAYOUTS[0], dtypes[0], ()),
                (LAYOUTS[3], dtypes[1], tier),
                (others[turn % 4], torch.float32, tier),
            ]
            for layout, dtype, marks in chosen:
                name = f"{op.name}-{index}-{layout_id(layout)}-{str(dtype)[6:]}"
                yield pytest.param(op, case, layout, dtype, id=name, marks=marks)


def test_every_kernel_declares_cases():
    assert [op.name for op in KERNEL_OPS if not op.cases] == []


@pytest.mark.parametrize(("op", "case", "layout", "dtype"), list(variants()))
def test_case(op, case, layout, dtype):
    graph = example_graph(op, case, dtype)
    inputs = [value.data for value in graph.inputs]
    with on_vulkan(graph, fuse=False, **layout) as program:
        # The check leaves NaN in all the padding, and in whatever a kernel fails to write.
        report = program.check(*inputs)
        assert report.ok, report
        assert_close(as_list(program(*inputs)), run_eagerly(graph, inputs))
