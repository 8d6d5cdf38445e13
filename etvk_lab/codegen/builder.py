"""What an op uses to say how it runs: dispatches, scratch tensors and checks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from ..base import sizes
from ..base.capabilities import Capabilities
from ..base.errors import LabError
from ..base.options import Layout, Options
from ..base.sizes import Condition, Size
from . import surplus
from .bodies import ShaderBody, shader_file
from .dispatch import CONVERSION, Dispatch, ElementRange, Report, Views, holds
from .formats import choose_format, padding_multiples, stored_dtype
from .host import strided_view
from .source import Frame
from .templates import Replacements
from .thread_order import each_broadcast
from .views import Role, Tensor, View, indices


class Builder:
    """Collects the dispatches of one specialization of a graph.

    A specialization serves all the dims at which each `when` gives the answer that it gave here.
    """

    def __init__(
        self,
        device: Capabilities,
        options: Options,
        symbols: Sequence[sizes.Bounded],
        dims: Mapping[str, int],
        persistent: dict[Hashable, Tensor],
    ) -> None:
        self.device, self.options = device, options
        self._symbols, self._dims, self._persistent = tuple(symbols), dims, persistent
        self._conversions: dict[Tensor, dict[Hashable, View]] = {}
        self.mirrors: dict[Tensor, Tensor] = {}
        """The buffer that holds a copy of a texture: see mirrors.py."""
        self.writers: dict[Tensor, list[Dispatch]] = {}
        self.node = self.op = ""
        self.free_layout = False
        """Whether the node may return its result in a layout of its own, at no cost in copies."""
        self.replacements: Replacements = ()
        """The files of `shaders=`."""
        self.dispatches: list[Dispatch] = []
        self.ranges: list[ElementRange] = []
        self.overwritten: set[Tensor] = set()
        """Tensors that some node writes in place."""
        self.guards: dict[Condition, bool] = {}

    def when(self, condition: Condition) -> bool:
        """Choose a kernel by size. Sizes with the other answer get another specialization."""
        answer = sizes.decided(condition)
        if answer is None:
            answer = self.guards[condition] = holds(condition, self._dims)
        return answer

    def require_range(self, view: View, low: Size, high: Size, message: str) -> None:
        """Refuse early if `view` is an input or a constant with an element outside [low, high).

        Indices that are computed on the GPU are the shader's to check, with `fault()`.
        """
        tensor = view.tensor
        if tensor.role not in ("input", "weight") or tensor in self.overwritten:
            return
        whole = view.numel == sizes.product(view.format.shape)
        if not whole or view.reshape(*view.format.shape) != tensor.view():
            return
        limit = ElementRange(self.node, message, view.tensor, low, high)
        if view.tensor.data and not sizes.symbols_in(low, high):
            if problem := limit.problem(view.tensor.data(), {}):
                raise LabError(problem)
        else:
            self.ranges.append(limit)

    # Tensors

    def tensor(
        self,
        name: str,
        shape: Sequence[Size],
        dtype: torch.dtype,
        role: Role,
        layout: Layout = Layout(),
        exact: bool = False,
        note: str = "",
        dimensions: Literal[2, 3] = 3,
    ) -> Tensor:
        """`exact` keeps fp32 under `precision="fp16"`."""
        shape = tuple(map(sizes.simplify, shape))
        form, reason = choose_format(
            shape,
            dtype,
            stored_dtype(dtype, self.device, self.options.precision == "fp16" and not exact),
            layout.storage,
            "width" if layout.packing == "auto" else layout.packing,
            padding_multiples(shape, layout.pad),
            self.device,
            dimensions,
        )
        return Tensor(name, form, role, "; ".join(filter(None, (note, reason))))

    def scratch(self, name: str, shape: Sequence[Size], dtype: torch.dtype, **how: Any) -> View:
        """A tensor that lives only within this node. `how` goes to `tensor`."""
        return self.tensor(f"{self.node}.{name}", shape, dtype, "scratch", **how).view()

    def persistent(self, key: Hashable, make: Callable[[], Tensor]) -> View:
        """A weight or a state, made once and shared by all specializations."""
        if key not in self._persistent:
            self._persistent[key] = make()
        return self._persistent[key].view()

    def prepack(
        self,
        name: str,
        sources: Sequence[View],
        shape: Sequence[int],
        dtype: torch.dtype,
        pack: Callable[..., torch.Tensor],
        layout: Layout = Layout(),
        exact: bool = False,
        note: str = "",
    ) -> View:
        """A weight that the host derives once from constants. Those stay on the host if unused."""
        if layout.storage == "auto":
            texture = sources[0].format.is_texture
            layout = replace(layout, storage="texture" if texture else self.options.weight_storage)

        def make() -> Tensor:
            whole_name = f"{sources[0].tensor.name}.{name}"
            tensor = self.tensor(whole_name, shape, dtype, "weight", layout, exact, note)
            tensor.data = lambda: pack(*map(constant_data, sources))
            return tensor

        return self.persistent((name, *sources), make)

    def converted(self, view: View, layout: Layout, dtype: torch.dtype | None = None) -> View:
        """A copy in another layout, shared until the source is next written."""
        dtype = dtype or view.dtype
        exact = view.format.stored == torch.float32
        if is_constant(view):
            name = (
                f"{layout.packing}_{layout.storage}{''.join(f'_{m}' for m in layout.pad.values())}"
            )
            refused = view.format.is_texture and layout.storage == "buffer"
            note = "a buffer, because its kernel cannot read it from a texture" if refused else ""
            return self.prepack(name, [view], view.shape, dtype, lambda x: x, layout, exact, note)
        known = self._conversions.setdefault(view.tensor, {})
        key = (view, layout, tuple(layout.pad.items()), dtype)
        if key not in known:
            name = f"{view.tensor.name}.for_{self.node}"
            copy = self.tensor(name, view.shape, dtype, "scratch", layout, exact, "a conversion")
            self.convert(copy.view(), view)
            known[key] = copy.view()
        return known[key]

    def forget_conversions(self, tensor: Tensor) -> None:
        self._conversions.pop(tensor, None)
        self.mirrors.pop(tensor, None)

    # Dispatches

    def dispatch(
        self,
        body: ShaderBody,
        reads: Views,
        writes: Views,
        groups: Sequence[Size],
        threads: Sequence[int],
        report: Report = Report(),
    ) -> None:
        """Launch `groups` workgroups of `threads`. The body knows each view by its name.

        A launch that depends on a scalar is made at its largest, so shaders check their bounds.
        """
        given = {**reads, **writes}
        views = {name: view for name, view in given.items() if view is not None}
        groups = (*map(sizes.simplify, groups), 1, 1)[:3]
        if 0 in groups:
            return
        launch = zip(groups, self.device.max_workgroup_count, strict=True)
        flattened = any(sizes.largest(count) > most for count, most in launch)

        def framing() -> Frame:
            return Frame(
                tuple(body.bind(name, view, name in writes) for name, view in views.items()),
                (*threads, 1, 1)[:3],
                self.device,
                absent=tuple(name for name in given if name not in views),
                flattened_groups=groups if flattened else None,
                symbols=self._symbols,
                replacements=self.replacements,
            )

        bytes_moved = report.bytes_moved
        if bytes_moved is None:
            bytes_moved = sum(map(_bytes_touched, views.values()))
        # A texture that the body cannot write in whole texels is written through a buffer.
        twins: dict[Tensor, Tensor] = {}
        if any(view.format.is_texture for view in views.values()):
            for name in body.unserved(framing()):
                views[name] = self._through_buffer(views[name], name in writes, twins)
        frame, moved = framing(), set[str]()
        while crowded := surplus.crowding(
            (shader := body.assemble(frame)).descriptors, self.device
        ):
            unmoved = (binding for binding in body.movable(frame) if binding.name not in moved)
            name = surplus.operand_to_move(crowded, unmoved)
            moved.add(name)
            views[name] = self._in_other_storage(views[name])
            frame = framing()
        shader_name = report.shader_name or report.kernel or body.name
        says_op = report.shader_name is None and self.op in body.name
        dispatch = Dispatch(
            self.node,
            report.kernel or (body.name if says_op else f"{self.op}:{shader_name}"),
            shader_name,
            body,
            frame,
            shader,
            tuple(view.tensor for view in views.values()),
            groups,
            report.flops,
            bytes_moved,
            report.note,
            report.fault,
        )
        self.dispatches.append(dispatch)
        for tensor in dispatch.written:
            self.forget_conversions(tensor)
            self.writers.setdefault(tensor, []).append(dispatch)
        for tensor in dispatch.written:
            if original := next((t for t, twin in twins.items() if twin is tensor), None):
                self.convert(original.view(), tensor.view())

    def _through_buffer(self, view: View, written: bool, twins: dict[Tensor, Tensor]) -> View:
        tensor, form = view.tensor, view.format
        if tensor.role == "weight":
            return self._in_other_storage(view)
        if tensor not in twins:
            exact = form.stored == torch.float32
            name = f"{tensor.name}.as_buffer"
            twins[tensor] = self.tensor(name, form.shape, form.dtype, "scratch", exact=exact)
            if not written or view.numel != sizes.product(form.shape):
                self.convert(twins[tensor].view(), tensor.view())
        return view.moved_to(twins[tensor])

    def _in_other_storage(self, view: View) -> View:
        if view.format.is_texture:
            return view.moved_to(self.converted(view.tensor.view(), Layout("buffer")).tensor)
        whole = surplus.folded(view, self.device.max_texture_extent)
        return surplus.unfolded(view, self.converted(whole, Layout("texture")))

    def pointwise(
        self, out: View, statement: str, operands: Mapping[str, View], report: Report | None = None
    ) -> None:
        """Run GLSL that sets `result` from the named operands, which broadcast to `out`."""
        body = shader_file("pointwise", statement=statement)
        each_broadcast(self, body, operands, out, report or Report(flops=out.numel))

    def copy(self, out: View, view: View, report: Report = Report()) -> None:
        self.pointwise(out, "result = x;", {"x": view}, report)

    def convert(self, out: View, view: View) -> None:
        """A copy that exists only to change layout."""
        ends = (f"{v.format.packing} {v.format.storage}" for v in (view, out))
        self.copy(out, view, Report(shader_name=CONVERSION, note="{} to {}".format(*ends)))


def _bytes_touched(view: View) -> Size:
    used = sizes.symbols_in(*view.address)
    spanned = (size for size, i in zip(view.shape, indices(view.shape), strict=True) if i in used)
    count = sizes.minimum(sizes.product(spanned), sizes.product(view.format.shape))
    return count * view.format.stored.itemsize


def is_constant(view: View | None) -> bool:
    """Whether the host knows the view's elements at compile time."""
    if view is None or view.tensor.role != "weight":
        return False
    strided = view.in_buffer().strided
    return strided is not None and not sizes.symbols_in(*view.shape, strided[0], *strided[1])


def constant_data(view: View) -> torch.Tensor:
    if view.tensor.data is None or not is_constant(view):
        raise LabError(f"{view.tensor.name!r} must be a constant. Declare it with g.constant.")
    return strided_view(view, view.tensor.data())


def has_aligned_rows(view: View, multiple: int) -> bool:
    if not view.strided or view.format.page_elements:
        return False
    offset, (*outer, last) = view.strided
    adjacent = last == 1 or view.shape[-1] == 1
    forwards = all(sizes.largest(step) >= 0 for step in outer)
    return (
        adjacent and forwards and all(sizes.divisible(step, multiple) for step in (offset, *outer))
    )
