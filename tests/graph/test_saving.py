"""`.etvk` files, pickles and generated Python all give back the same graph."""

import copy
import json
import pickle
import random

import pytest
import safetensors
import safetensors.torch
import torch
from support import DATA, assert_close, on_vulkan

import etvk_lab as lab
from etvk_lab.base.files import bundled
from etvk_lab.graph.examples import example_graph
from etvk_lab.graph.graph import rebuild
from etvk_lab.graph.serialize import saving
from etvk_lab.graph.serialize.description import describe
from etvk_lab.ops.registry import REGISTRY

VERSION_1 = DATA / "version_1.etvk"
WEIGHT = torch.arange(24.0).view(4, 6).sin().T  # strided
OPTIONS = {
    "storage": "texture",
    "align": 8,
    "pad": {"S": 4},
    "layouts": {"x": lab.Layout("buffer", "height", {0: 2})},
    "precision": None,
    "fuse": frozenset({"builtin"}),
    "limits": lab.Limits(max_buffer_bytes=1 << 20, without={"fp16"}),
}


def assorted():
    """Something of every kind that the format holds. tests/data/version_1.etvk is this graph."""
    g, S = lab.Graph(), lab.Dim("S", max=9, min=2)
    x, pos = g.input("x", (2 * S + 1, 4)), g.scalar("pos", max=3, min=0)
    weight, tied = g.constant("weight", WEIGHT), g.constant('tied "é"\n', WEIGHT)
    g.constant("unused", torch.tensor([True, False]))
    total = g.state("total", (6,), initial=WEIGHT[:, 0])
    y = g.op("add", g.op("linear", x, weight), g.op("linear", x, tied), alpha=0.5, name="class")
    first, rest = g.op("split_with_sizes", y, [2, 4], 1, name="parts")
    g.assign(total, g.op("add", total, g.op("select", y, 0, 0)))
    window = g.op("slice", rest, 0, pos, g.op("add", pos, (S + 1) // 2))
    masked = g.op("masked_fill", first, g.op("lt", first, 0), -float("inf"))
    g.output(g.op("_to_copy", window, dtype=torch.float16), masked, g.op("mul", total, 2))
    g.exported = {"class": lab.Layout("texture", "channels")}
    g.delegates = {"class": 0, "parts": None}
    return g


def assert_same(found, expected):
    assert repr(found) == repr(expected)
    assert describe(found)[0] == describe(expected)[0]
    assert found.symbols == expected.symbols
    for name, value in expected.values.items():
        assert (found[name].data is None) == (value.data is None)
        if value.data is not None:
            torch.testing.assert_close(found[name].data, value.data, rtol=0, atol=0, equal_nan=True)


def reopened(graph, folder):
    graph.save(folder / "my modèle.etvk")
    return lab.load(folder / "my modèle.etvk")


def rewritten(path, change):
    """Change a file's description, and mend its checksum, as someone else's program could."""
    with safetensors.safe_open(VERSION_1, "pt") as file:
        metadata = file.metadata()
    tensors, description = safetensors.torch.load_file(VERSION_1), json.loads(metadata["graph"])
    change(description, metadata)
    text = json.dumps(description)
    metadata |= {"graph": text, "sha256": saving._checksum(text, tensors)}
    safetensors.torch.save_file(tensors, path, metadata)
    return path


def test_a_version_1_file_opens_and_runs():
    g = lab.load(VERSION_1)
    assert g.options == OPTIONS
    assert g.exported == {"class": lab.Layout("texture", "channels")}
    program, x = on_vulkan(g), torch.randn(7, 4)
    assert program.options.align == 8
    y = 1.5 * x @ WEIGHT.T
    masked = y[:, :2].masked_fill(y[:, :2] < 0, -torch.inf)
    assert_close(program(x, 1), [y[1:3, 2:].half(), masked, 2 * (WEIGHT[:, 0] + y[0])])


def test_a_file_holds_everything(tmp_path):
    g = assorted()
    g.options = OPTIONS
    found = reopened(g, tmp_path)
    assert_same(found, g)
    assert (found.options, found.delegates) == (OPTIONS, g.delegates)
    assert found["weight"].data.data_ptr() == found['tied "é"\n'].data.data_ptr()


def test_options_given_to_save_are_checked_and_leave_the_graph_alone(tmp_path):
    g = assorted()
    g.options = {"align": 2, "storage": "buffer"}
    g.save(tmp_path / "g.etvk", storage="texture", device="a card of mine")
    assert lab.load(tmp_path / "g.etvk").options == {"align": 2, "storage": "texture"}
    assert g.options == {"align": 2, "storage": "buffer"}
    with pytest.raises(lab.LabError, match="Did you mean 'storage'"):
        g.save(tmp_path / "g.etvk", storge="texture")


def test_constants_of_every_kind(tmp_path):
    g, base = lab.Graph(), torch.tensor([0.1, -0.0, torch.inf, torch.nan, -3, 7e4])
    for dtype in ("float64", "float16", "bfloat16", "complex64"):
        g.constant(dtype, base.to(getattr(torch, dtype)))
    for dtype in ("int64", "int32", "int16", "int8", "uint8", "bool"):
        g.constant(dtype, torch.arange(5).to(getattr(torch, dtype)))
    views = [base, base[1:4], base[::2], base[5], base[:0], base[:0], base.expand(2, 6), base[None]]
    for index, view in enumerate([*views, g["complex64"].data.conj(), base.view(torch.int32)]):
        g.constant(f"view{index}", view)
    found = reopened(g, tmp_path)
    assert repr(list(found.values.values())) == repr(list(g.values.values()))
    for name, value in g.values.items():
        torch.testing.assert_close(found[name].data, value.data, rtol=0, atol=0, equal_nan=True)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(11, 8), torch.nn.Linear(8, 11)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = torch.nn.functional.layer_norm(self.embed(tokens), (8,))
        x = torch.cat([x, x[1:] + torch.arange(tokens.shape[0] - 1)[:, None]])
        return self.head(x[::2]).clamp(max=torch.inf)


@pytest.mark.slow
def test_a_traced_graph(tmp_path):
    model, tokens = Model(), torch.tensor([1, 5, 10, 3, 0])
    g = lab.trace(model, (tokens[:4],), [{0: torch.export.Dim("S", min=3, max=16)}])
    found = reopened(g, tmp_path)
    assert_same(found, g)
    assert found.source is None
    assert_close(on_vulkan(found)(tokens), model(tokens).detach())


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(bundled("data").glob("pte/*.pte")), ids=lambda p: p.stem)
def test_a_graph_from_a_pte_file(tmp_path, path):
    weights = path.with_suffix(".ptd")
    g = lab.load(path, data=weights if weights.exists() else None)
    found = reopened(g, tmp_path)
    assert_same(found, g)
    assert (found.exported, found.delegates) == (g.exported, g.delegates)


@pytest.mark.slow
def test_every_op_goes_through_json_and_python():
    for op in (op for op in list(REGISTRY.values()) if op.cases):
        g = example_graph(op, op.cases[-1])
        description, tensors = describe(g)
        assert_same(rebuild(json.loads(json.dumps(description, allow_nan=False)), tensors), g)
        script = {}
        exec(g.to_python().rpartition("program =")[0], script)
        assert describe(script["g"])[0]["nodes"] == description["nodes"]


@pytest.mark.parametrize("duplicate", [lambda g: pickle.loads(pickle.dumps(g)), copy.deepcopy])
def test_pickling(duplicate):
    g = assorted()
    g.options = OPTIONS
    assert_same(duplicate(g), g)


@pytest.mark.parametrize("build", [assorted, lab.llama_block])
def test_generated_python_builds_the_same_graph(build):
    g, script = build(), {}
    options = OPTIONS if build is assorted else {}
    exec(g.to_python(**options), script)
    assert repr(script["g"]) == repr(g)
    assert (script["g"].symbols, script["g"].exported) == (g.symbols, g.exported)
    assert all(getattr(script["program"].options, name) == options[name] for name in options)
    if build is assorted:
        assert torch.equal(script["g"]["weight"].data, WEIGHT)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half of it")
        raise OSError(28, "No space left on device")

    path = tmp_path / "g.etvk"
    path.write_bytes(b"old")
    path.chmod(0o640)
    with monkeypatch.context() as patch, pytest.raises(lab.LabError, match="g.etvk: No space"):
        patch.setattr(safetensors.torch, "save_file", fill_the_disk)
        assorted().save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
    assorted().save(path)
    assert path.stat().st_mode & 0o777 == 0o640
    for wrong in (tmp_path / "absent" / "g.etvk", tmp_path):
        with pytest.raises(lab.LabError, match="Could not save"):
            assorted().save(wrong)


def test_a_graph_outlives_its_file(tmp_path):
    found = reopened(assorted(), tmp_path)
    next(tmp_path.iterdir()).write_bytes(b"")
    assert torch.equal(found["weight"].data, WEIGHT)


def test_a_newer_version_is_named(tmp_path):
    path = rewritten(tmp_path / "g.etvk", lambda graph, metadata: metadata.update(version="2"))
    with pytest.raises(lab.LabError, match="version 2.*up to version 1. Upgrade"):
        lab.load(path)


def test_a_missing_custom_op_is_named(tmp_path):
    change = {"op": "custom.my_gate.default"}
    path = rewritten(tmp_path / "g.etvk", lambda graph, _: graph["nodes"][0].update(change))
    with pytest.raises(lab.LabError, match="linear: The op 'custom.my_gate.*code that defines it"):
        lab.load(path)


def test_arguments_that_were_renamed_go_by_their_order(tmp_path):
    def rename(graph, metadata):
        for node in graph["nodes"]:
            node["arguments"] = {f"old_{name}": a for name, a in node["arguments"].items()}

    assert_same(lab.load(rewritten(tmp_path / "g.etvk", rename)), lab.load(VERSION_1))


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("aten.save.default", {"item": 1, "filename": "written"}),
        ("aten.from_file.default", {"filename": "written", "shared": True, "size": 4}),
        ("from_file", {"filename": "written", "shared": True, "size": 4}),
        ("aten._print.default", {"s": "written"}),
        ("aten.manual_seed.default", {"seed": 1}),
        ("aten.set_grad_enabled.default", {"val": False}),
    ],
)
def test_ops_with_side_effects_are_refused(tmp_path, monkeypatch, op, arguments):
    monkeypatch.chdir(tmp_path)
    node = {"name": "first", "op": op, "arguments": arguments}
    path = rewritten(tmp_path / "g.etvk", lambda graph, _: graph["nodes"].insert(0, node))
    with pytest.raises(lab.LabError, match="first: .* may do more than compute"):
        lab.load(path)
    assert list(tmp_path.iterdir()) == [path]


