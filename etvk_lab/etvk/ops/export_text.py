"""Writes an op as ET-VK's shader template, C++, Python and test, from `export_files/`."""

from __future__ import annotations

import ast
import functools
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch

from ...base import sizes
from ...base.errors import LabError
from ...base.sizes import Size
from ...codegen import glsl, prelude
from ...codegen.templates import without_comments
from .description import DTYPE_NAMES, MAX_RANK, Operand, OpSpec, names_in
from .portable_source import python_literal

_OPS, _TESTS = "backends/vulkan/runtime/graph/ops", "backends/vulkan/test"
# C++'s keywords that Python allows as names, and the names that the C++ file has uses for.
_TAKEN_IN_CPP = (
    "auto bool case catch char const default delete do double enum explicit export extern false "
    "float friend goto inline int long mutable namespace new operator private protected public "
    "register short signed sizeof static struct switch template this throw true typedef typename "
    "union unsigned using virtual void volatile xor args argument dim g graph kernel_name pick_gwg "
    "pick_lwg resize sizes utils vkapi std work_grid leading_sizes"
)
# The names in capitals that ET-VK's generator, or the YAML, has uses for.
_TAKEN = ("B", "DTYPE", "NAME", "PRECISION", "STORAGE", "VALUE", "YES", "NO", "ON", "OFF", "NULL")


def _cpp_name(name: str) -> str:
    return f"{name}_ref" if name in _TAKEN_IN_CPP.split() else name


def _lengths(operand: Operand, indices: int) -> list[str]:
    """GLSL for each length of a tensor that is seen with this many indices."""
    dims = [f"{operand.name}_sizes.{lane}" for lane in "wzyx"]
    own = dims if operand.merges else dims[MAX_RANK - max(operand.rank, 1) :]
    rank = min(indices, max(operand.rank, 1))
    cut = len(own) - rank + 1
    return ["1"] * (indices - rank) + [" * ".join(own[:cut]), *own[cut:]] if indices else []


def _row(lengths: Sequence[str]) -> str:
    """GLSL for the row that all indices but the last give."""
    row = "i0" if len(lengths) > 1 else "0"
    for axis, length in enumerate(lengths[1:-1], 1):
        row = f"({row} * {length} + i{axis})"
    return row


def _leading_shape(op: OpSpec, tensor: str) -> str:
    """Python for the dims that the shader merges into the first that it sees."""
    others = op.operand(tensor).rank - 1
    return f"{tensor}.shape[:-{others}]" if others else f"{tensor}.shape"


def _size_code(op: OpSpec, language: str, size: Size) -> str:
    def name(symbol: sizes.Bounded) -> str:
        tensor, _, axis = symbol.name.partition(".")
        if not axis:
            return tensor if language == "python" else f"g->read_symint({_cpp_name(tensor)})"
        rank = op.operand(tensor).rank
        if axis == "0" and op.operand(tensor).merges:
            if language == "python":
                return f"{_leading_shape(op, tensor)}.numel()"
            return f"utils::multiply_integers(leading_sizes(g, {_cpp_name(tensor)}, {rank}))"
        if language == "python":
            return f"{tensor}.shape[{int(axis) - rank}]"
        return f"g->size_at<int64_t>({int(axis) - rank}, {_cpp_name(tensor)})"

    code = sizes.to_code(
        size, name, lambda _: "({} // {})" if language == "python" else "({} / {})"
    )
    code = code if language == "python" else re.sub(r"\b(min|max)\(", r"std::\1<int64_t>(", code)
    return code[1:-1] if code.startswith("(") else code


def _render(file: str, op: OpSpec, **context: Any) -> str:
    return _environment().get_template(f"{file}.jinja").render(op=op, **context)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("export_files")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"cpp": _cpp_name, "literal": glsl.literal, "repr": python_literal}
    environment.globals |= {"lengths": _lengths, "row": _row, "DTYPE_NAMES": DTYPE_NAMES}
    return environment


def tuned(op: OpSpec) -> dict[str, int | str]:
    """The constants as the YAML's parameters, in their own order."""
    return {
        f"TUNED_{name}" if name in _TAKEN else name: n if type(n) is int else glsl.literal(n)
        for name, n in op.constants.items()
    }


def shader_template(op: OpSpec) -> str:
    helpers = re.sub(r"^#line .*\n", "", prelude.link(without_comments(op.glsl)), flags=re.M)
    words = set(re.findall(r"\w+", without_comments(helpers + op.glsl)))
    text = _render("shader.glsl", op, helpers=helpers, words=words, tuned=list(tuned(op)))
    return text.replace("\n\n\n", "\n\n")


def shader_variants(op: OpSpec) -> str:
    return _render("shader.yaml", op, tuned=tuned(op))


