"""What a model does in Python while it is traced, which export alone would lose without a word."""

from __future__ import annotations

import contextlib
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch

_TORCH = str(Path(torch.__file__).parent)
OP_LIBRARIES = sysconfig.get_path("purelib")


@contextlib.contextmanager
def reassignments_as_writes(root: torch.nn.Module) -> Iterator[None]:
    """Turn `self.h = self.h + x` into a write to `h`, so that it becomes state."""
    held = [
        (attributes, name, tensor)
        for module in root.modules()
        for attributes in (module._buffers, vars(module))
        for name, tensor in attributes.items()
        if isinstance(tensor, torch.Tensor)
    ]
    yield
    writes = []
    for attributes, name, old in held:
        new = attributes.get(name)
        if new is old or not isinstance(new, torch.Tensor):
            continue
        if (str(new.shape), new.dtype) == (str(old.shape), old.dtype):
            writes.append((old, new.clone()))  # one new value may be another's old one
            attributes[name] = old
        else:
            warnings.warn(
                f"The model replaces {name!r} with a tensor of another shape or dtype, and the "
                "graph does not keep that between calls. For state, keep one shape and dtype.",
                stacklevel=1,
            )
    for old, new in writes:
        old.copy_(new)


@contextlib.contextmanager
def recording_branches(taken: list[Any]) -> Iterator[None]:
    """Note each condition on sizes that the model's own code relies on, as opposed to PyTorch's."""
    decide = torch.SymBool.__bool__

    def record(condition: Any) -> bool:
        answer, caller = decide(condition), traceback.extract_stack(limit=2)[0]
        relied_on = condition.node.expr if answer else sympy.Not(condition.node.expr)
        if isinstance(relied_on, sympy.Rel) and not caller.filename.startswith(_TORCH):
            if not only_excludes_one(relied_on):
                taken.append(relied_on)
            # Libraries test for a single token to skip a mask, and both ways agree there.
            elif not caller.filename.startswith(OP_LIBRARIES):
                warnings.warn(
                    f"{Path(caller.filename).name}, line {caller.lineno}, tests whether a dynamic "
                    "length is 1. The graph keeps the branch for longer inputs, at length 1 too. "
                    "If the branches differ there, trace a second graph for that length.",
                    stacklevel=1,
                )
        return answer

    with mock.patch.object(torch.SymBool, "__bool__", record):
        yield


def only_excludes_one(condition: Any) -> bool:
    bound = condition.canonical
    return (bound.rel_op, bound.rhs) in (("!=", 1), (">=", 2), (">", 1))