def test_text_is_never_evaluated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "open('written', 'w')"
    view = {"name": "v", "op": "view", "arguments": {"x": {"value": "x"}, "size": [code]}}
    for change in (
        lambda graph, _: graph["inputs"][0].update(shape=[["+", code, 1]]),
        lambda graph, _: graph["inputs"][0].update(dtype=code),
        lambda graph, _: graph["nodes"].append(view),
    ):
        with pytest.raises(lab.LabError):
            lab.load(rewritten(tmp_path / "g.etvk", change))
    assert not (tmp_path / "written").exists()


def test_damage_anywhere_is_caught(tmp_path):
    whole, path, draw = VERSION_1.read_bytes(), tmp_path / "g.etvk", random.Random(0)
    spoilt = [whole[:length] for length in (0, 4, 8, *draw.sample(range(len(whole)), 100))]
    end = len(whole) - 2  # the last two are bools, whose high bits mean nothing
    for place in (*range(8), *range(8, end, 7), *range(end - 130, end)):
        flipped = whole[place] ^ 1 << draw.randrange(8)
        spoilt.append(whole[:place] + bytes([flipped]) + whole[place + 1 :])
    for contents in (*spoilt, whole + b"\0", draw.randbytes(5000), safetensors.torch.save({})):
        path.write_bytes(contents)
        with pytest.raises(lab.LabError, match="g.etvk"):
            saving.load_into(lab.Graph(), path)


