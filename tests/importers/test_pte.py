"""Stored `.pte` files, against the outputs that PyTorch gave when they were exported."""

import os
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, as_list, assert_close, on_vulkan

import etvk_lab as lab
from etvk_lab.importers.pte import mapping

EXAMPLES, RELEASES = ROOT / "data" / "pte", ROOT / "tests" / "data"
CURRENT = RELEASES / "executorch-1.5.1"
FILES = [*sorted(EXAMPLES.glob("*.pte")), *sorted(CURRENT.glob("*.pte"))]


def load(path):
    weights = path.with_suffix(".ptd")
    return lab.load(path, data=weights if weights.exists() else None)


def stored_calls(path):
    arrays = np.load(path.with_suffix(".npz"))
    for step in sorted({key.partition("input")[0] for key in arrays if "input" in key}):
        yield [
            [torch.from_numpy(arrays[key]) for key in sorted(arrays) if key.startswith(step + side)]
            for side in ("input", "output")
        ]


def assert_gives_stored_outputs(program, path):
    # An activation on the edge of two 8-bit levels may go to either.
    loose = {"half_encoder": 1e-2, "dynamic_8_bit": 2e-2, "llama": 2e-2}
    calls = list(stored_calls(path))
    assert calls
    for inputs, outputs in calls:
        assert_close(as_list(program(*inputs)), outputs, loose.get(path.stem))


def variants():
    for path in FILES:
        storages = ["auto", "exported", *["buffer", "texture"] * (path.parent == EXAMPLES)]
        for storage in storages:
            marks = () if storage == "auto" and path.parent == EXAMPLES else pytest.mark.slow
            yield pytest.param(path, storage, id=f"{path.stem}-{storage}", marks=marks)


@pytest.mark.parametrize(("path", "storage"), list(variants()))
def test_stored_outputs(path, storage):
    with on_vulkan(load(path), storage=storage) as program:
        assert_gives_stored_outputs(program, path)
        if storage == "exported":
            tagged = program.tensors.query("exported_storage != ''")
            assert list(tagged.storage) == list(tagged.exported_storage)
            assert list(tagged.packing) == list(tagged.exported_packing)
            needed = program.graph.pruned().nodes
            results = {node.outputs[0].name for node in needed if node.outputs}
            assert results & program.graph.exported.keys() <= set(tagged.name)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["1.4.1", "1.6.0"])
@pytest.mark.parametrize("name", ["tour", "four_bit_tied", "dynamic_8_bit", "llama"])
def test_other_releases(release, name):
    path = RELEASES / f"executorch-{release}" / f"{name}.pte"
    with on_vulkan(load(path)) as program:
        assert_gives_stored_outputs(program, path)


def test_an_add_that_executorch_1_0_fused_with_its_relu():
    path = RELEASES / "executorch-1.0.1" / "residual.pte"
    for storage in ("auto", "exported"):
        with on_vulkan(load(path), storage=storage) as program:
            assert_gives_stored_outputs(program, path)


def test_tags_show_beside_the_labs_choice():
    with on_vulkan(load(EXAMPLES / "convnet.pte")) as program:
        row = program.tensors.set_index("name").loc["input_0"]
    assert (row.storage, row.packing) == ("buffer", "width")
    assert (row.exported_storage, row.exported_packing) == ("texture", "channels")


@pytest.mark.parametrize(
    ("path", "shapes"),
    [
        (EXAMPLES / "sdpa_fragmented.pte", [(1, "S", 16)]),
        (EXAMPLES / "llama_kv.pte", [(1, "S"), (1,)]),
        (CURRENT / "tour.pte", [(2, "S"), (2, "S")]),
        (CURRENT / "images.pte", [("B", 3, "H", "W")]),
        (CURRENT / "dynamic_8_bit.pte", [(1, "S", 36)]),
        # Nothing in the file tells that the last dim of v was static.
        (CURRENT / "two_lengths.pte", [("B", 8), ("S", 8), ("S", "T")]),
    ],
)
def test_dynamic_dims_are_found(path, shapes):
    found = [tuple(getattr(n, "name", n) for n in value.shape) for value in load(path).inputs]
    assert found == shapes


def test_a_llama_has_one_position_and_caches_of_its_own():
    graph = load(CURRENT / "llama.pte")
    assert sum(node.op.short_name == "select_as_symint" for node in graph.nodes) == 1
    assert [state.name for state in graph.states] == ["k_cache", "v_cache"]


def decode_kernels(program, *inputs):
    program(*inputs)
    return list(program.dispatches.kernel)


def test_a_llama_fuses_like_the_ready_one():
    block = lab.llama_block(dim=32, heads=4, kv_heads=2, hidden=64, context=32, S=lab.Dim("S", 16))
    with on_vulkan(block) as ready, on_vulkan(load(EXAMPLES / "llama_kv.pte")) as loaded:
        layer = decode_kernels(ready, torch.ones(1, 1, 32), 0)
        whole = decode_kernels(loaded, torch.tensor([[1]]), torch.tensor([0]))
        assert len(whole) == 2 * len(layer) + 2  # with the embedding and the output layer
        assert loaded.check(torch.tensor([[1, 2, 3]]), torch.tensor([4])).ok


@pytest.mark.slow
def test_linears_of_one_input_quantise_it_once():
    with on_vulkan(load(CURRENT / "llama.pte")) as program:
        kernels = decode_kernels(program, torch.tensor([[1]]), torch.tensor([0]))
    assert sum("choose_qparams" in kernel for kernel in kernels) == 5  # for 8 linears


