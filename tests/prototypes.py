"""Custom ops of the kinds that people take to ET-VK, for the tests that need one."""

import pytest
import torch
import torch.nn.functional as F

import etvk_lab as lab
from etvk_lab.custom import autotune_cache
from etvk_lab.custom import op as custom_ops


@pytest.fixture(autouse=True)
def forget_ops(tmp_path, monkeypatch):
    monkeypatch.setattr(autotune_cache, "cache_folder", lambda: tmp_path / "cache")
    before = set(custom_ops._DEFINED)
    yield
    for name in custom_ops._DEFINED.keys() - before:
        custom_ops._DEFINED[name].remove()


def define_gate():
    @lab.custom_op(elementwise="out = x * sigmoid(x) * y + shift;")
    def gate(x, y, shift: float = 0.5):
        """A gated activation."""
        return F.silu(x) * y + shift

    return gate


def define_add_norm():
    @lab.custom_op(
        glsl="""
        int row = GROUP.x * (THREADS / CLUSTER_SIZE) + CLUSTER_ID;
        int end = row < x_rows ? x_columns : 0;

        float squares = 0.0;
        for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) {
          vec4 total = x_load4(row, i) + update_load4(row, i);
          squares += dot(total, total);
        }
        float scale = inversesqrt(cluster_sum(squares) / float(x_columns) + eps);

        for (int i = 4 * THREAD_IN_CLUSTER; i < end; i += 4 * CLUSTER_SIZE) {
          vec4 total = x_load4(row, i) + update_load4(row, i);
          total_store4(row, i, total);
          normed_store4(row, i, total * scale * weight_load4(i));
        }
        """,
        outputs=("total", "normed"),
        threads=lambda x, CLUSTER_SIZE: x.rows * CLUSTER_SIZE,
        workgroup=64,
        tune={"CLUSTER_SIZE": [16]},
        example=(torch.randn(5, 24), torch.randn(5, 24), torch.randn(24)),
    )
    def add_norm(x, update, weight, eps=1e-6):
        total = x + update
        return total, total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps) * weight

    return add_norm


def define_linear_gelu():
    @lab.custom_op(
        glsl="""
        int column = 4 * GLOBAL.x, row = GLOBAL.y;
        if (column >= out_columns || row >= out_rows) return;
        vec4 sums = b_load4(column);
        for (int k = 0; k < x_columns; k += 4) {
          vec4 own = x_load4(row, k);
          for (int lane = 0; lane < 4; lane++) sums[lane] += dot(own, w_load4(column + lane, k));
        }
        for (int i = 0; i < 4; i++) sums[i] *= 0.5 + 0.5 * erf(0.70710678 * sums[i]);
        out_store4(row, column, sums);
        """,
        threads=lambda out: ((out.columns + 3) // 4, out.rows),
        workgroup=lambda WIDE: (WIDE, 4),
        tune={"WIDE": [16, 8]},
        example=(torch.randn(5, 24), torch.randn(16, 24), torch.randn(16)),
    )
    def linear_gelu(x, w, b):
        return F.gelu(F.linear(x, w, b))

    return linear_gelu


def define_capped():
    """ET-VK has no `erf`, and the function computes with one of its numbers."""

    @lab.custom_op(elementwise="out = min(erf(share * x) * (1.0 - share), 0.5);")
    def capped(x, share=0.5):
        return (torch.erf(share * x) * (1 - share)).clamp(max=0.5)

    return capped


def define_above_average():
    glsl = "average = decay * average + (1.0 - decay) * x; out = x > average ? x : fill;"

    @lab.custom_op(elementwise=glsl, mutates="average")
    def above_average(x, average, decay=0.9, fill=-torch.inf):
        average.copy_(decay * average + (1 - decay) * x)
        return torch.where(x > average, x, fill)

    return above_average


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def define_rope_cache():
    @lab.custom_op(
        glsl="""
        const int HALF = k_columns / 2;
        void main() {
          int d = 4 * GLOBAL.x, h = GLOBAL.y, s = GLOBAL.z;
          if (d >= HALF || h >= k_size(1) || s >= k_size(0)) return;
          vec4 a = k_load4(s, h, d), b = k_load4(s, h, d + HALF);
          vec4 c = cos_load4(s, d), n = sin_load4(s, d);
          cache_store4(pos + s, h, d, a * c - b * n);
          cache_store4(pos + s, h, d + HALF, b * c + a * n);
        }""",
        mutates="cache",
        threads=lambda k: (k.columns // 8, k.size(1), k.size(0)),
        workgroup=(4, 4, 4),
        example=(*map(torch.randn, [(5, 3, 16), (5, 8), (5, 8), (12, 3, 16)]), 4),
    )
    def rope_cache(k, cos, sin, cache, pos: int):
        assert k.shape[-1] % 8 == 0
        cache[pos : pos + k.shape[0]] = turned(k, cos, sin)

    return rope_cache