@pytest.mark.slow
def test_a_malformed_description_gives_only_lab_errors(tmp_path):
    draw = random.Random(0)
    junk = [None, True, -1, 2**70, 0.5, "", "S", "x", [], [[]], ["*"], ["//", 1], {}, {"size": []}]

    def places(item):
        if isinstance(item, dict | list):
            for key in list(item) if isinstance(item, dict) else range(len(item)):
                yield item, key
                yield from places(item[key])

    def spoil(description, metadata):
        parent, key = draw.choice(list(places(description)))
        if draw.random() < 0.2:
            del parent[key]
        else:
            parent[key] = draw.choice(junk)

    refused = 0
    for _ in range(400):
        try:
            assert repr(lab.load(rewritten(tmp_path / "g.etvk", spoil)))
        except lab.LabError as error:
            refused += "g.etvk" in str(error)
    assert refused > 250


def test_a_custom_op_goes_by_name(tmp_path):
    def define():
        @lab.custom_op(elementwise="out = 3.0 * x;")
        def saved_triple(x):
            return 3 * x

        return saved_triple

    g, op, x = lab.Graph(), define(), torch.randn(5)
    g.output(g.op(op, g.input("x", (5,))))
    g.save(tmp_path / "g.etvk")
    op.remove()
    with pytest.raises(lab.LabError, match="saved_triple.*code that defines it"):
        lab.load(tmp_path / "g.etvk")
    op = define()
    try:
        assert_close(on_vulkan(lab.load(tmp_path / "g.etvk"))(x), 3 * x)
    finally:
        op.remove()
