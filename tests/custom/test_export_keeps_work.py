"""`export` replaces only what an export wrote and nobody changed, and writes all or nothing."""

import shutil
from pathlib import Path

import pytest

import etvk_lab as lab


@pytest.fixture
def define():
    def define(code):
        @lab.custom_op(elementwise=code)
        def twice(x):
            return x * 2

        made.append(twice)
        return twice

    made = []
    yield define
    made[-1].remove()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_file_of_the_users_own_survives(define, tmp_path):
    op, own = define("out = x * 2.0;"), tmp_path / "twice.glsl"
    own.write_text("// a week's work")
    with pytest.raises(lab.LabError, match="Nothing was written.*twice.glsl.*overwrite=True"):
        op.export(tmp_path)
    assert contents(tmp_path) == {own: b"// a week's work"}
    with pytest.raises(lab.LabError, match="overwrite"):
        op.export(tmp_path, overwrite="no")
    assert own in op.export(tmp_path, overwrite=True) and "#version" in own.read_text()


@pytest.mark.parametrize("format", ["vulkan", pytest.param("etvk", marks=pytest.mark.slow)])
def test_only_an_unchanged_export_is_replaced(define, tmp_path, format, monkeypatch):
    define("out = x * 2.0;").export(tmp_path / "first", format=format)
    folder = shutil.move(tmp_path / "first", tmp_path / "moved")
    op = define("out = x + x;")
    files = op.export(folder, format=format)
    assert "x + " in next(file for file in files if file.suffix == ".glsl").read_text()
    monkeypatch.setattr("etvk_lab.custom.exported_template._verify", lambda *_: None)  # for speed
    for file in files:
        written = file.read_bytes()
        file.write_bytes(written + b"\n")
        before = contents(folder)
        with pytest.raises(lab.LabError, match=f"has [^ ]*{file.name}, which"):
            op.export(folder, format=format)
        assert contents(folder) == before
        file.write_bytes(written)


@pytest.mark.parametrize("exported_before", [False, True])
def test_a_failure_part_way_changes_nothing(define, tmp_path, monkeypatch, exported_before):
    if exported_before:
        define("out = x * 2.0;").export(tmp_path / "out")
    before, replace = contents(tmp_path), Path.replace

    def locked(self, target):
        if Path(target).name == "twice.glsl":  # the last to take its place
            raise PermissionError(13, "Permission denied")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", locked)
    with pytest.raises(lab.LabError, match="Permission denied"):
        define("out = x + x;").export(tmp_path / "out")
    assert contents(tmp_path) == before
