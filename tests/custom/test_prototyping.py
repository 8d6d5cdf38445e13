"""Custom ops that write in place or print, and edits to the library's own shaders."""

import pytest
import torch
from prototypes import define_rope_cache, forget_ops  # noqa: F401
from torch.testing import assert_close

import etvk_lab as lab
from etvk_lab.codegen.templates import SHADERS

# In place


@pytest.mark.slow
def test_an_op_that_writes_in_place_is_verified_and_compared():
    rope_cache = define_rope_cache()
    before = rope_cache._reference.example["cache"].clone()
    comparison = rope_cache.compare()
    assert comparison.ok and comparison.table["dispatches"]["custom op"] == 1
    assert torch.equal(rope_cache._reference.example["cache"], before)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_a_traced_model_keeps_what_the_op_writes(storage):
    rope_cache = define_rope_cache()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.ones(9, 3, 8))

        def forward(self, k, cos, sin, pos):
            rope_cache(k, cos, sin, self.cache, pos[0].item())
            return self.cache.sum(0)

    def inputs(pos):
        return torch.randn(2, 3, 8), torch.randn(2, 4), torch.randn(2, 4), torch.tensor([pos])

    model = Model()
    program = lab.compile(lab.trace(Model(), inputs(0)), storage=storage, fallback="error")
    for pos in (0, 2, 7, 1):
        given = inputs(pos)
        assert_close(program(*given), model(*given))


def define_put(glsl):
    @lab.custom_op(
        glsl=glsl,
        mutates="table",
        threads=lambda x: x.numel(),
        example=(torch.randn(7, 6), torch.randn(6), 3),
    )
    def put(table, x, row: int):
        old = table[row].clone()
        table[row] += x
        return old

    return put


PUT = """
int i = GLOBAL.x;
if (i >= x_numel) return;
out_store(i, table_load(row, i));
table_store(row, i, table_load(row, i) + x_load(i));
"""


@pytest.mark.slow
def test_single_elements_are_written_in_place_beside_a_result():
    assert define_put(PUT).verify().ok
    ignores_row = define_put(PUT.replace("(row,", "(3,")).verify()
    assert not ignores_row.ok


def test_elementwise_ops_write_in_place():
    @lab.custom_op(elementwise="float a = x; x = y; y = a; out = a + x;", mutates=("x", "y"))
    def swap(x, y):
        old = x.clone()
        x.copy_(y), y.copy_(old)
        return x + y

    g, x, y = lab.Graph(), torch.randn(3, 5), torch.randn(3, 5)
    g.output(g.op(swap, g.input("x", (3, 5)), g.input("y", (3, 5))))
    first, second = x.clone(), y.clone()
    assert_close(lab.compile(g, fallback="error")(first, second), x + y)
    assert_close((first, second), (y, x))


def test_mistakes_about_writing_in_place_are_explained():
    def fill(x, y):
        x.copy_(y)

    with pytest.raises(lab.LabError, match="mutates= names 'z'"):
        lab.custom_op(elementwise="x = y;", mutates="z")(fill)
    with pytest.raises(lab.LabError, match="declare mutates='x'"):
        lab.custom_op(elementwise="x = y;", mutates="y")(fill)

    @lab.custom_op(elementwise="x = y;", mutates="x")
    def forgets(x, y):
        x.clone().copy_(y)

    with pytest.raises(lab.LabError, match="leaves x unchanged"):
        forgets.verify()


# printf


def define_noisy(statement):
    glsl = (
        f"int i = GLOBAL.x;\nif (i >= x_numel) return;\n{statement}\nout_store(i, 2 * x_load(i));"
    )

    @lab.custom_op(glsl=glsl, example=(torch.arange(8.0),))
    def noisy(x, eps=0.5):
        return 2 * x

    return noisy


def run(op, x):
    g = lab.Graph()
    g.output(g.op(op, g.input("x", x.shape)))
    return lab.compile(g, fallback="error")(x)


