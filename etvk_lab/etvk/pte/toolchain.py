"""What every use of ExecuTorch's exporter shares: quiet, clear errors, and the origin of nodes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import logging
import threading
import warnings
from collections.abc import Iterator
from unittest import mock

import torch

from ...base.errors import LabError

_ORIGIN = "etvk_lab_origin"
_LOCK = threading.RLock()  # the exporter keeps global state, and the lab patches parts of it
_once_for_all = functools.cache(functools.cache)


@contextlib.contextmanager
def exporting(goal: str, advice: str = "") -> Iterator[None]:
    """Importing ExecuTorch's Vulkan modules reconfigures the root logger, and they log freely.

    A failure becomes "ExecuTorch cannot `goal`", with its cause and `advice`.
    """
    with _LOCK:
        root = logging.getLogger()
        level, handlers, disabled = root.level, root.handlers[:], root.manager.disable
        logging.disable(logging.CRITICAL)
        try:
            with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
                warnings.simplefilter("ignore")
                yield
        except ImportError as error:
            raise LabError(f"This needs ExecuTorch (pip install executorch): {error}") from error
        except LabError:
            raise
        except Exception as error:  # export and lowering fail in many ways
            raise LabError(f"ExecuTorch cannot {goal}: {_cause(error)} {advice}".strip()) from error
        finally:
            root.setLevel(level)
            root.handlers[:] = handlers
            logging.disable(disabled)


@contextlib.contextmanager
def without_repeated_work() -> Iterator[None]:
    """Most of a small graph's lowering is spent on two things that need doing only once.

    ExecuTorch exports its rotary patterns anew for every search, and PyTorch lists all its
    composite ops again for every namespace.
    """
    from executorch.backends.vulkan.patterns import fusable_patterns

    with contextlib.ExitStack() as patches:
        for entry in fusable_patterns.values():
            if getattr(entry.get_graphs_fn, "__module__", "").startswith("executorch."):
                once = _once_for_all(entry.get_graphs_fn)
                patches.enter_context(mock.patch.object(entry, "get_graphs_fn", once))
        utilities, name = importlib.import_module("torch._export.utils"), "_materialize_cpp_cia_ops"
        if hasattr(utilities, name):
            once = functools.cache(getattr(utilities, name))
            patches.enter_context(mock.patch.object(utilities, name, once))
        yield


def _cause(error: BaseException) -> str:
    """A pass that fails is wrapped in an error that only names the pass."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__


def mark(node: torch.fx.Node, origin: str) -> None:
    """Decompositions and passes hand a node's "custom" entry on to what replaces it."""
    node.meta["custom"] = {**node.meta.get("custom", {}), _ORIGIN: origin}


def origin_of(node: torch.fx.Node) -> str:
    """The name of the lab's node that this one came from, or "" if that was lost."""
    return node.meta.get("custom", {}).get(_ORIGIN, "")
