"""Pointwise ops and casts where GLSL and PyTorch part ways: special values, in every dtype."""

import itertools
import math
import zlib

import pytest
import torch
from support import STORAGES, as_list, assert_close, on_a_gpu, on_vulkan

import etvk_lab as lab
from etvk_lab.base import dtypes
from etvk_lab.ops.cases import Example
from etvk_lab.ops.registry import REGISTRY, from_torch

aten = torch.ops.aten
DTYPES = sorted(dtypes.ALL, key=str)
PROMOTED = [dtype for dtype in DTYPES if dtype not in dtypes.FLOATS and dtype != torch.int64]
# No subnormal is among these, since GPUs may flush them to zero.
SIZES = [0, 1e-20, 1e-5, 0.01, 0.3, 0.5, 0.9999, 1, 1.0001, 1.5, 2, 2.5, 2.7, 3, 6, 9.5, 20, 33]
SIZES += [math.pi, 87, 100, 355, 4095.7, 1e5, 12345678, 1e20, math.inf]


def special(dtype):
    if dtype.is_floating_point:
        # Made in its dtype, since the sign of a NaN that is cast to bfloat16 depends on the CPU.
        numbers = torch.tensor([*SIZES, *(-float(size) for size in SIZES)]).to(dtype)
        return torch.cat([numbers, torch.tensor([math.nan], dtype=dtype)])
    if dtype == torch.bool:
        return torch.tensor([False, True])
    ends = torch.iinfo(dtype)
    numbers = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, 2**24 + 1, 2**31, 2**53 + 1, ends.max]
    numbers += [-number for number in numbers]
    return torch.tensor(sorted({n for n in numbers if ends.min <= n <= ends.max}), dtype=dtype)


def run(calls, **options):
    """The results of (op, args, kwargs) calls, from one program. Tensors become its inputs."""
    graph, inputs = lab.Graph(), []

    def declare(argument):
        if not isinstance(argument, torch.Tensor):
            return argument
        inputs.append(argument)
        return graph.input(f"x{len(inputs)}", argument.shape, argument.dtype)

    for op, args, kwargs in calls:
        graph.output(graph.op(op, *map(declare, args), **kwargs))
    with on_vulkan(graph, fuse=False, **options) as program:
        return as_list(program(*inputs))


def agrees(found, expected):
    """By element. The error must be small beside the element itself, however small that is."""
    if not found.is_floating_point():
        return found == expected
    relative, least = (2e-3, 1e-7) if found.dtype == torch.float16 else (2e-5, 2e-38)
    expected = expected.to(found.dtype).double()
    return torch.isclose(found.double(), expected, relative, least, equal_nan=True)


def disagreements(calls):
    """PyTorch's own floats sometimes cancel or overflow, so its doubles count as right too."""
    reports = []
    for (op, args, kwargs), found in zip(calls, run(calls), strict=True):
        expected = op.reference(*args, **kwargs)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), op.name
        right = agrees(found, expected)
        if found.is_floating_point():
            wide = [a.double() if getattr(a, "dtype", None) == found.dtype else a for a in args]
            right |= agrees(found, op.reference(*wide, **kwargs))
        for place in (~right).nonzero().tolist()[:3]:
            at = tuple(place)
            given = [a.expand(found.shape)[at].item() if torch.is_tensor(a) else a for a in args]
            reports.append(f"{op.name}{given} {kwargs}: {found[at]}, not {expected[at]}")
    return reports


def on_special_values(op, args, kwargs, dtype):
    """The call with every combination of special values, or None if PyTorch refuses it."""
    axes = itertools.count()

    def grid(example):
        if not isinstance(example, Example):
            return example
        chooses = example.dtype == torch.bool and op.short_name in ("where", "masked_fill")
        values = special(torch.bool if chooses else dtype)
        axis = next(axes)
        divides = any(word in op.name for word in ("div", "remainder", "fmod"))
        if divides and not dtype.is_floating_point and example is args[1]:
            values = values[values != 0]
        if op.short_name in ("addcmul", "addcdiv", "lerp") and dtype.is_floating_point:
            # Where a sum of products cancels, the result depends on whether they are fused.
            values = torch.tensor([0, 0.25, -1, 2, 64, math.inf, math.nan], dtype=dtype)
        return values.reshape(-1, *[1] * axis) if example.shape else values[-1]

    given = [grid(argument) for argument in args]
    try:
        op.reference(*given, **kwargs)
        op.reference(*(a.to("meta") if torch.is_tensor(a) else a for a in given), **kwargs)
    except (RuntimeError, TypeError):
        return None
    return op, given, kwargs


