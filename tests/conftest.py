"""Every test runs under the validation layer, with synchronisation checks, and leaves it silent."""

import gc
import signal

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


@pytest.fixture(autouse=True)
def silent_validation_layer():
    yield
    messages = instance.validation_messages[:]
    instance.validation_messages.clear()
    assert not messages, "\n".join(messages[:3])
