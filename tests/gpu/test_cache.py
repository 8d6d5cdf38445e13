"""The pipeline cache on disk: it is used, and nothing that happens to it does harm."""

import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from etvk_lab.gpu import cache
from etvk_lab.gpu.device import open_device
from etvk_lab.gpu.pipelines import Pipeline

SHADER = "#version 450\nlayout(binding = 0) buffer B { uint b[]; };\nvoid main() { b[0] = 1; }"
KERNEL = """
import pathlib, sys, torch, etvk_lab as lab
from etvk_lab.gpu import cache
cache.cache_folder, cache.SAVE_DELAY_S = lambda: pathlib.Path(sys.argv[1]), 0.1
g = lab.Graph()
g.output(g.op(sys.argv[2], g.input("x", (5,))))
print(lab.compile(g, fallback="error").check().ok, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def session(monkeypatch, tmp_path):
    """Builds a pipeline and saves, as a new process would. Gives the cache that it used."""
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path / "café cache")

    def run():
        monkeypatch.setattr(cache, "_caches", {})
        Pipeline(open_device(), SHADER, ("buffer",), False)
        used = cache.pipeline_cache(open_device())
        used.save()
        return used

    return run


def test_the_next_process_reads_what_was_saved(session):
    first = session()
    assert first.loaded_bytes == 0
    assert session().loaded_bytes == first.path.stat().st_size - 32 > 0


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + bytes([b[-1] ^ 1])]
)
def test_a_damaged_cache_is_ignored_and_replaced(session, damage):
    path = session().path
    path.write_bytes(damage(path.read_bytes()))
    assert session().loaded_bytes == 0
    assert session().loaded_bytes > 0


@pytest.mark.parametrize("step", ["mkdir", "touch", "write_bytes", "replace"])
def test_a_cache_that_cannot_be_written_leaves_nothing(session, monkeypatch, tmp_path, step):
    def refuse(*arguments, **keywords):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch:
        patch.setattr(Path, step, refuse)
        session()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_file_in_the_place_of_the_folder(session):
    cache.cache_folder().write_text("mine")
    assert session().loaded_bytes == 0
    assert cache.cache_folder().read_text() == "mine"


@pytest.mark.slow
def test_two_processes_share_a_cache_that_outlasts_their_being_killed(session):
    folder = cache.cache_folder()
    command = [sys.executable, "-c", KERNEL, str(folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*command, "silu"], **pipes) as first,
        subprocess.Popen([*command, "sigmoid"], **pipes) as second,
    ):
        assert first.stdout.readline() == second.stdout.readline() == "True\n"
        for _ in range(300):
            if list(folder.glob("*.bin")):
                break
            time.sleep(0.1)
        first.kill()
        second.kill()
    assert session().loaded_bytes > 0