def _schema(op: OpSpec) -> str:
    declared = {operand.name: f"Tensor {operand.name}" for operand in op.with_role("input")}
    for letter, operand in zip("abcdefgh", op.with_role("updated"), strict=False):
        declared[operand.name] = f"Tensor({letter}!) {operand.name}"
    for number in op.numbers:
        default = "" if number.default is None else f"={type(number.example)(number.default)!r}"
        kind = "SymInt" if number.type == "int" else number.type
        declared[number.name] = f"{kind} {number.name}{default}"
    count = len(op.with_role("output"))
    results = f"({', '.join(['Tensor'] * count)})" if count > 1 else "Tensor"
    return f"{op.etvk_name}({', '.join(declared[name] for name in op.parameters)}) -> {results}"


def _conditions(op: OpSpec) -> list[str]:
    """Python for all that the shader needs of a call. Ranks come before what indexes a shape."""
    size = functools.partial(_size_code, op, "python")
    given = [*op.arguments, *op.with_role("output")]
    found = [f"{own.name}.dtype == {own.example.dtype}" for own in given if not own.is_float]
    if floats := [f"{own.name}.dtype" for own in given if own.is_float]:
        found.append(f"{' == '.join(floats)} in {list(op.dtypes)}")
    if op.elementwise:
        return [*found, f"{op.operands[0].name}.dim() <= {MAX_RANK}"]
    found += [f"{own.rank} <= {own.name}.dim() <= {MAX_RANK}" for own in given if own.merges]
    found += [f"{own.name}.dim() == {own.rank}" for own in op.arguments if not own.merges]
    if len(merging := [own.name for own in op.arguments if own.merges]) > 1:
        found.append(" == ".join(_leading_shape(op, name) for name in merging))
    found += [f"{size(first)} == {size(second)}" for first, second in op.equal_sizes]
    for name, (leading, shape) in op.output_shapes.items():
        lengths = [size(length) for length in shape]
        lengths[: bool(leading)] = [f"*{_leading_shape(op, leading)}"] if leading else []
        found.append(f"list({name}.shape) == [{', '.join(lengths)}]")
    return found


def _python_context(op: OpSpec) -> dict[str, object]:
    defaults = {own.name: f"={own.default!r}" for own in op.numbers if own.default is not None}
    merging = [own.rank for own in op.arguments if own.merges and not op.elementwise]
    leading = [(3,) * count for count in range(MAX_RANK + 1 - max(merging, default=MAX_RANK))]
    imports = {"import torch", *op.imports}
    if op.pattern is not None:
        imports |= {"import copy", "import functools", "import numpy"}
        imports |= {"import itertools"} if leading[1:] else set()
        imports |= {"import operator"} if op.with_role("output")[1:] else set()
    shaping = names_in(*(size for own in op.output_shapes.values() for size in own.shape))
    places = {name: f"tensors[{place}]" for place, name in enumerate(op.tensors)}
    places |= {name: f"numbers[{place}]" for place, name in enumerate(op.scalars)}
    return {
        "in_order": ", ".join(map(places.__getitem__, op.parameters)) if op.scalars else "*tensors",
        "schema": _schema(op),
        "is_annotated": re.search("annotation=|returns=", ast.dump(ast.parse(op.python))),
        "signature": ", ".join(name + defaults.get(name, "") for name in op.parameters),
        "imports": sorted(imports, key=lambda line: (line.startswith("from"), line)),
        "conditions": _conditions(op),
        "leading": leading,
        "shapes": {name: tuple(op.general.arguments[name].shape) for name in op.tensors},
        "positions": [own.name for own in op.numbers_of("int") if own.name not in shaping],
    }


def _python(op: OpSpec) -> str:
    text = _render("op.py", op, **_python_context(op))
    names = []
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [alias.asname or alias.name for alias in node.names]
        elif isinstance(node, ast.Assign):
            names.append(ast.unparse(node.targets[0]))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
    if twice := [name for name in names if names.count(name) > 1]:
        raise LabError(f"{op.name}_etvk.py has a use of its own for {twice[0]!r}. Rename yours.")
    return text


def files(op: OpSpec, expected: dict[str, torch.Tensor]) -> dict[str, bytes]:
    """Each file of the export by its path. `expected` has what the op writes for the example."""
    arrays: dict[str, Any] = {f"input_{own.name}": own.example.numpy() for own in op.arguments}
    arrays |= {f"expected_{name}": tensor.numpy() for name, tensor in expected.items()}
    np.savez_compressed(vectors := io.BytesIO(), **arrays)
    size = functools.partial(_size_code, op, "cpp")
    texts = {
        f"{_OPS}/glsl/{op.etvk_name}.glsl": shader_template(op),
        f"{_OPS}/glsl/{op.etvk_name}.yaml": shader_variants(op),
        f"{_OPS}/impl/{op.camel_case}.cpp": _render("op.cpp", op, size=size),
        f"{op.name}_etvk.py": _python(op),
        f"{_TESTS}/test_{op.etvk_name}.py": _render("test.py", op),
    }
    texts[f"README_{op.name}.md"] = _render(
        "README.md", op, paths=list(texts), **_python_context(op)
    )
    encoded = {path: text.encode() for path, text in texts.items()}
    return encoded | {f"{_TESTS}/test_{op.etvk_name}.npz": vectors.getvalue()}