def test_printf_shows_lines_in_the_threads_order(capsys):
    noisy = define_noisy(
        'if (i % 4 == 0) printf("eps, // x_load(%d) = %.1v4f; %5.2f %x 100%%\\n", -i,\n'
        '  x_load4(i), eps, 255); else if (i == 1) printf("one");'
    )
    x = torch.arange(8.0)
    assert_close(run(noisy, x), 2 * x)
    assert capsys.readouterr().out.splitlines() == [
        "eps, // x_load(0) = 0.0, 1.0, 2.0, 3.0;  0.50 ff 100%",
        "one",
        "eps, // x_load(-4) = 4.0, 5.0, 6.0, 7.0;  0.50 ff 100%",
    ]


def test_printf_has_a_cap_and_verify_prints_once(capsys):
    noisy = define_noisy('printf("%d", i);')
    run(noisy, torch.zeros(5000))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 101 and lines[-1].startswith("... and 4,900 more")

    @lab.custom_op(elementwise='printf("%g", x); out = -x;', example=(torch.arange(3.0),))
    def minus(x):
        return -x

    assert minus.verify().ok
    assert capsys.readouterr().out.split() == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ('printf("%d %d", i);', "needs 2 values, and gets 1"),
        ('printf("%s", i);', "printf knows"),
        ("printf(i);", "takes a format first"),
        ('printf("%d", j);', "'j' : undeclared"),
    ],
)
def test_a_bad_printf_is_explained(call, message):
    with pytest.raises(lab.LabError, match=f"line 3 of the GLSL.*{message}"):
        define_noisy(call).source()


# shaders=


def replace_shader(folder, name, old, new):
    text = (SHADERS / name).read_text()
    assert old in text
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text.replace(old, new))


def sigmoid_graph():
    g = lab.Graph()
    g.output(g.op("sigmoid", g.input("x", (lab.Dim("S", max=9), 5))))
    return g


def test_a_folder_replaces_shaders_and_no_cache_hides_an_edit(tmp_path):
    graph, x = sigmoid_graph(), torch.randn(3, 5)
    store, programs = "out_store4(row, column, results)", {}
    for shift in (1, 2):
        replace_shader(tmp_path, "pointwise.glsl", store, f"{store[:-1]} + {shift})")
        programs[shift] = lab.compile(graph, shaders=tmp_path)
    for shift, program in programs.items():
        assert_close(program(x), x.sigmoid() + shift)
    assert not programs[2].check(x).ok
    replace_shader(
        tmp_path, "include/prelude.glsl", "1.0 / (1.0 + exp(-x))", "3.0 / (1.0 + exp(-x))"
    )
    assert_close(lab.compile(graph, shaders=str(tmp_path))(x), 3 * x.sigmoid() + 2)
    assert_close(lab.compile(graph)(x), x.sigmoid())


def test_an_edit_with_too_much_shared_memory_is_refused(tmp_path):
    uses = "shared float wide[1 << 18];\nvoid main() {\n  wide[THREAD] = 1.0;"
    replace_shader(tmp_path, "pointwise.glsl", "void main() {", uses)
    with pytest.raises(lab.LabError, match="1,048,576 bytes of shared memory.*smaller tiles"):
        lab.compile(sigmoid_graph(), shaders=tmp_path)(torch.randn(3, 5))


def test_mistakes_in_a_folder_of_shaders_are_explained(tmp_path):
    graph, x = sigmoid_graph(), torch.randn(3, 5)
    with pytest.raises(lab.LabError, match="not a folder"):
        lab.compile(graph, shaders=tmp_path / "absent")
    for old, new, message in (
        ("return result;", "return reslt;", r"pointwise.glsl:11: error: 'reslt'"),
        ("statement |", "statment |", "pointwise.glsl, line 10: UndefinedError"),
        ("statement |", "statement ||", "pointwise.glsl, line 10: TemplateSyntaxError"),
        ("statement |", "1 // 0 ~ statement |", "line 10: ZeroDivisionError"),
    ):
        replace_shader(tmp_path, "pointwise.glsl", old, new)
        with pytest.raises(lab.LabError, match=message):
            lab.compile(graph, shaders=tmp_path)(x)
    (tmp_path / "pointwise.glsl").rename(tmp_path / "pointwize.glsl")
    with pytest.warns(UserWarning, match="replaces no shader. Did you mean 'pointwise.glsl'"):
        lab.compile(graph, shaders=tmp_path)
