"""The exercise that ends each notebook.

The truth comes from the compiler, the device or PyTorch. Cases are chosen so that each usual
mistake changes at least one answer; tests/lessons/test_exercises.py lists those mistakes.
"""

from __future__ import annotations

import functools
import re
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from ..base.capabilities import Limits
from ..base.errors import FallbackWarning
from ..base.sizes import show_shape
from ..base.text import counted, shortened, show_bytes
from ..custom import CustomOp
from ..graph.graph import Graph
from ..models.llama import llama
from ..program import Program, compile
from .verdicts import NotYet, exercise, filled_in

if TYPE_CHECKING:
    from ..widgets.workbench import Workbench


def _normal(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _same(found: object, expected: torch.Tensor) -> bool:
    fits = isinstance(found, torch.Tensor) and found.shape == expected.shape
    return fits and np.allclose(np.asarray(found), expected, rtol=0, atol=2e-5)


def _flat(answer: Any, count: int) -> list[float] | None:
    """The answer as that many numbers, if it is."""
    try:
        numbers = np.array(list(answer), float)
    except (TypeError, ValueError):
        return None
    return numbers.tolist() if numbers.shape == (count,) else None


def _number(answer: Any, name: str) -> float:
    if _flat([filled_in(answer, name)], 1) is None or isinstance(answer, str):
        raise NotYet(f"{name} must give one number; got {shortened(repr(answer), 60)}.")
    return float(answer)


@exercise(1)
def check_tour(bench: Workbench) -> str:
    run = bench.run
    if run.check is None or run.memory is None:
        raise NotYet("this is a run on ExecuTorch's runtime. Press Run for the lab's own.")
    tensors, kernels = run.tensors, run.dispatches["kernel"]
    textures = tensors.query("storage == 'texture'")
    is_scores = tensors.name.str.endswith(".scores")  # these stay in fp32 at any precision
    goals = {
        "the input is a texture (Storage)": "x" in textures.name.values,
        "no dispatch is a conversion (Packing)": not kernels.str.endswith(":convert").any(),
        "attention stores no scores (Attention)": not is_scores.any(),
        "numbers are stored as halves (Precision)": "float32" not in set(tensors.dtype[~is_scores]),
        "the result still matches PyTorch": run.check.ok,
    }
    listed = "".join(f"\n{'✓' if met else '✗'} {goal}" for goal, met in goals.items())
    if not all(goals.values()):
        raise NotYet(f"try the toggle that is named beside each cross.{listed}")
    return f"every goal is met, with a peak of {show_bytes(run.memory.peak_bytes)}.{listed}"


@exercise(2)
def check_locate(locate: Callable[..., Any]) -> str:
    from ..widgets.layout_view import LayoutView  # widgets load on first use

    for channels in (5, 3, 4, 8, 13):
        view = LayoutView((3, channels, 5, 6), "texture", "channels")
        view.close()
        for index in np.ndindex(view.shape):
            answer, truth = filled_in(locate(*index, channels), "locate"), view.place(*index)
            if not (numbers := _flat(answer, 4)):
                raise NotYet(f"return four numbers, x, y, z and the component; got {answer!r}.")
            x, y, z, component = np.equal(numbers, truth)
            if not (x and y):
                hint = "x runs along the width, and y along the height."
            elif z and component:
                continue
            elif index[0] > 0:
                hint = "Each n starts a new texel. How many texels do C channels take?"
            elif not component:
                hint = "Four channels in a row share a texel."
            else:
                hint = "z moves on once for every four channels: use //."
            raise NotYet(f"with C = {channels}, {list(index)} is at {truth}, not {answer}. {hint}")
    return "every element is in its place, for five values of C."


@exercise(5)
def check_order(order: Iterable[int] | None) -> str:
    tokens, width = 6, 16
    indices = _flat(filled_in(order, "order"), width) or []
    if sorted(indices) != list(range(width)):
        raise NotYet(f"order must be one flat list that holds each of 0 to {width - 1} once.")
    chosen = [int(index) for index in indices]
    q, angles = _normal((1, tokens, 1, width), (tokens, width // 2))
    cos, sin = angles.cos(), angles.sin()
    g = Graph()
    plain, reordered = g.input("plain", q.shape), g.input("reordered", q.shape)
    tables = cos.repeat(1, 2), sin.repeat(1, 2)
    g.output(g.op("apply_rotary_emb", plain, plain, cos, sin)[0])
    g.output(g.op("apply_rotary_emb_hf", reordered, reordered, *tables, 0)[0])
    with compile(g) as program:
        ours, theirs = program(q, q[..., chosen])
    for place in range(width // 2):
        pair = [place, place + width // 2]
        if not _same(theirs[..., pair], ours[..., chosen][..., pair]):
            raise NotYet(
                f"Hugging Face's op takes places {pair[0]} and {pair[1]} as a and b of pair "
                f"{place}. Your order puts x[{chosen[pair[0]]}] and x[{chosen[pair[1]]}] there. "
                "Which two numbers are that pair in an interleaved head?"
            )
    return "the two ops agree."


class _Watched:
    """A program that notes the length and the position of each call."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.lengths: list[int] = []
        self.positions: list[int] = []

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) != 4:
            raise NotYet("a call is program(q, k, v, pos): four arguments, with no names.")
        result = self._program(*inputs)
        self.lengths.append(inputs[0].shape[1])
        self.positions.append(int(inputs[3]))
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)


@exercise(6)
def check_feed(feed: Callable[..., Any], program: Program) -> str:
    for tokens, chunk in ((12, 5), (7, 3), (3, 1), (4, 12)):
        q, k, v, _ = program.example_inputs(S=tokens)
        at_once, watched = program(q, k, v, 0), _Watched(program)
        program.reset()
        result = filled_in(feed(watched, q, k, v, chunk), "feed")
        case, starts = f"for {tokens} tokens in chunks of {chunk}", list(range(0, tokens, chunk))
        lengths = [min(chunk, tokens - start) for start in starts]
        if watched.lengths != lengths:
            raise NotYet(
                f"{case}, your calls had {watched.lengths} tokens, and should have {lengths}. "
                "The tokens are dim 1 of q, k and v."
            )
        if watched.positions != starts:
            raise NotYet(
                f"{case}, your calls had pos = {watched.positions}. It must be the number of "
                "tokens that are already in the cache."
            )
        if getattr(result, "shape", None) != at_once.shape:
            shape = show_shape(at_once.shape)
            raise NotYet(f"{case}, return one tensor of {shape}: join the outputs along dim 1.")
        if not _same(result, at_once):
            raise NotYet(
                f"{case}, the answer differs from one call's. Give each call the same tokens of "
                "q, k and v, and leave the cache alone between calls."
            )
    return "chunks of every size give the same answer as one call."


@functools.cache
def _rows_that_fit(limit: int, context: int, align: int) -> int:
    g = Graph()
    q, k, v = (g.input(n, (1, 64, heads, 4)) for n, heads in (("q", 32), ("k", 1), ("v", 1)))
    caches = [g.state(name, (1, context, 1, 4)) for name in ("k_cache", "v_cache")]
    g.output(g.op("sdpa_with_kv_cache", q, k, v, *caches, g.scalar("pos"), name="sdpa"))
    with compile(g, align=align, storage="buffer", limits=Limits(max_buffer_bytes=limit)) as p:
        return int(p.tensors.set_index("name").padded_shape["sdpa.scores"][2])


@exercise(7)
def check_most_rows(most_rows: Callable[..., Any]) -> str:
    hints = {
        (2**20, 256, 4): "A row has 256 scores for each head, of 4 bytes each, with no padding.",
        (1_000_000, 240, 4): "A row that fits only in part does not fit.",
        (1_000_000, 256, 8): "Rows come in multiples of align. Which way must they round?",
        (1_040_000, 250, 16): "The context is padded too, up to a multiple of align.",
        (1_040_000, 250, 4): "Pad the context to align, and only if it is not a multiple yet.",
    }
    for case, hint in hints.items():
        answer, rows = most_rows(*case), _rows_that_fit(*case)
        if _number(answer, "most_rows") != rows:
            raise NotYet(f"most_rows{case} is {answer!r}, and the compiler fits {rows}. {hint}")
    return "the compiler agrees in every case."


@exercise(8)
def check_quantize(quantize: Callable[..., Any]) -> str:
    (normal,) = _normal((3, 16))
    cases = {
        "The largest element of a row should get level 127.": normal[:1].abs(),
        "The element that is farthest from zero may be negative.": -normal[:1].abs(),
        "Each row needs a scale of its own.": normal * torch.tensor([[1.0], [100.0], [0.01]]),
    }
    for hint, weight in cases.items():
        answer = filled_in(quantize(weight.clone()), "quantize")
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise NotYet("return two tensors, the levels and the scales.")
        levels, scales = map(torch.as_tensor, answer)
        if levels.shape != weight.shape or levels.dtype != torch.int8:
            raise NotYet("the levels come first, with the weight's shape and the dtype torch.int8.")
        if scales.numel() != len(weight):
            given = f"{counted(scales.numel(), 'scale')} for {counted(len(weight), 'row')}"
            raise NotYet(f"you gave {given}. Each row needs one scale.")
        steps = weight / scales.reshape(-1, 1)
        reach = steps.abs().amax(1)
        if not torch.allclose(reach, torch.tensor(127.0).to(reach)) or (scales < 0).any():
            farthest = reach[(reach - 127).abs().argmax()]
            raise NotYet(f"with your scales, a row reaches level {farthest:.5g}. {hint}")
        if (worst := (levels - steps).abs().max()) > 0.501:
            raise NotYet(f"an element is {worst:.2f} of a level off. Take the nearest level.")
    return "each row uses all its levels, and no element is more than half a level off."


@exercise(10)
def check_fade(fade: Callable[[], Graph | None]) -> str:
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        program = compile(filled_in(fade(), "fade"))
    with program:
        on_cpu = program.support.query("runs_on == 'cpu'")
        if len(on_cpu):
            raise NotYet(
                f"the CPU runs {counted(len(on_cpu), 'node')}. lab.compile(fade()).support gives "
                "the reasons. Where does the first one's dtype come from?"
            )
        (x,) = _normal((4, 8))
        ramp = torch.linspace(0, 1, 8)
        if not all(_same(program(x * size), torch.tanh(x * size * ramp)) for size in (1, 30)):
            raise NotYet("it is all on the GPU, but it is no longer tanh(x * ramp) in fp32.")
    return "the same answer, all on the GPU."


@exercise(11)
def check_first_too_large(first_too_large: Callable[..., Any]) -> str:
    g = Graph()
    doubled = g.op("mul", g.input("x", (2,)), 2.0, name="doubled")
    g.output(g.op("tanh", g.op("cumsum", doubled, 0, name="summed"), name="squeezed"))
    hints = {
        (1.0, 2.0): 'Fill the function in, and if every result fits, give "none".',
        (30000.0, 30000.0): "Read each node's result. Only its largest element matters.",
        (60000.0, 1.0): "Give the first such node.",
        (-60000.0, 1.0): "A number can be too far below zero, too.",
        (32760.0, 0.0): "The largest half is 65504.",
        (32752.0, 0.0): "A half can hold 65504 itself.",
        (-30000.0, -30000.0): "A number can be too far below zero, too.",
        (1.0, 60000.0): "Any element may be the one that is too large.",
    }
    with compile(g, fuse=False) as program:
        for numbers, hint in hints.items():
            x = torch.tensor(numbers)
            results = {"doubled": 2 * x, "summed": (2 * x).cumsum(0)}
            truth = next((name for name, r in results.items() if r.half().isinf().any()), "none")
            answer = first_too_large(program, x)
            if not isinstance(answer, str) or answer != truth:
                values = " and ".join(f"{name} = {r.tolist()}" for name, r in results.items())
                raise NotYet(f"with {values}, the answer is {truth!r}, not {answer!r}. {hint}")
    return "it finds every overflow, and no other."


def _unchanged_op(op: object, inputs: list[torch.Tensor], expected: torch.Tensor) -> CustomOp:
    if not isinstance(op, CustomOp):
        raise NotYet("the function has no shader. Keep @lab.custom_op above it.")
    if not _same(op(*inputs), expected):
        raise NotYet("the Python function says what is right, so put it back and change the GLSL.")
    return op


@exercise(12)
def check_gated_norm(gated_norm: object) -> str:
    x, gate = _normal((3, 10), (3, 10))
    x[0] /= 1000  # so that eps matters
    expected = F.rms_norm(x * F.silu(gate), (10,), None, 1e-6)
    report = _unchanged_op(gated_norm, [x, gate], expected).verify(x, gate)
    if not report.ok:
        finding = report.findings[0]
        hint = "Both loops need x * silu(gate), and silu(g) is g * sigmoid(g). Keep eps."
        raise NotYet(f"{finding.message}\n{hint if finding.kind == 'wrong' else finding.case}")
    return f"{report.headline}."


@functools.cache
def _allocated_caches(layers: int, kv_heads: int, head_dim: int, context: int) -> int:
    config = {"hidden_size": 2 * kv_heads * head_dim, "intermediate_size": 32, "vocab_size": 32}
    config |= {"num_attention_heads": 2 * kv_heads, "num_key_value_heads": kv_heads}
    with compile(llama(config | {"num_hidden_layers": layers}, context, 1)) as program:
        return int(program.memory.by_kind["caches"])


@exercise(9)
def check_cache_bytes(cache_bytes: Callable[..., Any]) -> str:
    for sizes in ((1, 3, 16, 64), (3, 5, 32, 24)):
        answer, held = cache_bytes(*sizes), _allocated_caches(*sizes)
        if _number(answer, "cache_bytes") != held:
            hint = "Every layer has a row for each token, and a row holds every KV head."
            if answer in (held // 4, held // 2, 2 * held):
                hint = "A layer caches both keys and values, and a half takes two bytes."
            raise NotYet(f"cache_bytes{sizes} is {answer!r}, and the device holds {held}. {hint}")
    size = cache_bytes(16, 8, 64, 131072) / 2**30
    return f"at 131,072 tokens, Llama 3.2 1B's caches take {size:.0f} GiB."


@exercise(13)
def check_centred(centred: object) -> str:
    (x,) = _normal((2, 20_000))  # longer than an array of any likely length
    op = _unchanged_op(centred, [x], x - x.mean(-1, keepdim=True))
    if array := re.search(r"\w+\[\d{5,}\]", op.source()):
        raise NotYet(f"a row may be longer still than {array[0]}. Can you do without that array?")
    if findings := op.verify(x).findings:
        raise NotYet(f"{findings[0].message} Case: {findings[0].case}.")
    with tempfile.TemporaryDirectory() as folder:
        return f"it exports as {counted(len(op.export(folder, format='etvk')), 'file')}."


def _events(nodes: str, warm_ups: Collection[int]) -> pd.DataFrame:
    """Five runs, in which the first node costs the most, and each other by some wrong measure."""
    first, *_, last = (run for run in range(5) if run not in warm_ups)
    winner, cold, long, many, early, late = nodes.split()
    rows = []
    for run in range(5):
        shaders = [(None, 90), *[(winner, 20)] * 3, (long, 50), *[(many, 2)] * 6]
        shaders += [(cold, 900 if run in warm_ups else 5)]
        shaders += [(early, 35 if run == first else 5), (late, 35 if run == last else 5)] * 2
        rows += [
            (run, node, f"shader_{place}", float(us), run in warm_ups)
            for place, (node, us) in enumerate(shaders)
        ]
    return pd.DataFrame(rows, columns=["run", "node", "kernel", "us", "warm_up"])


@exercise(14)
def check_slowest_node(slowest_node: Callable[..., Any]) -> str:
    hints = [
        "It is slow only in warm-ups. The column warm_up says which runs those are.",
        "It has the slowest shader, but a node may have several.",
        "It has the most shaders, but they are quick.",
        *["It is the slowest in one run, but not over all the warm runs."] * 2,
    ]
    for nodes, warm_ups in {
        "attention norm linear view rope add": {0},
        "linear view add rope norm attention": {0, 1},
        "rope add attention norm view linear": {0, 3},
    }.items():
        winner, *others = nodes.split()
        answer = filled_in(slowest_node(_events(nodes, warm_ups)), "slowest_node")
        if not isinstance(answer, str) or answer != winner:
            other = "Give the name of a node. Staging shaders belong to none."
            hint = dict(zip(others, hints, strict=True)).get(str(answer), other)
            raise NotYet(
                f"in one of the check's tables, it is not {shortened(answer, 40)!r}. {hint}"
            )
    return "it adds up each node's shaders, and leaves out every warm-up."
