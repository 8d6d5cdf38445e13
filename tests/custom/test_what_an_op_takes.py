"""`storages=`, `precisions=` and `values=`; what `tune` requires; and why `fuse=` found nothing."""

import re

import pytest
import torch
import torch.nn.functional as F
from prototypes import forget_ops  # noqa: F401
from torch.testing import assert_close

import etvk_lab as lab
from etvk_lab.base.options import Options
from etvk_lab.custom import tuner
from etvk_lab.custom.trials import awkward_trials

LINEAR = """
int n = GLOBAL.x % out_columns, m = GLOBAL.x / out_columns;
if (m >= out_rows) return;
float total = b_load(n);
for (int k = 0; k < x_columns; k++) total += x_load(m, k) * w_load(n, k);
out_store(m, n, FINISH);
"""


def define_fraction(**settings):
    @lab.custom_op(elementwise="out = fract(x * 64.0);", **settings)
    def fraction(x):
        return torch.remainder(x * 64, 1)

    return fraction


def between_others(op, dtype=torch.float32):
    g = lab.Graph()
    x = g.op("neg", g.op("transpose", g.input("x", (7, 5), dtype), 0, 1))
    g.output(g.op("neg", g.op(op, g.op("view", x, [7, 5]))))
    return g


def formats(program, kernel):
    executor = program._executor
    dispatches = executor.specialization(executor.dims).dispatches
    (own,) = (dispatch for dispatch in dispatches if dispatch.kernel == kernel)
    return {(tensor.format.storage, tensor.format.stored) for tensor in own.tensors}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("own", "other"), [("buffer", "texture"), ("texture", "buffer")])
def test_the_compiler_keeps_to_storages_and_precisions(own, other, dtype):
    fraction = define_fraction(storages=own, precisions=["fp32"])
    x = (torch.randint(-2000, 2000, (7, 5)) / 1024).to(dtype)
    program = lab.compile(between_others(fraction, dtype), storage=other, precision="fp16")
    assert formats(program, "fraction") == {(own, torch.float32)}
    assert_close(program(x), -fraction(-x.T.reshape(7, 5)))


@pytest.mark.parametrize("storages", ["buffer", "texture"])
def test_an_op_for_fp32_is_not_rounded_on_the_way_in_or_out(storages):
    @lab.custom_op(elementwise="out = x * x;", storages=storages, precisions="fp32")
    def square(x):
        return x * x

    g, x = lab.Graph(), 1e5 * torch.randn(3, 5)
    g.output(g.op(square, g.input("x", (3, 5))))
    assert_close(lab.compile(g, precision="fp16")(x), x * x)


def test_what_cannot_be_a_texture_is_refused():
    @lab.custom_op(elementwise="x = 2.0 * x;", mutates="x", storages="texture")
    def double(x):
        x *= 2

    g = lab.Graph()
    g.op(double, g.state("x", (7, 5)))
    for graph in (g, between_others(define_fraction(storages="texture"))):
        lab.compile(graph, fallback="error")
        with pytest.raises(lab.LabError, match="a texture"):
            lab.compile(graph, limits=lab.Limits(max_texture_extent=4))


def test_an_op_for_halves_never_lowers_a_programs_precision():
    fraction = define_fraction(precisions="fp16")
    with pytest.raises(lab.LabError, match='only fp16; compile with precision="fp16"'):
        lab.compile(between_others(fraction), fallback="error")
    program = lab.compile(between_others(fraction), precision="fp16")
    assert formats(program, "fraction") == {("buffer", torch.float16)}
    assert all(layout.endswith("fp16") for layout in fraction.verify().table["layout"])


def test_verify_keeps_to_what_the_op_takes():
    def define(**settings):
        @lab.custom_op(elementwise="out = x * (1.0 - x * x / 6.0);", storages="buffer", **settings)
        def small_sine(x):
            return x.sin()

        return small_sine

    report = define(values=(-0.1, 0.1), precisions="fp32").verify()
    assert report.ok and not report.table["layout"].str.contains("texture|fp16").any()
    assert not define(values=(-0.1, 1), precisions="fp32").verify().ok


