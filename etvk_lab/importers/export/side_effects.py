"""What a model does in Python while it is traced, which export alone would lose without a word."""

from __future__ import annotations

import contextlib
import sysconfig
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
from torch._subclasses.fake_tensor import is_fake

from .snapshot import Change, storage_key

_TORCH = str(Path(torch.__file__).parent)
OP_LIBRARIES = sysconfig.get_path("purelib")


def reassignments_as_writes(
    changes: Sequence[Change], results: Sequence[Any]
) -> tuple[tuple[Any, ...], set[str]]:
    """Turn `self.h = self.h + x` into a write to `h`, so that it becomes state.

    Gives the results as they were before those writes, and the names of the places that are kept.
    """
    kept = {c.place.name: pairs for c in changes if (pairs := c.writes()) is not None}
    # A new value, or a result, may be another's old value or a view of it.
    writes = [(old, new.clone()) for pairs in kept.values() for old, new in pairs]
    results = [x.clone() if writes and _may_alias(x, writes) else x for x in results]
    for old, new in writes:
        old.copy_(new)
    return tuple(results), set(kept)


def _may_alias(result: object, writes: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
        return False
    # A view of a real tensor is a fake one, which has lost its link to the memory.
    return any(not is_fake(old) or storage_key(result) == storage_key(old) for old, _ in writes)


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
