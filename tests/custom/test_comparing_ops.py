"""`compare` with `against=` and `runner=`."""

import numpy as np
import pytest
import torch
from prototypes import forget_ops  # noqa: F401

import etvk_lab as lab
from etvk_lab.custom import compare
from etvk_lab.measure.noise import Samples


@pytest.fixture
def ops():
    @lab.custom_op(elementwise="out = x + x;", storages="texture")
    def original(x):
        return 2 * x

    @lab.custom_op(elementwise="out = 2.0 * values;")
    def edited(values):
        return 2 * values

    return original, edited


@pytest.mark.parametrize(
    ("time", "verdict"), [(2.0, "2.00× the speed of original"), (1.02, "a tie")]
)
def test_an_edit_is_timed_in_turn_with_the_original(ops, monkeypatch, time, verdict):
    original, edited = ops
    order, real = [], compare.samples

    def samples(executor, inputs):
        name = executor.graph.nodes[0].op.short_name
        order.append(name)
        count = real(executor, inputs).dispatches
        return Samples(np.full(3, time if name == "original" else 1.0), np.ones(3), count)

    monkeypatch.setattr(compare, "samples", samples)
    report = edited.compare(torch.randn(3, 5), against=original)
    assert [name for name in order if name != "mul"] == [
        "original",
        "edited",
        "edited",
        "original",
    ] * 2
    assert list(report.table.index) == ["unfused", "built-in rules", "original", "custom op"]
    assert list(report.table["dispatches"]) == [1] * 4  # each op in a storage that it takes
    assert verdict in report.headline and report.tied == (verdict == "a tie")
    assert report.speedup_over_other == pytest.approx(time)


def test_what_cannot_be_compared_with_is_refused(ops):
    @lab.custom_op(elementwise="out = x;")
    def wrong(x):
        return 2 * x

    @lab.custom_op(elementwise="out = x + y;")
    def total(x, y):
        return x + y

    for op, keywords, message in (
        (ops[1], {"against": wrong}, "against= is wrong"),
        (ops[1], {"against": total}, "cannot take"),
        (total, {"against": wrong}, "cannot take"),
        (ops[1], {"against": "original"}, "takes another custom op"),
        (ops[1], {"runner": "absent"}, "no runner at"),
    ):
        with pytest.raises(lab.LabError, match=message):
            op.compare(**keywords)


@pytest.mark.slow
def test_a_runner_that_fails_costs_only_its_own_rows(ops, tmp_path):
    from stand_ins import StandInRunner

    runner = StandInRunner(tmp_path / "runner")
    runner.lacks = {"etdump_path"}
    try:
        report = ops[1].compare(runner=tmp_path / "runner")
    finally:
        runner.close()
    assert report.speedup and len(report.table) == 3
    assert '"ET-VK, plain ops" has no time' in report.note and "import edited_etvk" in report.note
