"""Every rewrite rule, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from ..base.capabilities import Capabilities
from ..base.errors import LabError, suggest
from ..graph.graph import Graph
from ..graph.nodes import Node
from .rewriter import Rewriter
from .rules import (
    attention,
    batch_norm,
    borders,
    chains,
    cleanup,
    concatenation,
    decomposed,
    epilogues,
    exported,
    four_bit,
    in_place,
    linears,
    norms,
    plain_attention,
    static_int8,
    views,
)

Apply = Callable[[Rewriter, Node], object]
"""Tries a rule at one node, and returns a true value if it changed the graph."""


@dataclass(frozen=True)
class Rule:
    name: str
    apply: Apply
    description: str
    builtin: bool = True
    backwards: bool = False
    """Visit the last node first, so that a pattern is met before any smaller one within it."""


CUSTOM_RULES: dict[str, Rule] = {}
"""One for each custom op, by name. They run only when `fuse=` names them."""


def _builtin(apply: Apply, backwards: bool = False) -> Rule:
    """A rule takes its function's name, and the first line of its docstring."""
    return Rule(apply.__name__, apply, str(apply.__doc__).partition("\n")[0], True, backwards)


def all_rules() -> list[Rule]:
    return [
        # 1. Remove work, so that it cannot hide a pattern.
        # clone(x) -> x
        _builtin(cleanup.remove_copies),
        # item(select(input, dim, i)) -> select_as_symint(input, dim, i)
        _builtin(cleanup.select_as_symint),
        # view(x, x.shape) -> x
        _builtin(views.remove_views),
        # embedding(table, int32(indices)) -> embedding(table, indices)
        _builtin(exported.remove_index_casts),
        # copy(target, source) -> source
        _builtin(in_place.forward_copies),
        # assign(state, index_put(state, ...)) -> index_put_(state, ...)
        _builtin(in_place.update_in_place),
        #
        # 2. Find fused ops among plain ones. A user's own op has the first pick.
        # the nodes of a custom op's function -> the custom op
        *CUSTOM_RULES.values(),
        # x * rsqrt(mean(x * x) + eps) * weight -> rms_norm(x, weight, eps)
        _builtin(decomposed.decomposed_rms_norm, backwards=True),
        # aten.rms_norm(x, [width]) -> rms_norm(x)
        _builtin(norms.norms_of_rows),
        # stack(a * cos - b * sin, a * sin + b * cos) -> apply_rotary_emb(q, k, cos, sin)
        _builtin(decomposed.decomposed_rope, backwards=True),
        # x * cos + rotate_half(x) * sin -> apply_rotary_emb_hf(q, k, cos, sin)
        _builtin(decomposed.decomposed_rope_hf, backwards=True),
        # softmax(q @ k.T * scale + mask) @ v -> sdpa(q, k, v, mask, scale)
        _builtin(plain_attention.decomposed_attention),
        #
        # 3. Join ops that belong together, and move views out of the way of step 4.
        # update_cache(k), update_cache(v), custom_sdpa(q) -> sdpa_with_kv_cache(q, k, v)
        _builtin(attention.sdpa_with_kv_cache),
        # linear(x, dequantize(4-bit w)) -> linear_q4gsw(x, packed w)
        _builtin(four_bit.four_bit_linears),
        # linear_dq8ca_q4gsw(x, choose_qparams(x)) -> linear_q4gsw(round_rows(x))
        _builtin(exported.quantize_once),
        # quantize(relu(conv(dequantize(x), dequantize(w)))) -> int8_product(x, w)
        _builtin(static_int8.int8_products),
        # quantize(max_pool(dequantize(x))) -> max_pool(x)
        _builtin(static_int8.int8_selections),
        # batch_norm(conv(x, weight, bias)) -> conv(x, scaled weight, shifted bias)
        _builtin(batch_norm.fold_batch_norm),
        # conv(pad(x)) -> conv(x, padding)
        _builtin(borders.pad_into_convolution),
        # sdpa_with_kv_cache(rotary(q, k), v) -> rotary_attention(q, k, v)
        _builtin(attention.rotary_into_cache),
        # rotary_attention(rms_norm(q), rms_norm(k), v) -> rotary_attention(q, k, v, norms)
        _builtin(attention.norms_into_rotary),
        # relu(view(linear(x))) -> relu(linear(view(x)))
        _builtin(views.view_before_linear),
        # view(norm(x)) -> norm(view(x))
        _builtin(views.view_before_norm),
        #
        # 4. Merge dispatches. Brackets enclose what runs as one shader.
        # silu(x) * y -> [silu(x) * y]
        _builtin(chains.elementwise_chains),
        # [silu(a) * b] of linear(x, w1), linear(x, w2) -> [silu(linear(x, w1)) * linear(x, w2)]
        _builtin(epilogues.gated_linears),
        # linear(x, w) + residual -> [linear(x, w) + residual]
        _builtin(epilogues.linear_epilogue),
        # relu(conv(x, w)) -> [relu(conv(x, w))]
        _builtin(epilogues.product_epilogue),
        # rms_norm(x) + residual -> [rms_norm(x) + residual]
        _builtin(norms.residual_into_norm),
        # linear(x, wq), linear(x, wk) -> slices of linear(x, cat(wq, wk))
        _builtin(linears.sibling_linears),
        # linear(rms_norm(x), w) -> [linear(rms_norm(x), w)]
        _builtin(linears.norm_into_linear),
        #
        # 5. Spare copies.
        # cat(a, b), cat(a, b, c) -> cat(cat(a, b), c)
        _builtin(concatenation.extend_concatenations),
        # cat(f(x), g(x)) -> f and g write into slices of the result
        _builtin(concatenation.concatenate_in_place),
    ]


def chosen_rules(fuse: bool | Collection[str]) -> list[Rule]:
    """The rules that the option `fuse=` asks for."""
    names = ({"builtin"} if fuse else set()) if isinstance(fuse, bool) else set(fuse)
    rules = all_rules()
    known = ["builtin", *(rule.name for rule in rules)]
    if unknown := names.difference(known):
        name = unknown.pop()
        raise LabError(f"fuse= names no rule {name!r}.{suggest(name, known)}")
    return [rule for rule in rules if rule.name in names or (rule.builtin and "builtin" in names)]


def apply_rules(
    graph: Graph,
    rules: Sequence[Rule],
    keep: Collection[str],
    refusal: Callable[[Node], str | None],
    device: Capabilities,
) -> tuple[Graph, dict[str, int], list[str]]:
    """The rewritten graph, how often each rule applied, and why a custom op matched nowhere."""
    rewriter = Rewriter(graph.pruned(), keep, refusal, device)
    counts: dict[str, int] = {}
    unmatched: list[str] = []
    called = {node.op.short_name for node in graph.nodes if node.op.example}
    for rule in rules:
        rewriter.nearest_miss = None
        for node in _visit(rewriter, rule.backwards):
            if rule.apply(rewriter, node):
                counts[rule.name] = counts.get(rule.name, 0) + 1
        if not rule.builtin and rule.name not in {*counts, *called}:
            miss = rewriter.nearest_miss
            why = f"The nearest {miss.reason}" if miss else "No node is like the function's last op"
            unmatched.append(f"fuse= found no match for {rule.name}. {why}.")
    return rewriter.graph(), counts, unmatched


def _visit(graph: Rewriter, backwards: bool) -> Iterator[Node]:
    if backwards:
        return (node for node in reversed(graph.nodes) if node in graph.position)
    # An edit may replace nodes further on, so the walk goes by position.
    return (graph.at[position] for position in sorted(graph.at) if position in graph.at)