@pytest.mark.slow
@pytest.mark.parametrize("path", [EXAMPLES / "convnet.pte", CURRENT / "aliased_state.pte"])
def test_a_loaded_graph_is_an_ordinary_one(path, tmp_path):
    load(path).save(tmp_path / "copy.etvk")
    with on_vulkan(lab.load(tmp_path / "copy.etvk")) as program:
        assert program.check().ok
        for _ in range(2):
            assert_gives_stored_outputs(program, path)
            program.reset()


def test_loading_imports_neither_executorch_nor_dynamo():
    code = (
        "import sys, etvk_lab; etvk_lab.load(sys.argv[1]); "
        "print([name for name in ('executorch', 'torch._dynamo') if name in sys.modules])"
    )
    command = [sys.executable, "-c", code, EXAMPLES / "llama_kv.pte"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).strip() == "[]"


@pytest.fixture
def mapped(monkeypatch, tmp_path):
    """A file that is treated as a large one."""
    monkeypatch.setattr(mapping, "COPIED_BYTES", 0)
    return Path(shutil.copy(EXAMPLES / "mlp_buffer.pte", tmp_path / "modèle 1.pte"))


def test_weights_are_views_of_the_file(mapped):
    weight = lab.load(mapped)["linear.weight"].data
    offset = mapped.read_bytes().index(weight.numpy().tobytes())
    with mapped.open("r+b") as file:
        file.seek(offset)
        file.write(struct.pack("<f", 42))
    assert weight[0, 0] == 42


def test_overwriting_a_mapped_file_is_refused_not_fatal(mapped):
    graph = lab.load(mapped)
    with on_vulkan(graph) as program:
        mapped.write_bytes(b"")
        assert_gives_stored_outputs(program, EXAMPLES / "mlp_buffer.pte")
    with pytest.raises(lab.LabError, match="was overwritten after it was loaded"):
        on_vulkan(graph)


def test_a_mapped_file_may_be_replaced(mapped):
    graph = lab.load(mapped)
    os.replace(shutil.copy(EXAMPLES / "rank5.pte", mapped.parent), mapped)
    with on_vulkan(graph) as program:
        assert_gives_stored_outputs(program, EXAMPLES / "mlp_buffer.pte")


def test_a_small_file_may_be_overwritten(tmp_path):
    path = Path(shutil.copy(EXAMPLES / "mlp_buffer.pte", tmp_path))
    graph = lab.load(path)
    path.write_bytes(b"")
    with on_vulkan(graph) as program:
        assert_gives_stored_outputs(program, EXAMPLES / "mlp_buffer.pte")


def edited(folder, name, old, new):
    content = (EXAMPLES / name).read_bytes()
    assert old in content and len(old) == len(new)
    (folder / name).write_bytes(content.replace(old, new))
    return folder / name


def test_faults_are_named(tmp_path):
    external, plain = EXAMPLES / "mlp_external.pte", EXAMPLES / "mlp_buffer.pte"
    weights = external.with_suffix(".ptd").read_bytes()
    key = next(word for word in weights.split(b"\0") if len(word) == 64 and word.isalnum())
    faults = [
        ((external,), "data=.*mlp_external.ptd"),
        ((external, tmp_path / "none.ptd"), "Cannot read .*none.ptd"),
        ((external, plain), "is not a .ptd file"),
        ((external, edited(tmp_path, "mlp_external.ptd", key, b"0" * 64)), "exported with it"),
        ((external, 3), "data= takes"),
        ((plain, None, "decode"), r"no method 'decode'.*\['forward'\]"),
        (
            (edited(tmp_path, "rank5.pte", b"VulkanBackend", b"CoreMLBackend"),),
            "lowered for CoreMLBackend.*VulkanPartitioner",
        ),
        ((edited(tmp_path, "cpu_fallback.pte", b"aten.relu", b"mine.relu"),), "calls mine.relu"),
        ((edited(tmp_path, "convnet.pte", b"ET12", b"ET13"),), "format 'ET13'"),
    ]
    for arguments, message in faults:
        with pytest.raises(lab.LabError, match=message):
            lab.load(*arguments)


@pytest.mark.parametrize("suffix", [".pte", ".ptd"])
def test_cut_files_are_refused(suffix, tmp_path):
    paths = {s: EXAMPLES / f"mlp_external{s}" for s in (".pte", ".ptd")}
    content, paths[suffix] = paths[suffix].read_bytes(), tmp_path / f"cut{suffix}"
    for length in (*range(64), *range(64, len(content), 37), len(content) - 1):
        paths[suffix].write_bytes(content[:length])
        with pytest.raises(lab.LabError, match=f"cut{suffix}"):
            lab.load(*paths.values())


@pytest.mark.slow
def test_corrupted_files_load_or_are_refused(tmp_path):
    """A file with a changed weight or epsilon is still sound, so not all are refused."""
    generator, refused = random.Random(0), 0
    weights = EXAMPLES / "mlp_external.ptd"
    for _ in range(1000):
        source = generator.choice([*FILES, weights, weights])
        content = bytearray(source.read_bytes())
        for _ in range(generator.choice([1, 2, 8])):
            place = generator.randrange(min(len(content), 20000))
            content[place] = generator.choice([0, 1, 127, 255, content[place] ^ 4])
        damaged = tmp_path / f"damaged{source.suffix}"
        damaged.write_bytes(content)
        try:
            if source == weights:
                lab.load(weights.with_suffix(".pte"), damaged)
            else:
                lab.load(damaged, weights)
        except lab.LabError:
            refused += 1
    assert 300 < refused < 1000
