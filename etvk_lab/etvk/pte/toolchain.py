"""What every use of ExecuTorch's exporter shares: quiet, clear errors, and the origin of nodes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import logging
import re
import threading
import traceback
import warnings
from collections.abc import Iterator
from unittest import mock

import torch

from ...base.errors import LabError

_ORIGIN = "etvk_lab_origin"
_LOCK = threading.RLock()  # the exporter keeps global state, and the lab patches parts of it
_cached_per_function = functools.cache(functools.cache)


class Fault(LabError):
    """Why an export is no good, by the name of each node that is to blame, or "" if none is."""

    def __init__(self, reasons: dict[str, str]) -> None:
        name, reason = next(iter(reasons.items()))
        super().__init__(f"ExecuTorch cannot take {name or 'this graph'}: {reason}")
        self.reasons = reasons


@contextlib.contextmanager
def exporting(goal: str = "") -> Iterator[None]:
    """Importing ExecuTorch's Vulkan modules reconfigures the root logger, and they log freely.

    A failure becomes a `Fault`, or with a `goal`, "ExecuTorch cannot `goal`".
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
            fault = fault_of(error)
            said = LabError(f"ExecuTorch cannot {goal}: {', '.join(fault.reasons.values())}")
            raise (said if goal else fault) from error
        finally:
            root.setLevel(level)
            root.handlers[:] = handlers
            logging.disable(disabled)


@contextlib.contextmanager
def without_repeated_work() -> Iterator[None]:
    """Most of a small graph's lowering is spent on two things that need doing only once.

    ExecuTorch exports its rotary patterns anew for every search, and PyTorch lists all its
    composite ops again for every namespace. An export of one op is over ten times slower for it.
    """
    from executorch.backends.vulkan.patterns import fusable_patterns

    with contextlib.ExitStack() as patches:
        for entry in fusable_patterns.values():
            if getattr(entry.get_graphs_fn, "__module__", "").startswith("executorch."):
                once = _cached_per_function(entry.get_graphs_fn)
                patches.enter_context(mock.patch.object(entry, "get_graphs_fn", once))
        utilities, name = importlib.import_module("torch._export.utils"), "_materialize_cpp_cia_ops"
        if hasattr(utilities, name):
            once = functools.cache(getattr(utilities, name))
            patches.enter_context(mock.patch.object(utilities, name, once))
        yield


def fault_of(error: BaseException, node: str = "") -> Fault:
    """A pass that fails is wrapped in an error that only names the pass.

    The node that it was working on is among the variables of its innermost calls.
    """
    while error.__cause__ is not None:
        error = error.__cause__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    held = (frame.f_locals.get(name) for frame in reversed(frames) for name in ("node", "n"))
    origins = (origin_of(each) for each in held if isinstance(each, torch.fx.Node))
    said = re.sub(r" (object )?at 0x\w+", "", str(error).strip().partition("\n")[0])
    return Fault({node or next(filter(None, origins), ""): said or type(error).__name__})


def op_name(node: torch.fx.Node) -> str:
    wrapped = isinstance(node.target, torch._ops.HigherOrderOperator) and node.args
    if wrapped and isinstance(node.args[0], torch._ops.OpOverload):
        return str(node.args[0])
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target)
    return getattr(node.target, "__name__", str(node.target))


def mark(node: torch.fx.Node, origin: str) -> None:
    """Decompositions and passes hand a node's "custom" entry on to what replaces it."""
    node.meta["custom"] = {**node.meta.get("custom", {}), _ORIGIN: origin}


def origin_of(node: torch.fx.Node) -> str:
    """The name of the lab's node that this one came from, or "" if that was lost."""
    return node.meta.get("custom", {}).get(_ORIGIN, "")
