"""Arguments and shapes as the short texts that people type, such as `[1, S, 4 * 32]`.

Parsing gives the JSON forms of `encoding`. Nothing is evaluated.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from typing import Any

import torch

from ...base.errors import LabError, suggest
from ...graph.graph import Graph
from ...graph.nodes import Value
from ...graph.serialize import encoding

_OPERATORS = {ast.Add: "+", ast.Mult: "*", ast.FloorDiv: "//"}
_ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)
_NEW_DIM = re.compile(r"(\w+)\s*(?:<=|≤)\s*(\d+)")


def show_argument(argument: object) -> str:
    if isinstance(argument, Value):
        return argument.name
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(show_argument, argument))}]"
    if isinstance(argument, str | torch.device):
        return repr(str(argument))
    return str(argument).removeprefix("torch.")


def parse_argument(text: str, graph: Graph, new_dims: Collection[str] = ()) -> Any:
    """A value's name, a number, a size, a dtype, a quoted string, None, or a list of those."""
    if text in graph.values:
        return {"value": text}
    return _Parser(text, graph.values, {*graph.symbols, *new_dims}).parse()


def declared_dims(text: str) -> list[tuple[str, int]]:
    """The name and max of each dim that a shape declares, as `1, S<=64, 128` declares S."""
    return [(name, int(most)) for name, most in _NEW_DIM.findall(text)]


def parse_shape(text: str, dims: Collection[str]) -> list[Any]:
    bare = _NEW_DIM.sub(r"\1", text).strip().strip("[]")
    parsed = _Parser(f"[{bare}]", (), dims, " A new dim needs its max, as in S<=64.").parse()
    if not all(type(size) is int or (type(size) is dict and "size" in size) for size in parsed):
        raise LabError(f"A shape is whole numbers and dims, such as 1, S, 128; got {text!r}.")
    return [size["size"] if isinstance(size, dict) else size for size in parsed]


class _Parser:
    def __init__(
        self, text: str, values: Collection[str], symbols: Collection[str], advice: str = ""
    ) -> None:
        self.text, self.values, self.symbols, self.advice = text, values, symbols, advice
        self.names: dict[str, str] = {}
        """The graph's names need not be Python's, so each gets a stand-in."""

    def parse(self) -> Any:
        present = (name for name in (*self.values, *self.symbols) if name in self.text)
        choices = "|".join(map(re.escape, sorted(present, key=len, reverse=True))) or "(?!)"
        pattern = rf"""'[^']*'|"[^"]*"|(?<![\w.])({choices})(?![\w.])"""

        def stand_in(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0]
            key = f"_name{len(self.names)}"
            self.names[key] = match[1]
            return key

        try:
            source = re.sub(pattern, stand_in, self.text.strip()).replace("torch.", "")
            return self.argument(ast.parse(source or "None", mode="eval").body)
        except (SyntaxError, ValueError, RecursionError):
            raise LabError(
                f"Cannot read {self.text!r}. Write a value's name, a number, None, a dtype or a "
                "list such as [1, S, 64]."
            ) from None

    def argument(self, tree: ast.expr) -> Any:
        match tree:
            case ast.List(items) | ast.Tuple(items):
                return list(map(self.argument, items))
            case ast.Constant(constant):
                return encoding.encode_argument(constant)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return encoding.encode_argument(-number)
            case ast.Name("inf" | "nan") | ast.UnaryOp(ast.USub(), ast.Name("inf")):
                return {"float": ast.unparse(tree)}
            case ast.Name(word) if self.names.get(word) in self.values:
                return {"value": self.names[word]}
            case ast.Name(word) if isinstance(vars(torch).get(word), _ENUMERATIONS):
                return encoding.encode_argument(vars(torch)[word])
        return {"size": self.size(tree)}

    def size(self, tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(int() as number):
                return int(number)
            case ast.Name(word) if word in self.names:
                return self.names[word]
            case ast.Name(word):
                hint = self.advice or suggest(word, [*self.values, *self.symbols])
                raise LabError(f"The graph has nothing named {word!r}.{hint}")
            case ast.UnaryOp(ast.USub(), operand):
                return ["*", -1, self.size(operand)]
            case ast.BinOp(left, ast.Sub(), right):
                return ["+", self.size(left), ["*", -1, self.size(right)]]
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return [_OPERATORS[type(operator)], self.size(left), self.size(right)]
        raise ValueError
