"""Runs small models of ordinary kinds through `lab.native`, against eager PyTorch.

    python tests/model_zoo.py --runner path/to/executor_runner [--only bert mistral]

It needs a runner with the Vulkan back end, and so is no part of CI. It prints a line for each
model, and fails unless each is right, or wrong at a node that `check` names.
"""

import argparse
import sys
import warnings
from collections import Counter

import torch
from torch.utils import _pytree as pytree
from zoo_models import MODELS

import etvk_lab as lab
from etvk_lab.measure.comparison import relative_error


def run(name, runner):
    """The outcome, and what there is to say about it."""
    torch.manual_seed(0)
    graph, calls, tolerance = MODELS[name]()
    try:
        with lab.native(graph, runner) as program:
            on_cpu = program.support.query("runs_on == 'cpu'")["node"]
            for inputs, expected in calls:
                pairs = zip(*map(pytree.tree_leaves, (program(*inputs), expected)), strict=True)
                error = max(relative_error(found, right) for found, right in pairs)
                if not error < tolerance:
                    program.reset()
                    report = program.check(*inputs)
                    return "wrong" if report.ok else "named", f"error {error:.2g}. {report!r}"
            return "right", f"on the CPU: {', '.join(on_cpu) or 'nothing'}"
    except lab.LabError as error:
        return "fails", str(error)


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runner", required=True)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args(words)
    warnings.simplefilter("ignore")
    counts = Counter()
    for name in arguments.only:
        outcome, detail = run(name, arguments.runner)
        counts[outcome] += 1
        print(f"{outcome:6}{name}: {detail}", flush=True)
    print(dict(counts))
    return bool(counts["wrong"] or counts["fails"])


if __name__ == "__main__":
    sys.exit(main())