def distinct_calls(dtype):
    """One for each formula and form of arguments: many overloads differ only in name."""
    calls = {}
    for op in REGISTRY.values():
        converts = op.name.startswith(("aten.to.", "aten._to", "dim_order", "quantized", "et_vk"))
        if op.formula and not converts:
            case = op.cases[0]
            key = op.formula, tuple(isinstance(argument, Example) for argument in case.args)
            if any(key[1]) and key not in calls:
                calls[key] = on_special_values(op, case.args, case.kwargs, dtype)
    return [call for call in calls.values() if call]


def test_every_core_pointwise_op_has_a_kernel():
    overloads = [
        getattr(getattr(aten, name), overload or "default")
        for full in torch._C._dispatch_get_all_op_names()
        if full.startswith("aten::")
        for name, _, overload in [full.removeprefix("aten::").partition(".")]
    ]
    core = [
        op
        for op in overloads
        if {torch.Tag.core, torch.Tag.pointwise} <= set(op.tags) and not op._schema.is_mutable
    ]
    assert len(core) > 70
    assert [str(op) for op in core if not from_torch(op).formula] == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=dtypes.name)
def test_special_values(dtype):
    calls = distinct_calls(dtype)
    if dtype.is_floating_point:  # GELU has a better oracle below
        calls = [call for call in calls if call[0].short_name != "gelu"]
    assert len(calls) > 50
    if dtype in PROMOTED:  # to the same float formula, so the dtypes take those in turns
        turn = PROMOTED.index(dtype)
        calls = [
            (op, args, kwargs)
            for op, args, kwargs in calls
            if not op.reference(*args, **kwargs).is_floating_point()
            or zlib.crc32(op.name.encode()) % len(PROMOTED) == turn
        ]
    assert "\n".join(disagreements(calls)) == ""


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8], ids=dtypes.name)
def test_arguments_that_choose_a_formula(dtype):
    x, y = (Example((1,), dtype, 0, 1, "input") for _ in range(2))
    forms = [
        *((aten.div.Tensor_mode, (x, y), {"rounding_mode": m}) for m in (None, "trunc", "floor")),
        *((aten.pow.Tensor_Scalar, (x, n), {}) for n in (0, 1, 2, 5, 0.5, -0.5, -1, -2.0, 1.7)),
        *((aten.clamp.default, (x, *ends), {}) for ends in [(None, 2), (0.5, None), (3, 1)]),
        (aten.clamp.Tensor, (x, y, x), {}),
        (aten.round.decimals, (x,), {"decimals": -1}),
        (aten.nan_to_num.default, (x, 1.0, 2.0, -3.0), {}),
        (aten.add.Tensor, (x, y), {"alpha": 2}),
        (aten.add.Tensor, (x, 2**40 + 3), {}),
        (aten.lt.Scalar, (x, 2.5), {}),
        (aten.eq.Scalar, (x, -1), {}),
    ]
    calls = [on_special_values(from_torch(op), args, kwargs, dtype) for op, args, kwargs in forms]
    assert "\n".join(disagreements([call for call in calls if call])) == ""


def test_functions_keep_a_relative_error_across_magnitudes():
    x = torch.logspace(-12, 30, 4001)
    x = torch.cat([x, -x, torch.linspace(-12, 12, 4001), torch.arange(1, 9000) * (math.pi / 2)])
    names = "sin cos tan log log1p expm1 tanh sinh asin acos atan asinh acosh atanh erf erfc"
    calls = [(REGISTRY[f"aten.{name}.default"], [x], {}) for name in names.split()]
    assert "\n".join(disagreements(calls)) == ""


