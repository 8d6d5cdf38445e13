"""Opening a `.pt2` runs none of its code. Each file here would make a folder, if any ran."""

import contextlib
import io
import json
import os
import zipfile

import pytest
import torch
from torch import nn

import etvk_lab as lab
from etvk_lab.cli import main

GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def saved(item):
    torch.save(item, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(scope="module")
def entries():
    shapes = [{0: torch.export.Dim("B", max=9)}]
    exported = torch.export.export(nn.Linear(4, 2), (torch.ones(3, 4),), dynamic_shapes=shapes)
    torch.export.save(exported, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def write(entries, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text("import os; os.mkdir('ran')")

    def write(changed):
        with zipfile.ZipFile("model.pt2", "w") as archive:
            for name, data in (entries | changed).items():
                archive.writestr(f"model/{name}", data)
        return "model.pt2"

    return write


def with_field(text, key, value):
    return json.dumps(json.loads(text, object_hook=lambda d: d | {key: value} if key in d else d))


@pytest.mark.parametrize(
    "name", ["data/sample_inputs/model.pt", "data/weights/model.pt", "data/constants/model.pt"]
)
def test_a_pickle_is_refused(write, name):
    with pytest.raises(lab.LabError, match="pickle.*trusted=True"):
        lab.load(write({name: saved(MakesFolder())}))
    with contextlib.suppress(lab.LabError):
        lab.load(write({name: saved(saved(MakesFolder()))}))
    assert not os.path.exists("ran")


def test_a_pickled_weight_is_refused(write, entries):
    changed = dict.fromkeys((name for name in entries if "/weight_" in name), saved(MakesFolder()))
    with pytest.raises(lab.LabError, match="pickle.*trusted=True"):
        lab.load(write(changed | {WEIGHTS: with_field(entries[WEIGHTS], "use_pickle", True)}))
    assert not os.path.exists("ran")


def test_the_other_ways_to_open_a_file_refuse_it_too(write):
    path = write({"data/sample_inputs/model.pt": saved(MakesFolder())})
    for attempt in (lambda: lab.fits(path, "android-2025"), lambda: lab.Workbench().load(path)):
        with pytest.raises(lab.LabError, match="trusted=True"):
            attempt()
    assert main(["profile", path]) != 0 and not os.path.exists("ran")


def test_a_trusted_file_is_unpickled(write):
    path = write({"data/sample_inputs/model.pt": saved(((MakesFolder(),), {}))})
    assert lab.load(path, trusted=True).nodes and os.path.exists("ran")


CODE = "__import__('os').mkdir('ran')"


def tree(kind, context):
    return json.dumps([1, {"type": kind, "context": context, "children_spec": []}])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("expr_str", CODE),
        ("expr_str", f"Max({CODE!r}, 1)"),
        ("guards_code", [CODE]),
        ("name", f"x={CODE}"),
        ("parameter_name", f'a", {CODE}, "'),
        ("target", "torch.os.mkdir"),
        ("target", "torch.ops.aten.from_file.default"),
        ("out_spec", tree("builtins.dict", '[{"__enum__": true, "fqn": "planted:A"}]')),
        (
            "in_spec",
            tree(
                "collections.defaultdict",
                {
                    "default_factory_module": "planted",
                    "default_factory_name": "",
                    "dict_context": [],
                },
            ),
        ),
    ],
)
def test_text_that_is_code_is_refused(write, entries, key, value):
    with pytest.raises(lab.LabError, match="could run code|cannot check"):
        lab.load(write({GRAPH: with_field(entries[GRAPH], key, value)}))
    assert not os.path.exists("ran")


@pytest.mark.parametrize("key", ["expr_str", "name", "as_int"])
def test_code_cannot_pose_as_a_string_argument(write, entries, key):
    with pytest.raises(lab.LabError):
        lab.load(write({GRAPH: with_field(entries[GRAPH], key, {"as_string": CODE})}))
    assert not os.path.exists("ran")


def test_compiled_code_and_other_programs_are_not_read(write, entries):
    others = {
        "data/aotinductor/model/model.so": b"not a library",
        "models/other.json": with_field(entries[GRAPH], "expr_str", CODE),
        "data/sample_inputs/other.pt": saved(MakesFolder()),
    }
    assert [node.label for node in lab.load(write(others)).nodes] == ["linear"]
    assert not os.path.exists("ran")


def test_every_kind_of_weight_is_read_as_it_was_saved(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(3, 4))
            self.parts = nn.ParameterDict({"a b-c": self.table})
            self.register_buffer("view", torch.randn(5, 6).bfloat16()[1:].T, persistent=False)
            self.empty, self.flags = torch.zeros(0, 2), torch.tensor([True, False])

        def forward(self, x, mode="it's"):
            y = (x * self.table + self.parts["a b-c"]).clamp(min=-torch.inf)
            return y, self.view * x[0], self.empty * x[0], self.flags * x[0]

    model, x, path = Model(), torch.randn(4), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (x, "it's")), path)
    torch.testing.assert_close(list(lab.compile(lab.load(path))(x)), list(model(x)))
