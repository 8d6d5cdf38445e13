"""Every test runs under the validation layer, with synchronisation checks, and leaves it silent."""

import gc
import signal
import sys

import pytest

from etvk_lab.gpu import instance


def pytest_addoption(parser):
    parser.addoption(
        "--no-validation", action="store_true", help="for a GPU host without the validation layer"
    )


def pytest_configure(config):
    # Exports keep millions of objects, and at Python's default a sixth of their time goes here.
    gc.set_threshold(50_000)
    # A job that a shell puts in the background ignores interrupts, and some tests send them.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not config.getoption("--no-validation"):
        instance.enable_validation()


@pytest.fixture(autouse=True, scope="module")
def no_custom_ops_left():
    """One file's would show in another's tables of the registry."""
    yield
    if custom_ops := sys.modules.get("etvk_lab.custom.op"):
        for op in list(custom_ops._DEFINED.values()):
            op.remove()


@pytest.fixture(autouse=True)
def silent_validation_layer():
    yield
    messages = instance.validation_messages[:]
    instance.validation_messages.clear()
    assert not messages, "\n".join(messages[:3])
