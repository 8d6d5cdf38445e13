"""Steps through prefill and decode, with tensors that are read back from the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..base.errors import LabError, check_choice
from ..base.options import STORAGES
from ..base.sizes import Dim, show_shape
from ..display.style import BLUE, GREEN, INK, PURPLE
from ..graph.graph import Graph
from ..program import compile
from .picture import Picture, mixed
from .picture_view import PictureView, Scene, Setting, choice

_MAX_SIZES = {"heads": 16, "kv_heads": 16, "head_dim": 128, "context": 64, "align": 32}
_DIMS_DRAWN = 8
_LEFT = 58
_EMPTY = f"{INK}26"


@dataclass(frozen=True)
class _Call:
    """One call, and what it left on the device."""

    pos: int
    length: int
    tensors: dict[str, torch.Tensor]
    verdict: str
    ok: bool


class AttentionView(PictureView):
    """Calls `sdpa_with_kv_cache` on seeded inputs, once for each length in `lengths`.

    `step`, `head`, `align`, `storage` and `show` ("scores" or "softmax") are attributes too, and
    assigning to one redraws the view. `read` gives the tensors behind the picture.
    """

    step = Setting()
    head = Setting()
    align = Setting()
    storage = Setting()
    show = Setting()

    def __init__(
        self,
        lengths: Sequence[int] = (5, 1, 1, 3, 1),
        *,
        heads: int = 4,
        kv_heads: int = 2,
        head_dim: int = 8,
        context: int = 16,
        align: int = 4,
        storage: str = "buffer",
        step: int = 0,
        head: int = 0,
        show: str = "scores",
    ) -> None:
        for name, size in zip(_MAX_SIZES, (heads, kv_heads, head_dim, context), strict=False):
            _check_size(name, size)
        counts = isinstance(lengths, Sequence) and all(type(n) is int and n > 0 for n in lengths)
        if not counts or not 0 < sum(lengths) <= context:
            raise LabError(
                f"lengths must be positive ints whose sum fits the context of {context}, as in "
                f"(5, 1, 1); got {lengths!r}."
            )
        self._lengths, self._heads, self._group = tuple(lengths), heads, heads // kv_heads
        self._graph = graph = Graph()
        length = Dim("S", max=max(lengths))
        inputs = [
            graph.input(name, (1, length, count, head_dim))
            for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        ]
        caches = [graph.state(f"{n}_cache", (1, context, kv_heads, head_dim)) for n in "kv"]
        pos = graph.scalar("pos")
        graph.output(graph.op("sdpa_with_kv_cache", *inputs, *caches, pos, name="sdpa"))
        self._runs: dict[tuple[int, str], list[_Call]] = {}
        super().__init__(step=step, head=head, align=align, storage=storage, show=show)

    def read(self, name: str) -> torch.Tensor:
        """This step's "q", "k_cache" or "v_cache", or its "scores" or "softmax" with padding."""
        check_choice("tensor", name, self._call.tensors)
        return self._call.tensors[name].clone()

    @property
    def _call(self) -> _Call:
        return self._runs[self.align, self.storage][self.step]

    def _run(self) -> list[_Call]:
        generator, calls = torch.Generator().manual_seed(0), []
        starts = itertools.accumulate(self._lengths, initial=0)
        options = {"align": self.align, "storage": self.storage}
        with compile(self._graph, attention="staged", fallback="error", **options) as program:
            self._device = program.device
            for pos, length in zip(starts, self._lengths, strict=False):
                q, k, v = (
                    torch.randn(1, length, *value.shape[2:], generator=generator)
                    for value in self._graph.inputs[:3]
                )
                inputs = (q, k, v, pos)
                tensors = {"q": q}
                for name in ("scores", "softmax"):
                    tensors[name] = program.read(f"sdpa.{name}", *inputs, padded=True)
                for name in ("k_cache", "v_cache"):
                    tensors[name] = program.read(name, *inputs)
                check = program.check(*inputs)
                error = f"error {check.table['own_error'].max():.0e}"
                calls.append(
                    _Call(pos, length, tensors, error if check.ok else repr(check), check.ok)
                )
                program(*inputs)  # reading leaves the caches as they were
        return calls

    def _prepare(self) -> Scene:
        check_choice("step", self.step, range(len(self._lengths)))
        check_choice("head", self.head, range(self._heads))
        check_choice("storage", self.storage, STORAGES)
        check_choice("value of show=", self.show, ("scores", "softmax"))
        _check_size("align", self.align)
        if (self.align, self.storage) not in self._runs:
            self._runs[self.align, self.storage] = self._run()
        call = self._call
        scores, keys = call.tensors["scores"], call.pos + call.length
        shape = (1, self._heads, call.length, keys)
        padding = 1 - math.prod(shape) / scores.numel()
        facts = {
            "Call": f"S = {call.length}, pos = {call.pos}",
            "Cache": f"{keys} of {call.tensors['k_cache'].shape[1]} rows",
            "Scores": f"{show_shape(shape)} in {show_shape(scores.shape)}",
            "Padding": f"{padding:.0%}",
            "Against PyTorch": call.verdict if call.ok else "wrong",
        }
        steps = {i: "decode" if n == 1 else f"prefill {n}" for i, n in enumerate(self._lengths)}
        controls = [
            choice("step", "Step", steps, self.step),
            choice("head", "Query head", range(self._heads), self.head),
            choice("show", "Show", ("scores", "softmax"), self.show),
            choice("align", "Align", (1, 4, 8), self.align),
            choice("storage", "Storage", STORAGES, self.storage),
        ]
        title = f"Attention, step {self.step + 1} of {len(steps)}: {steps[self.step]}"
        hint = f"Point at a cell. Read from {self._device}."
        return Scene(title, facts, hint, "" if call.ok else call.verdict, controls)

    def _draw(self, picture: Picture) -> None:
        call = self._call
        context = call.tensors["k_cache"].shape[1]
        width = max(min(660 // max(context, call.tensors["scores"].shape[3]), 40), 10)
        self._draw_cache(picture, "k", GREEN, 10, width)
        self._draw_scores(picture, picture.height + 26, width)
        self._draw_cache(picture, "v", PURPLE, picture.height + 26, width)

    def _draw_cache(self, picture: Picture, name: str, hue: str, top: float, width: int) -> None:
        """On its side, so that each row of the cache stands over its column of scores."""
        call, head = self._call, self.head // self._group
        cache = call.tensors[f"{name}_cache"][0, :, head, :_DIMS_DRAWN]
        picture.text(0, top, f"{name.upper()} cache, head {head}", bold=True)
        picture.text(130, top, "a column for each token; this step wrote the outlined ones")
        picture.text(_LEFT - 8, top + 18, "token", "end")
        picture.text(_LEFT - 8, top + 30 + 3 * cache.shape[1], f"d 0–{cache.shape[1] - 1}", "end")
        for token, row in enumerate(cache.tolist()):
            x = _LEFT + token * width
            if width > 16 or token % 4 == 0:
                picture.text(x + width / 2 - 1, top + 18, str(token), "middle")
            for dim, value in enumerate(row):
                fill = (
                    mixed("#ffffff", hue, min(max(0.6 + value / 5, 0.15), 1)) if value else _EMPTY
                )
                picture.cell((x, top + 26 + 6 * dim, width - 2, 6), fill)
            tip = f"{name}_cache[0, {token}, {head}, :{len(row)}] = {', '.join(map(_short, row))}"
            tip += "" if token < call.pos + call.length else ": not written yet."
            picture.cell((x, top + 26, width - 2, 6 * len(row)), "#0000", tip=tip, group=token)
        size = (call.length * width + 2, 6 * cache.shape[1] + 5)
        picture.outline(_LEFT + call.pos * width - 2, top + 23.5, *size)

    def _draw_scores(self, picture: Picture, top: float, width: int) -> None:
        call, height = self._call, min(width, 22)
        shown, weights = (call.tensors[n][0, self.head].tolist() for n in (self.show, "softmax"))
        picture.text(0, top, f"{self.show.capitalize()}, head {self.head}", bold=True)
        picture.text(130, top, "darker blue is more weight; grey is masked; orange is padding")
        for row, values in enumerate(shown):
            y, query = top + 10 + row * height, call.pos + row
            if row < call.length and (height > 12 or row % 4 == 0):
                picture.text(_LEFT - 8, y + height / 2 + 3, f"query {query}", "end")
            for key, value in enumerate(values):
                box = (_LEFT + key * width, y, width - 2, height - 2)
                place = f"{self.show}[0, {self.head}, {row}, {key}] = {value:.4g}"
                label = _short(value) if width >= 32 else ""
                if row >= call.length or key >= call.pos + call.length:
                    picture.cell(box, None, tip=f"{place}: padding, which no result depends on.")
                elif key > query:
                    tip = f"{place}: token {query} may not look ahead to token {key}."
                    picture.cell(box, _EMPTY, label, ink=INK, tip=tip, group=key)
                else:
                    weight = weights[row][key]
                    depth = 0.12 + 0.88 * weight**0.5 if 0 <= weight <= 1.001 else 0
                    tip = f"{place}: token {query} gives a weight of {weight:.1%} to token {key}."
                    picture.cell(box, mixed("#ffffff", BLUE, depth), label, tip=tip, group=key)


def _short(value: float) -> str:
    return "−∞" if value == -math.inf else f"{value:.2f}".replace("-", "−")


def _check_size(name: str, size: object) -> None:
    if type(size) is not int or not 1 <= size <= _MAX_SIZES[name]:
        raise LabError(
            f"To be drawn, {name} must be an int from 1 to {_MAX_SIZES[name]}; got {size!r}."
        )
