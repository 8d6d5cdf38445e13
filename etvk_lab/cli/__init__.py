"""The `etvk-lab` command."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Sequence

import etvk_lab as lab

from ..base.errors import LabError
from ..base.files import bundled, user_path, write_csv, writing
from ..base.options import CHOICES
from .doctor import examine

_PROFILE_OPTIONS = ("storage", "weight_storage", "packing", "precision", "attention", "fallback")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["bench"]:  # it has a parser of its own
            from .bench import main as bench

            return bench(words[1:])
        arguments = _parser().parse_args(words)
        return arguments.run(arguments)
    except (LabError, OSError) as error:
        print(f"etvk-lab: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="etvk-lab", description=lab.__doc__)
    parser.add_argument("--version", action="version", version=lab.__version__)
    commands = parser.add_subparsers(title="commands", required=True)

    doctor = commands.add_parser("doctor", help="list the devices, and the fix for what is missing")
    doctor.set_defaults(run=_doctor)

    profile = commands.add_parser("profile", help="time each dispatch of a model")
    profile.set_defaults(run=_profile)
    profile.add_argument("file", help="a .pte, .pt2 or .etvk file")
    profile.add_argument("--data", help="the .ptd file that holds a .pte's weights")
    profile.add_argument("--method", default="forward", help="which of a .pte's methods")
    profile.add_argument(
        "--size",
        type=_size,
        action="append",
        default=[],
        metavar="NAME=N",
        help="a dim or a scalar, such as S=16; by default dims are at their largest and scalars 0",
    )
    for name in _PROFILE_OPTIONS:
        profile.add_argument(
            f"--{name.replace('_', '-')}", choices=[choice for choice in CHOICES[name] if choice]
        )
    profile.add_argument("--align", type=int, help="pad attention scores to this multiple")
    profile.add_argument("--shaders", metavar="FOLDER", help="edited shaders that you trust")
    profile.add_argument("--no-fuse", dest="fuse", action="store_false", default=None)
    profile.add_argument("--device", type=_device, help="an index, or part of a name")
    profile.add_argument(
        "--check",
        action="store_true",
        help="also compare with PyTorch, and with an .npz of the same name",
    )
    profile.add_argument("--csv", metavar="PATH", help="write the table here")
    profile.add_argument("--trace", metavar="PATH", help="write a trace for Perfetto here")

    commands.add_parser("bench", help="run the benchmarks; see bench --help")

    notebooks = commands.add_parser("notebooks", help="copy the notebooks out, overwriting nothing")
    notebooks.set_defaults(run=_notebooks)
    notebooks.add_argument("folder")
    notebooks.add_argument(
        "--student", action="store_true", help="leave out the solutions and the stored outputs"
    )
    return parser


def _size(text: str) -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    if not name or not number.removeprefix("-").isdecimal():
        raise argparse.ArgumentTypeError(f"expected a name and an int, such as S=16; got {text!r}")
    return name, int(number)


def _device(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _doctor(arguments: argparse.Namespace) -> int:
    findings = examine()
    for finding in findings:
        print(finding)
    return int(any(finding.blocks for finding in findings))


def _profile(arguments: argparse.Namespace) -> int:
    graph = lab.load(arguments.file, data=arguments.data, method=arguments.method)
    given = {
        n: getattr(arguments, n) for n in (*_PROFILE_OPTIONS, "align", "fuse", "device", "shaders")
    }
    options = {name: option for name, option in given.items() if option is not None}
    with lab.compile(graph, **options) as program:
        inputs = program.example_inputs(**dict(arguments.size))
        profile = program.profile(*inputs)
        print(profile.table.to_string(index=False, float_format="{:.2f}".format), end="\n\n")
        shown = (
            f"{value.name} = {list(data.shape) if value.is_tensor else data}"
            for value, data in zip(graph.inputs, inputs, strict=True)
        )
        print(f"Inputs: {', '.join(shown)}")
        print(f"{profile.gpu_ms:.3f} ms of dispatches, {profile.wall_ms:.3f} ms a call", end=", ")
        print(f"{program.memory.peak_bytes:,} bytes on {program.device}")
        if arguments.csv:
            write_csv(profile.table, arguments.csv)
        if arguments.trace:
            profile.to_trace(arguments.trace)
        if arguments.check:
            check = program.check(*inputs)
            matches = f"Matches {check.compared_with}. {check.not_compared}".rstrip()
            failure = "Differs" if check.first_bad else "Not compared"
            print(matches if check.ok else f"{failure}: {check.problem}.")
            return int(not check.ok or bool(check.not_compared))
    return 0


def _notebooks(arguments: argparse.Namespace) -> int:
    folder, origin = user_path(arguments.folder), bundled("notebooks")
    for source in sorted(origin.rglob("*")):
        name = source.relative_to(origin)
        if source.is_dir() or any(part.startswith((".", "__")) for part in name.parts):
            continue
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(target):
            print(f"kept  {target}{', which may hold solutions' * arguments.student}")
            continue
        with writing(target, source.suffix) as copy:
            if arguments.student and source.suffix == ".ipynb":
                # The lessons load Vulkan, without which `doctor` must still start.
                from ..lessons.notebooks import student_copy

                copy.write_text(student_copy(source), encoding="utf-8")
            else:
                shutil.copyfile(source, copy)
        print(f"wrote {target}")
    return 0
