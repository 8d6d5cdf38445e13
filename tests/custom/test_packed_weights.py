"""`prepack=`, 2-D textures, and the names of a template that bind themselves."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from prototypes import forget_ops  # noqa: F401
from support import DATA
from torch.testing import assert_close

import etvk_lab as lab
from etvk_lab.gpu.device import open_device

TEMPLATES = DATA / "templates"
NIBBLES = """
int n = GLOBAL.x % out_columns, m = GLOBAL.x / out_columns;
if (m >= out_rows) return;
float total = 0.0;
for (int k = 0; k < 8 * w_columns; k++)
  total += x_load(m, k) * float(bitfieldExtract(w_load(n, k / 8), 4 * (k % 8), 4));
out_store(m, n, total);
"""


def blocks(w):
    return w.view(len(w) // 4, 4, -1, 4).permute(2, 0, 3, 1).flatten(1)


def define_product(pack=blocks, **settings):
    @lab.custom_op(
        template=TEMPLATES / "product.glsl",
        prepack={"w": pack},
        threads=lambda out: (out.columns // 4, out.rows),
        workgroup=(8, 8),
        example=(torch.randn(6, 20), torch.randn(12, 20)),
        **settings,
    )
    def product(x, w):
        assert w.shape[0] % 4 == 0 and w.shape[1] % 4 == 0
        return F.linear(x, w)

    return product


def define_plane(folder=TEMPLATES, **settings):
    @lab.custom_op(
        template=folder / "plane.glsl",
        threads=lambda out: ((out.columns + 3) // 4, out.rows),
        workgroup=(8, 8),
        **settings,
    )
    def plane(x, gain: int = 3):
        return x * gain

    return plane


def with_weight(op, w, rows=5):
    g = lab.Graph()
    g.output(g.op(op, g.input("x", (rows, w.shape[1])), g.constant("w", w)))
    return g


def one_call(op, *shape, dtype=torch.float32):
    g = lab.Graph()
    g.output(g.op(op, g.input("x", shape, dtype)))
    return g


@pytest.mark.parametrize("options", [{}, {"storage": "texture", "packing": "channels"}])
def test_a_2d_texture_is_read_and_written(options):
    plane = define_plane(example=(torch.randn(2, 3, 5),))
    graph = one_call(plane, 2, lab.Dim("H", max=9), lab.Dim("W", max=11))
    program = lab.compile(graph, fallback="error", **options)
    for shape in ((2, 9, 11), (2, 1, 1), (2, 3, 8)):
        x = torch.randn(shape)
        assert_close(program(x), 3 * x)


def test_int32_words_fill_an_unsigned_texture():
    x = torch.randint(-(2**29), 2**29, (7, 9), dtype=torch.int32)
    program = lab.compile(one_call(define_plane(example=(x,)), 7, 9, dtype=torch.int32))
    assert "plane_uint32" in set(program.dispatches["note"])
    assert torch.equal(program(x), 3 * x)


def test_a_2d_texture_has_its_own_limit():
    plane, x = define_plane(), torch.randn(70, 300)
    program = lab.compile(one_call(plane, 70, 300), limits=lab.Limits(max_texture_extent=16))
    assert_close(program(x), 3 * x)
    most = open_device().adapter.capabilities.max_texture_extent_2d
    with pytest.raises(lab.LabError, match=f"must be one texture.*limit of {most}"):
        lab.compile(one_call(plane, most + 1, 4))


def test_an_include_may_lie_in_a_folder_above(tmp_path):
    inner = shutil.copytree(TEMPLATES, tmp_path / "inner")
    file = inner / "plane.glsl"
    file.write_text(file.read_text().replace("void main", '#include "far.glslh"\nvoid main'))
    (tmp_path / "far.glslh").write_text('#include "near.glslh"\n')
    for folder in (tmp_path, inner):
        (folder / "near.glslh").write_text(f"// from {folder.name}\n")
    assert "// from " in define_plane(inner).source()
    (tmp_path / "near.glslh").unlink()
    assert "// from inner" in define_plane(inner).source()


def test_a_product_with_packed_weights_is_verified_in_each_storage_of_them():
    report = define_product().verify()
    assert report.ok, report
    assert "width-packed buffer, weights in textures, fp16" in set(report.table["layout"])
    assert not define_product(lambda w: blocks(w.flip(1))).verify().ok


@pytest.mark.parametrize(("storage", "variant"), [("buffer", "buffer"), ("texture", "texture2d")])
def test_a_weight_is_packed_once_for_each_compile(storage, variant):
    calls, w = [], torch.randn(12, 8)

    def spoiling(w):
        calls.append(w)
        packed = blocks(w).clone()
        w.zero_()
        return packed

    graph = with_weight(define_product(spoiling), w, lab.Dim("M", max=40))
    program = lab.compile(graph, weight_storage=storage, fallback="error")
    assert list(program.dispatches["note"]) == [f"product_{variant}_float"]
    for x in (torch.randn(40, 8), torch.randn(1, 8)):
        assert_close(program(x), x @ w.T)
    assert program.check(x).ok and len(calls) == 1 and w.any()
    w.neg_()
    assert_close(lab.compile(graph, weight_storage=storage)(x), x @ w.T)
    assert_close(program(x), -x @ w.T)


def test_a_packed_op_is_fused_called_and_saved_with_its_plain_weight(tmp_path):
    product, x = define_product(), torch.randn(2, 5, 8)
    layer = torch.nn.Linear(8, 12, bias=False)
    expected = layer(x).detach()
    for graph, fuse in (
        (lab.trace(layer, (x,)), {"product"}),
        (lab.trace(lambda x: product(x, layer.weight), (x,)), False),
    ):
        lab.rewrite(graph, fuse).after.save(tmp_path / "saved.etvk")
        saved = lab.load(tmp_path / "saved.etvk")
        assert [v.shape for v in saved.values.values() if v.kind == "constant"] == [(12, 8)]
        for program in (lab.compile(graph, fuse=fuse), lab.compile(saved, packing="height")):
            assert "product" in set(program.dispatches["kernel"])
            assert_close(program(x), expected)


def test_a_weight_that_is_no_constant_is_refused_and_not_matched():
    product, inputs = define_product(), (torch.randn(5, 8), torch.randn(12, 8))
    with pytest.raises(lab.LabError, match="packs 'w' at compile time, so it must be a constant"):
        lab.compile(lab.trace(lambda x, w: product(x, w), inputs))
    with pytest.warns(UserWarning, match="no match for product.*needs a constant for 'w'"):
        program = lab.compile(lab.trace(lambda x, w: F.linear(x, w), inputs), fuse={"product"})
    assert_close(program(*inputs), F.linear(*inputs))
    ragged = lab.trace(torch.nn.Linear(8, 10, bias=False), inputs[:1])
    assert "an assert does, on x as float32 [5, 8]" in lab.rewrite(ragged, {"product"}).unmatched[0]


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32])
def test_a_glsl_body_reads_four_bit_words(dtype, tmp_path):
    def words(w):
        return ((w.long() & 15).view(len(w), -1, 8) << 4 * torch.arange(8)).sum(-1).to(dtype)

    x, w = torch.randn(5, 16), torch.randint(-8, 8, (7, 16), dtype=torch.int8)

    @lab.custom_op(glsl=NIBBLES, prepack={"w": words}, example=(x, w))
    def four_bit(x, w):
        assert w.shape[1] % 8 == 0
        return x @ w.float().T

    for options in ({}, {"storage": "texture", "weight_storage": "texture"}):
        assert_close(lab.compile(with_weight(four_bit, w), **options)(x), four_bit(x, w))
    four_bit.export(tmp_path)
    assert np.load(tmp_path / "four_bit.npz")["input_w"].shape == (7, 2)


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (3, "maps arguments to functions"),
        (lambda w: w.view(7, -1), r"prepack\['w'\] fails on \[12, 20\]"),
        (lambda w: None, "must be a tensor"),
        (lambda w: w.cfloat(), "gives torch.complex64"),
        (lambda w: w.char(), "'w' is int8. No variant suits it"),
    ],
)
def test_a_bad_prepack_is_explained(pack, message):
    with pytest.raises(lab.LabError, match=message):
        define_product(pack).source()


def test_only_the_names_that_are_left_need_a_binding():
    @lab.custom_op(
        template=TEMPLATES / "ramp.glsl",
        variant="add_ramp",
        bind={"t_in": "x"},
        example=(torch.randn(2, 3, 5, 7), 4),
    )
    def ramp(x, start: int):
        return x + start

    with pytest.raises(lab.LabError, match="nothing for (meta, sizes|sizes, meta)\\. ") as error:
        ramp.source()
    assert not any(name in str(error.value) for name in ("t_out", "t_in", "in_layout", "start"))
