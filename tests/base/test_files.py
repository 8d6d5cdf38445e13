"""Every path argument is treated alike, and no failed write costs the user a file."""

import csv
import errno
import io
import json
import os
import threading

import pandas as pd
import pytest
import torch

import etvk_lab as lab
from etvk_lab.base.files import write_csv
from etvk_lab.cli import main


def relu_graph(name="relu"):
    g = lab.Graph()
    g.output(g.op("relu", g.input("x", (3, 5)), name=name))
    return g


@pytest.fixture(scope="module")
def profile():
    with lab.compile(relu_graph()) as program:
        return program.profile(torch.ones(3, 5))


@pytest.fixture(params=[".etvk", ".json", ".csv"])
def writer(request, profile):
    """A suffix, and the function that writes such a file."""
    return request.param, {
        ".etvk": relu_graph().save,
        ".json": profile.to_trace,
        ".csv": lambda path: write_csv(profile.table, path),
    }[request.param]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "home"
    assert not (tmp_path / "~").exists()


def test_a_tilde_is_the_home_folder(writer, home):
    suffix, write = writer
    write(f"~/x{suffix}")
    assert [path.name for path in home.iterdir()] == [f"x{suffix}"]


@pytest.mark.parametrize("path", [None, 3, b"x", "", "a\0b", "~nobody-at-all/x", "no/x", "x" * 300])
def test_a_bad_path_is_a_lab_error(writer, home, path):
    with pytest.raises(lab.LabError):
        writer[1](path)
    with pytest.raises(lab.LabError):
        lab.load(path)


def test_a_folder_is_not_replaced(writer, home):
    with pytest.raises(lab.LabError, match="Could not save"):
        writer[1](home)
    assert list(home.parent.iterdir()) == [home]


@pytest.mark.parametrize("name", ["model.pte", "model.PT2", "model.ptd", "model.safetensors"])
def test_a_model_is_not_replaced_by_another_kind_of_file(writer, tmp_path, name):
    suffix, write = writer
    (tmp_path / name).write_bytes(b"a model")
    (tmp_path / f"link{suffix}").symlink_to(name)
    for path in (name, f"link{suffix}"):
        with pytest.raises(lab.LabError, match=rf"ends in \{suffix}"):
            write(tmp_path / path)
    assert (tmp_path / name).read_bytes() == b"a model"


def test_a_graph_under_another_suffix_replaces_only_a_graph(tmp_path):
    path = tmp_path / "graph.bin"
    path.touch()
    relu_graph("first").save(path)
    relu_graph("second").save(path)
    assert lab.load(path.rename(tmp_path / "graph.etvk")).nodes[0].name == "second"
    path.write_text("notes")
    with pytest.raises(lab.LabError, match="not a saved graph"):
        relu_graph().save(path)
    assert path.read_text() == "notes"


def test_a_write_that_fails_leaves_the_old_file(writer, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    suffix, write = writer
    path = tmp_path / f"x{suffix}"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(lab.LabError, match="No space left"):
        write(path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_pipe_is_written_to_and_not_replaced(profile, tmp_path):
    pipe, received = tmp_path / "pipe", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    profile.to_trace(pipe)
    reader.join(60)
    assert json.loads(received[0])["traceEvents"]
    assert pipe.is_fifo()


def test_text_in_a_csv_stays_text(tmp_path):
    texts = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", 'a,"b"\nc', "é"]
    table = pd.DataFrame({"=name": texts, "number": -1.5, "count": pd.array([-2] * 6 + [None])})
    write_csv(table, tmp_path / "x.csv")
    with (tmp_path / "x.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "number", "count"]
    assert [row[0] for row in rows] == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert rows[0][1:] == ["-1.5", "-2"]


def test_the_profile_command_writes_through_the_same_path(home):
    relu_graph("=1+1").save("~/g.etvk")
    assert main(["profile", "~/g.etvk", "--csv", "~/t.csv", "--trace", "~/t.json"]) == 0
    assert "'=1+1" in pd.read_csv(home / "t.csv")["node"].tolist()
    assert (home / "t.json").is_file()
    assert main(["profile", "~/g.etvk", "--csv", "~/g.etvk"]) == 1
    assert lab.load("~/g.etvk").nodes[0].name == "=1+1"


@pytest.mark.slow
def test_a_sweep_that_went_through_a_spreadsheet():
    def plotted(table, **how):
        panel = lab.plot_sweep(pd.read_csv(io.StringIO(table.to_csv(**how)))).axes[0]
        return panel.get_xlabel(), [line.get_xydata().tolist() for line in panel.lines]

    table = pd.read_csv(lab.data_file("h100-align.csv")).query("S <= 3")
    expected = plotted(table, index=False)
    assert expected[0] == "S"
    assert plotted(table, index=True) == expected
    assert plotted(table.drop(columns=["error", "device", "gpu_spread_ms"])) == expected
    assert plotted(table.reindex([*table.index, -1]), index=False) == expected
    assert plotted(table[["gpu_ms", *table.columns.drop("gpu_ms")]], index=False) == expected
    with pytest.raises(lab.LabError, match="no column 'gpu_ms'.*sep="):
        plotted(table, sep=";")
    for column in ("gpu_ms", "gpu_spread_ms"):
        with pytest.raises(lab.LabError, match=f"'{column}' holds 'slow'"):
            plotted(table.assign(**{column: ["slow", *table[column][1:]]}))


def test_a_sweep_over_none_and_numbers_keeps_every_point():
    table = pd.DataFrame({"align": [None, 4], "gpu_ms": [2.0, 3.0]})
    assert [bar.get_height() for bar in lab.plot_sweep(table).axes[0].patches] == [2, 3]


@pytest.mark.parametrize(
    "body",
    [
        {"elementwise": "\ufeffout = x * 2.0;\r\n"},
        {"glsl": "\ufeff// Doubles.\r\nfor (int i = 0; i < 3; i++) out_store(i, x_load(i) * 2.0);"},
    ],
)
def test_a_shader_as_notepad_saves_it_and_its_export(body, home):
    @lab.custom_op(**body)
    def doubled(x):
        return x * 2

    x = torch.tensor([1.0, -2.0, 3.0])
    g = lab.Graph()
    g.output(g.op(doubled, g.input("x", x.shape)))
    with lab.compile(g, fallback="error") as program:
        assert program(x).tolist() == [2, -4, 6]
    written = doubled.export("~/out", x)
    assert sorted(written) == sorted((home / "out").iterdir())
