"""Runs the samples of PyTorch's own op tests through `lab.trace`, against eager PyTorch.

    python tests/opinfo_sweep.py --seed 0 [--count 40] [--only norm nn.functional.pad]
    python tests/opinfo_sweep.py --runner path/to/executor_runner [--samples 3] [--batch 12]

It prints a line for each sample, then the counts, and fails if a result is wrong or an error is
not a LabError. It is a program because importing the database changes PyTorch's global settings.
With a runner the samples go through `lab.native`, and it fails if one aborts there. A wrong result
is then ET-VK's own, since `to_pte` has compared its file with the graph.
"""

import argparse
import gc
import itertools
import random
import re
import sys
import traceback
import warnings
from collections import Counter

import torch
from support import STORAGES, as_list, assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import etvk_lab as lab
from etvk_lab.etvk.runtime.runners import RuntimeFailure
from etvk_lab.gpu import instance

OTHER_DTYPES = [torch.float16, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
# Their results hold whatever the memory held.
UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
DISAGREES = "would not give the model's results"
FAILURES = ("wrong", "error")
NATIVE_FAILURES = ("aborts", "error")
# ET-VK runs these only if their weights are constants.
WITH_WEIGHTS = re.compile(r"conv|linear|_norm|embedding")


class Case:
    """One sample, as a function of its tensors."""

    def __init__(self, op, dtype, index, sample):
        self.op, self.label = op, f"{op.full_name} {str(dtype).removeprefix('torch.')} #{index}"
        self.leaves, self.structure = pytree.tree_flatten(
            (sample.input, sample.args, sample.kwargs), is_leaf=lambda a: isinstance(a, torch.Size)
        )
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def inputs(self):
        return [
            x.clone(memory_format=torch.contiguous_format) if x.layout == torch.strided else x
            for x in self.tensors
        ]

    def function(self):
        op, leaves, structure = self.op, self.leaves, self.structure

        def call(*tensors):
            given = iter(tensors)
            filled = [next(given) if isinstance(a, torch.Tensor) else a for a in leaves]
            first, args, kwargs = pytree.tree_unflatten(filled, structure)
            return op(first, *args, **kwargs)

        return call

    def __str__(self):
        shown = [
            f"{str(a.dtype).removeprefix('torch.')}{list(a.shape)}"
            if isinstance(a, torch.Tensor)
            else a
            for a in self.leaves
        ]
        return str(pytree.tree_unflatten(shown, self.structure))


class Randomness(TorchDispatchMode):
    """Sees whether a call draws random numbers, even if it puts the generator back."""

    drawn = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        self.drawn |= not torch.equal(before, torch.get_rng_state())
        return result


def cases(op, seed, count=1):
    """`count` float32 samples, and one in another dtype. They depend on the seed alone."""
    chooser = random.Random(f"{seed} {op.full_name}")
    others = [dtype for dtype in OTHER_DTYPES if op.supports_dtype(dtype, "cpu")]
    dtypes = [torch.float32] if op.supports_dtype(torch.float32, "cpu") else []
    for dtype in dtypes + chooser.sample(others, min(2 - len(dtypes), len(others))):
        start = chooser.getrandbits(32)
        random.seed(start)
        torch.manual_seed(start)
        samples = list(op.sample_inputs("cpu", dtype, set_seed=False))
        wanted = count if dtype == torch.float32 else 1
        for index in {chooser.randrange(len(samples)) for _ in range(wanted) if samples}:
            yield Case(op, dtype, index, samples[index])


def compare(found, expected, values):
    assert len(found) == len(expected), f"{len(found)} results, not {len(expected)}"
    for one, other in zip(found, expected, strict=True):
        if not isinstance(other, torch.Tensor):  # a Python number has a kind, and no width
            assert_close(torch.tensor(torch.as_tensor(one).tolist()), torch.as_tensor(other))
        elif not values:
            assert (one.shape, one.dtype) == (other.shape, other.dtype)
        elif other.is_complex():
            assert_close(torch.view_as_real(one), torch.view_as_real(other.resolve_conj()))
        else:
            assert_close(one, other)


def difference(found, expected, values):
    try:
        compare(found, expected, values)
    except AssertionError as error:
        return str(error)
    return ""


def rounded_once(case, expected):
    """The results from float32. Some CPU kernels round to half at every step; the lab does not."""
    inputs = [x.float() if x.dtype == torch.float16 else x for x in case.inputs()]
    try:
        results = numbers_in(case.function()(*inputs))
    except RuntimeError:  # such as a dtype argument that would narrow them
        return expected
    return [
        result.to(other.dtype) if isinstance(other, torch.Tensor) else result
        for result, other in zip(results, expected, strict=True)
    ]


def numbers_in(result):
    return [a for a in pytree.tree_leaves(result) if isinstance(a, torch.Tensor | int | float)]


def run(case):
    """The outcome, and what there is to say about it."""
    try:
        with Randomness() as randomness:
            result = case.function()(*case.inputs())
    except Exception as error:
        return "invalid", repr(error)
    expected = numbers_in(result)
    values = not randomness.drawn and case.op.name not in UNINITIALISED
    results, on_cpu = {}, False
    try:
        graph = lab.trace(case.function(), tuple(case.inputs()))
        for storage in STORAGES:
            with lab.compile(graph, storage=storage) as program:
                results[storage] = as_list(program(*case.inputs()))
                on_cpu |= (program.support["runs_on"] != "vulkan").any()
    except lab.LabError as error:
        # Tracing compares its graph with the function, and a difference is the lab's fault.
        return "wrong" if DISAGREES in str(error) else "refused", str(error)
    except Exception:
        return "error", traceback.format_exc(limit=-4)
    if instance.validation_messages:
        return "error", instance.validation_messages[0]
    for storage, found in results.items():
        problem = difference(found, expected, values)
        if problem and difference(found, rounded_once(case, expected), values):
            return "wrong", f"in a {storage}: {problem}"
    return "cpu" if on_cpu else "vulkan", ""


def run_natively(batch, runner):
    """Each case with its outcome. They share an export, which is halved to isolate a failure."""
    given = [1 if WITH_WEIGHTS.search(case.op.name) else len(case.tensors) for case in batch]
    starts = [0, *itertools.accumulate(given)]

    def together(*tensors):
        return [
            numbers_in(case.function()(*tensors[start : start + count], *case.inputs()[count:]))
            for case, start, count in zip(batch, starts, given, strict=False)
        ]

    def inputs():
        return [x for case, count in zip(batch, given, strict=True) for x in case.inputs()[:count]]

    try:
        with lab.native(lab.trace(together, tuple(inputs())), runner) as program:
            found = iter(as_list(program(*inputs())))
    except Exception as error:
        if len(batch) > 1:
            yield from run_natively(batch[: len(batch) // 2], runner)
            yield from run_natively(batch[len(batch) // 2 :], runner)
        elif isinstance(error, lab.LabError):
            yield batch[0], "aborts" if isinstance(error, RuntimeFailure) else "refused", str(error)
        else:
            yield batch[0], "error", traceback.format_exc(limit=-4)
        return
    for case, expected in zip(batch, together(*inputs()), strict=True):
        results = list(itertools.islice(found, len(expected)))
        problem = difference(results, expected, True)
        is_wrong = problem and difference(results, rounded_once(case, expected), True)
        yield case, "wrong" if is_wrong else "right", problem if is_wrong else ""


def has_fixed_tensors(case):
    """Whether its results are tensors that PyTorch gives again, as a runner's files must be."""
    try:
        with Randomness() as randomness:
            results = numbers_in(case.function()(*case.inputs()))
    except Exception:
        return False
    fixed = not randomness.drawn and case.op.name not in UNINITIALISED
    return fixed and results and all(isinstance(result, torch.Tensor) for result in results)


def outcomes(chosen, arguments):
    if arguments.runner:
        usable = filter(has_fixed_tensors, chosen)
        for batch in iter(lambda: list(itertools.islice(usable, arguments.batch)), []):
            yield from run_natively(batch, arguments.runner)
        return
    for case in chosen:
        instance.validation_messages.clear()
        yield case, *run(case)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="a seeded choice of this many ops")
    parser.add_argument("--only", nargs="+", metavar="OP")
    parser.add_argument("--no-validation", action="store_true")
    parser.add_argument("--samples", type=int, default=1, help="float32 samples of each op")
    parser.add_argument("--runner", help="an executor_runner with the Vulkan back end")
    parser.add_argument("--batch", type=int, default=12, help="samples in one export")
    arguments = parser.parse_args()
    if not arguments.no_validation:
        instance.enable_validation()
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if not arguments.only or op.full_name in arguments.only]
    if arguments.count:
        ops = random.Random(arguments.seed).sample(ops, arguments.count)
    counts = Counter()
    chosen = (case for op in ops for case in cases(op, arguments.seed, arguments.samples))
    for case, outcome, detail in outcomes(chosen, arguments):
        counts[outcome] += 1
        detail = " ".join(f"{case} {detail}".split()) if detail else ""
        print(f"{outcome:8}{case.label} {detail}", flush=True)
    print(f"{len(ops)} ops: {dict(counts)}")
    return any(counts[outcome] for outcome in (NATIVE_FAILURES if arguments.runner else FAILURES))


if __name__ == "__main__":
    gc.set_threshold(50_000)  # as in conftest.py
    sys.exit(main())