@pytest.mark.parametrize(
    "settings",
    [
        {"storages": "image"},
        {"storages": ()},
        {"precisions": 16},
        {"values": (1, 0)},
        {"values": 3},
    ],
)
def test_a_bad_declaration_is_explained(settings):
    with pytest.raises(lab.LabError, match=f"{next(iter(settings))}="):
        define_fraction(**settings)


def test_tune_and_compare_require_only_what_they_time(monkeypatch):
    # SHORTCUT is wrong only at numbers that a half can hold, and in fp32 verify draws none.
    @lab.custom_op(
        elementwise="out = SHORTCUT == 1 && x == round_half(x) && x != 0.0 ? 0.0 : x;",
        tune={"SHORTCUT": [0, 1]},
    )
    def same(x):
        return x + 0

    times = iter([(2.0, 0.0), (1.0, 0.0)])
    monkeypatch.setattr(tuner, "time_on_gpu", lambda *args, **keywords: next(times))
    report = same.tune(progress=False)
    assert report.best == same.constants == {"SHORTCUT": 1}
    assert "only as a width-packed buffer" in report.detail
    assert same.compare().ok and not same.compare(precision="fp16", SHORTCUT=1).ok
    assert same.verify().ok
    g = lab.Graph()
    g.output(g.op(same, g.input("x", (3,))))
    assert lab.compile(g, precision="fp16")(torch.ones(3)).all()
    assert not lab.compile(g)(torch.ones(3)).any()


def test_tune_runs_the_function_once_on_its_arguments():
    lengths = []

    @lab.custom_op(elementwise="out = x;", tune={"THREADS": [32]})
    def same(x):
        lengths.append(len(x))
        return x + 0

    same.tune(torch.ones(7, 5), progress=False)
    assert lengths.count(7) == 1


def test_awkward_shapes_do_not_make_a_huge_result():
    @lab.custom_op(glsl="", example=(torch.ones(2, 5), torch.ones(12)))
    def outer(x, y):
        return x[..., None] * y

    trials = awkward_trials(outer._kernel, Options(), every_layout=False)
    calls = [arguments for trial in trials for arguments in trial.values.values()]
    assert max(outer(**call).numel() for call in calls) <= 1 << 21
    assert any(call["x"].shape[-1] == 1031 for call in calls)


@pytest.mark.parametrize(
    ("finish", "right"),
    [("1.0 - 2.0 / (exp(2.0 * total) + 1.0)", True), ("tanh(total * 1.01)", False)],
)
def test_rounding_in_sums_that_cancel_is_allowed_for(finish, right):
    example = (torch.randn(6, 20), torch.randn(12, 20), torch.randn(12))

    @lab.custom_op(glsl=LINEAR.replace("FINISH", finish), example=example, storages="buffer")
    def dense(x, w, b):
        return F.linear(x, w, b).tanh()

    assert dense.verify().ok == right


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (
            lambda x, y: (x.cos() * 2 + y).tanh(),
            "ends at 'tanh', and has cos 'cos' where .* has sin",
        ),
        (lambda x, y: (x.sin() * 3 + y).tanh(), "it has 3(.0)? where the function has 2"),
        (lambda x, y: (((s := x.sin()) * 2 + y).tanh(), s), "'sin' is needed outside it too"),
        (lambda x, y: (x.sin() * 2 + 1).tanh(), "the number 1.* has its argument '[xy]'"),
        (lambda x, y: x - y, "No node is like the function's last op"),
    ],
)
def test_fuse_says_where_the_nearest_match_failed(model, reason):
    @lab.custom_op(elementwise="out = tanh(sin(x) * 2.0 + y);")
    def wave(x, y):
        return (x.sin() * 2 + y).tanh()

    inputs = (torch.randn(3, 5), torch.randn(3, 5))
    assert re.search(reason, repr(lab.rewrite(lab.trace(model, inputs), {"wave"})))
    for fitting in (wave.function, lambda x, y: wave(x, y)):
        assert not lab.rewrite(lab.trace(fitting, inputs), {"wave"}).unmatched