@pytest.mark.parametrize("dtype", sorted(dtypes.FLOATS, key=str), ids=dtypes.name)
def test_both_gelus_are_right_in_their_tails(dtype):
    """PyTorch's own cancel there, even in doubles, so the oracle is their definitions."""
    x = torch.cat([torch.linspace(-8, 8, 801).to(dtype), special(dtype)])
    plain, tanh = run([("gelu", [x], {"approximate": form}) for form in ("none", "tanh")])
    x = x.double()
    assert agrees(plain, 0.5 * x * torch.erfc(-x / math.sqrt(2))).all()
    assert agrees(tanh, x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))).all()


@pytest.mark.parametrize("dtype", sorted(dtypes.FLOATS, key=str), ids=dtypes.name)
def test_a_nan_keeps_its_sign(dtype):
    if dtype == torch.float16 and on_a_gpu():
        pytest.skip("a GPU may drop it as it widens a half, as NVIDIA's do in PyTorch too")
    x = torch.tensor([math.nan, math.nan], dtype=dtype)
    x.view(torch.uint8)[-1] |= 0x80
    signs, ones = run([("signbit", [x], {}), ("copysign", [torch.ones_like(x), x], {})])
    assert (signs.tolist(), ones.tolist()) == ([False, True], [1, -1])


def test_whole_quotients_are_exact():
    divisors = torch.arange(1.0, 400)
    multiples = divisors * torch.arange(-150.0, 150)[:, None]
    (found,) = run([("div", [multiples, divisors], {})])
    assert torch.equal(found, multiples / divisors)


def castable(source, target):
    """C leaves a float outside an integer's range undefined, and so does PyTorch."""
    values = special(source)
    if source.is_floating_point and target in dtypes.INTEGERS:
        ends = torch.iinfo(target)
        values = values[(values.double() > ends.min - 1.0) & (values.double() < float(ends.max))]
    return values.repeat(3, 1)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("source", DTYPES, ids=dtypes.name)
def test_casts_between_all_dtypes(source, storage):
    calls = [
        (op, [castable(source, target)], {"dtype": target})
        for op in ("_to_dim_order_copy", "_to_copy")
        for target in DTYPES
    ]
    for (_, (x,), how), found in zip(calls, run(calls, storage=storage), strict=True):
        torch.testing.assert_close(found, x.to(**how), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_narrow_dtypes_behave_on_a_device_that_lacks_them():
    calls = [
        ("_to_copy", [castable(source, target)], {"dtype": target})
        for source in (torch.float32, torch.int32)
        for target in (torch.float16, torch.int8, torch.uint8, torch.bool)
    ]
    results = run(calls, limits=lab.Limits(without={"fp16", "int8", "int64"}))
    for (_, (x,), how), found in zip(calls, results, strict=True):
        torch.testing.assert_close(found, x.to(**how), rtol=0, atol=0, equal_nan=True)


def test_int64_is_refused_with_a_reason_where_the_device_lacks_it():
    graph = lab.Graph()
    wide = graph.op("_to_copy", graph.input("x", (1,), torch.int32), dtype=torch.int64)
    graph.output(graph.op("add", wide, 1))
    limits, x = lab.Limits(without={"int64"}), torch.tensor([2**31 - 1], dtype=torch.int32)
    with pytest.raises(lab.LabError, match=r"int64, which the device lacks"):
        on_vulkan(graph, limits=limits)
    with pytest.warns(lab.FallbackWarning), lab.compile(graph, limits=limits) as program:
        assert program(x).item() == 2**31
    with on_vulkan(graph) as program:
        assert program(x).item() == 2**31


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: x.half().float() - x, torch.float32),
        (lambda x: (x * x).isinf(), torch.float16),
        (lambda x: (x * x).nan_to_num(), torch.float16),
        (lambda x: (x * 3).floor().float(), torch.float16),
        (lambda x: x == 0.3, torch.float16),
        (lambda x: (x * x + 100) // 3, torch.int8),
        (lambda x: (x - 5) > 9, torch.uint8),
        (lambda x: (x + x).int() * 2, torch.bool),
        (lambda x: torch.where(x > 1, torch.full_like(x, 7), x) + 0.5, torch.int64),
    ],
)
def test_a_fused_chain_rounds_and_wraps_as_its_steps_would(function, dtype):
    x = special(dtype)
    with on_vulkan(lab.trace(function, (x,))) as program:
        assert len(program.dispatches) == 1
        assert agrees(program(x), function(x)).all()


