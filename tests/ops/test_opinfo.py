"""PyTorch's own op tests, through `lab.trace`. See opinfo_sweep.py."""

import subprocess
import sys
from collections import Counter

import pytest
from support import TESTS

SWEEP = TESTS / "opinfo_sweep.py"


def sweep(config, *arguments):
    """How many samples had each outcome. It fails if any was wrong, or raised no LabError."""
    validation = ["--no-validation"] if config.getoption("--no-validation") else []
    command = [sys.executable, SWEEP, *arguments, *validation]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = done.stdout.splitlines()
    failures = [line for line in lines if line.startswith(("wrong", "error"))]
    # After a crash, the last line tells where it was.
    assert done.returncode == 0, "\n".join([*(failures or lines[-1:]), done.stderr[-2000:]])
    return Counter(line.partition(" ")[0] for line in lines)


def assert_mostly_runs(counts):
    """A lab that refused everything, or ran it all in PyTorch, would never be wrong."""
    valid = counts["vulkan"] + counts["cpu"] + counts["refused"]
    assert counts["vulkan"] > 0.5 * valid, counts
    assert counts["refused"] < 0.1 * valid, counts


@pytest.mark.slow
def test_a_slice_of_the_ops(pytestconfig):
    assert_mostly_runs(sweep(pytestconfig, "--seed", "0", "--count", "80"))


@pytest.mark.large
@pytest.mark.parametrize("seed", ["0", "1"])
def test_every_op(pytestconfig, seed):
    assert_mostly_runs(sweep(pytestconfig, "--seed", seed))
