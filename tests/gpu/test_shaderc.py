"""The library and the `glslc` command are interchangeable."""

import sys

import pytest

import etvk_lab as lab
from etvk_lab.gpu import shaderc

SHADER = "#version 450\nlayout(binding = 0) buffer B { uint b[]; };\nvoid main() { b[0] = %s; }"
compile_glsl = shaderc.compile_glsl.__wrapped__


def test_glslc_gives_the_same_code_and_the_same_report(monkeypatch):
    def outcome():
        with pytest.raises(shaderc.ShaderError, match=":3: error: 'absent'") as caught:
            compile_glsl(SHADER % "absent")
        return compile_glsl(SHADER % 1, (1, 3)), caught.value.log.splitlines()[0]

    expected = outcome()
    monkeypatch.setattr(shaderc, "_library", lambda: None)
    assert outcome() == expected


def test_without_either_the_error_names_the_package(monkeypatch, tmp_path):
    monkeypatch.setattr(shaderc, "_library", lambda: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(lab.LabError, match="apt install glslc"):
        compile_glsl(SHADER % 1)