@pytest.mark.slow
def test_operands_of_different_dtypes_are_promoted():
    calls = [
        (REGISTRY[name], [special(first)[:, None], special(second)], {})
        for first, second in itertools.combinations(DTYPES, 2)
        if torch.promote_types(first, second) in dtypes.ALL
        for name in ("aten.maximum.default", "aten.lt.Tensor")
    ]
    x = special(torch.float16)
    calls.append((REGISTRY["aten.eq.Tensor"], [x, torch.tensor(0.3)], {}))
    assert "\n".join(disagreements(calls)) == ""


def test_dims_and_scalars_serve_as_numbers():
    graph, length = lab.Graph(), lab.Dim("S", max=9)
    x, position = graph.input("x", (length, 3)), graph.scalar("position")
    scaled = graph.op("div", graph.op("add", x, position), length)
    graph.output(graph.op("clamp", scaled, None, position), graph.op("full", [length], position))
    with on_vulkan(graph) as program:
        for rows, at in [(9, 2), (1, -4), (5, 0)]:
            given = torch.randn(rows, 3)
            expected = ((given + at) / rows).clamp(max=at), torch.full([rows], at)
            assert_close(program(given, at), expected)


@pytest.mark.parametrize("storage", STORAGES)
def test_an_integer_divided_by_zero_raises(storage):
    x, y = torch.tensor([-7, 8, 9], dtype=torch.int32), torch.tensor([2, -3, 1], dtype=torch.int32)
    with on_vulkan(lab.trace(lambda x, y: (x // y, x % y), (x, y)), storage=storage) as program:
        with pytest.raises(lab.LabError, match="an integer is divided by zero"):
            program(x, y - 1)
        assert_close(program(x, y), (x // y, x % y))  # the zeros in a texel's padding do not count


LOWEST = torch.finfo(torch.float32).min
MASKINGS = {
    "masked_fill": lambda x, keep: x.masked_fill(~keep, -1e9),
    "where": lambda x, keep: x + torch.where(keep, 0.0, LOWEST)[None],
    "full": lambda x, keep: x + torch.full_like(x, LOWEST) * ~keep,
    "product": lambda x, keep: x + (1 - keep.float()) * LOWEST,
    "nan_to_num": lambda x, keep: x.masked_fill(~keep, -math.inf).nan_to_num(),
}


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("masking", MASKINGS)
def test_a_mask_beyond_the_range_of_a_half_gives_no_nan(masking, fuse):
    def weights(x, keep):
        return MASKINGS[masking](x, keep).softmax(-1)

    # The first row is masked whole, as a padding token's is.
    inputs = torch.randn(3, 5), torch.ones(3, 5, dtype=torch.bool).tril(-1)
    with on_vulkan(lab.trace(weights, inputs), precision="fp16", fuse=fuse) as program:
        assert_close(program(*inputs), weights(*inputs), 5e-3)


def test_rounding_to_half_is_exact_at_and_beside_every_tie():
    halves = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).float()
    ties = (halves + torch.cat([halves[1:], torch.tensor([65536.0])])) / 2
    x = torch.cat([halves, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    x = torch.cat([x, -x, special(torch.float32), torch.tensor([3e38, -3e38])])
    with on_vulkan(lab.trace(lambda x: x.half().float(), (x,))) as program:
        assert len(program.dispatches) == 1
        torch.testing.assert_close(program(x), x.half().float(), rtol=0, atol=0, equal_nan=True)
