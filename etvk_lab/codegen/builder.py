"""What an op uses to say how it runs: dispatches, scratch tensors and checks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from ..base import sizes
from ..base.capabilities import Capabilities
from ..base.errors import LabError
from ..base.options import Layout, Options
from ..base.sizes import Condition, Size
from . import mirrors, source, surplus
from .accessors import Binding
from .dispatch import CONVERSION, Dispatch, ElementRange, Validator, holds
from .formats import choose_format, padding_multiples, stored_dtype
from .host import strided_view
from .templates import Replacements
from .views import Index, IndexMap, Tensor, View, indices, lanes

Views = Mapping[str, View | None]
ELEMENTWISE_THREADS = 256
PATCH_ROWS = 8
_DRIVER_SHARED_BYTES = 8192  # what a driver keeps for itself, in a shader with workgroup matrices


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
        self._mirrors: dict[Tensor, Tensor] = {}
        self._writers: dict[Tensor, list[Dispatch]] = {}
        self.node = self.op = ""
        self.tuned: Mapping[str, Any] | None = None
        """The constants that tuning chose for this node's op on this device, if any."""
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
        role: str,
        layout: Layout = Layout(),
        exact: bool = False,
        note: str = "",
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
        self._mirrors.pop(tensor, None)

    def aligned(self, view: View, multiple: int) -> View:
        """The view, or a copy, as one buffer with adjacent columns and aligned rows."""
        if has_aligned_rows(view, multiple):
            return view
        mirrored = self._mirrored(view, multiple) if view.format.is_texture else None
        return mirrored or self.converted(view, Layout("buffer", "width", {-1: multiple}))

    def as_matrices(self, view: View) -> View:
        """`aligned` for workgroup matrices, whose rows, along axis 1, must also not overlap."""
        aligned = self.aligned(view, 8)
        assert aligned.strided
        apart = aligned.shape[1] == 1 or sizes.decided(aligned.strided[1][1] >= view.shape[-1])
        return aligned if apart else self.converted(view, Layout("buffer", "width", {-1: 8}))

    def fits_matrices(self, *shapes: Sequence[Size]) -> bool:
        """Workgroup matrices go straight to memory, so each tensor must be one binding."""
        padded = (sizes.product((*shape[:-1], sizes.round_up(shape[-1], 8))) for shape in shapes)
        fits = 4 * max(map(sizes.largest, padded)) <= self.device.max_buffer_bytes
        return self.device.cooperative_matrix2 and fits

    def in_rows(self, constant: View) -> View:
        """A constant, or a copy in the same storage, whose rows can be read in whole vectors."""
        form = constant.format
        if not form.is_texture:
            return self.aligned(constant, 8 if form.stored == torch.float16 else 4)
        if lanes(form, constant.shape, constant.address) == "texel":
            return constant
        return self.converted(constant, Layout("texture", "width"))

    def _mirrored(self, view: View, multiple: int) -> View | None:
        """A view of a texture, over its mirror, if it can have one with aligned rows."""
        texture, form = view.tensor, view.format
        mirror = self._mirrors.get(texture)
        if mirror is None:
            # What the host wrote, or an earlier call, would be missing from a mirror.
            writers = self._writers.get(texture, [])
            if len(writers) != 1 or texture.persistent or texture in self.overwritten:
                return None
            layout = Layout("buffer", form.packing, {form.packed_axis: multiple})
            how = ("scratch", layout, form.stored == torch.float32, mirrors.NOTE)
            mirror = self.tensor(f"{texture.name}.mirror", form.shape, form.dtype, *how)
        moved = view.moved_to(mirror)
        if not has_aligned_rows(moved, multiple):
            return None
        if texture not in self._mirrors and not mirrors.add_mirror(writers[0], texture, mirror):
            return None
        self._mirrors[texture] = mirror
        return moved

    @contextlib.contextmanager
    def aligned_output(self, view: View, multiple: int) -> Iterator[View]:
        """`aligned` for a view that a kernel writes whole."""
        if has_aligned_rows(view, multiple):
            yield view
            return
        layout = Layout("buffer", "width", {-1: multiple})
        exact = view.format.stored == torch.float32
        target = self.scratch("result", view.shape, view.dtype, layout=layout, exact=exact)
        yield target
        self.convert(view, target)

    def matrix_output(self, view: View, rows: int, columns: int) -> AbstractContextManager[View]:
        """`aligned_output` for a kernel that stores tiles with include/matrix_texels.glsl."""
        form, needed = view.format, 2 * rows * (columns + 8) + _DRIVER_SHARED_BYTES
        in_texels = form.is_texture and lanes(form, view.shape, view.address) == "texel"
        if in_texels and form.stored == torch.float16 and needed <= self.device.max_shared_bytes:
            return contextlib.nullcontext(view)
        return self.aligned_output(view, 8)

    # Dispatches

    def dispatch(
        self,
        shader: str,
        reads: Views,
        writes: Views,
        groups: Sequence[Size],
        threads: Sequence[int],
        *,
        kernel: str | None = None,
        shader_name: str | None = None,
        flops: Size = 0,
        bytes_moved: Size | None = None,
        note: str = "",
        fault: str = "an index is out of range",
        body: str | None = None,
        checked: bool = False,
        validate: Validator | None = None,
        **constants: Any,
    ) -> None:
        """Run `shaders/<shader>.glsl`, or a user's `body`.

        The template sees each view and constant by name; UPPERCASE constants are also `#define`d.
        `kernel` replaces its whole name in tables, and `shader_name` the part after the op's.
        A launch that depends on a scalar is made at its largest, so shaders check their bounds.
        """
        views = {name: view for name, view in {**reads, **writes}.items() if view is not None}
        constants |= {name: None for name in {**reads, **writes} if name not in views}
        groups = (*map(sizes.simplify, groups), 1, 1)[:3]
        if 0 in groups:
            return
        threads = (*threads, 1, 1)[:3]
        limits = self.device.max_workgroup_count
        flattened = any(
            sizes.largest(count) > most for count, most in zip(groups, limits, strict=True)
        )

        sampled = validate is None  # a user's shader keeps storage images, which it may name

        def shader_key() -> source.ShaderKey:
            return source.ShaderKey(
                shader,
                tuple(
                    Binding.of(name, view, name in writes, sampled) for name, view in views.items()
                ),
                tuple((name, type(value), _simplified(value)) for name, value in constants.items()),
                threads,
                groups if flattened else None,
                self.device,
                self._symbols,
                body,
                checked,
                self.replacements,
            )

        if bytes_moved is None:
            bytes_moved = sum(map(_bytes_touched, views.values()))
        # A texture that the body cannot write in whole texels is written through a buffer.
        twins: dict[Tensor, Tensor] = {}
        if any(view.format.is_texture for view in views.values()):
            for name in source.unserved_bindings(shader_key()):
                views[name] = self._through_buffer(views[name], name in writes, twins)
        final, moved = shader_key(), set[str]()
        while crowded := surplus.crowding(source.assemble(final).descriptors, self.device):
            unmoved = (binding for binding in final.bindings if binding.name not in moved)
            name = surplus.operand_to_move(crowded, unmoved, source.render_body(final))
            moved.add(name)
            views[name] = self._in_other_storage(views[name])
            final = shader_key()
        if shader_name is None:
            shader_name = kernel or shader
            kernel = kernel or (shader if self.op in shader else None)
        self.add(
            Dispatch(
                self.node,
                kernel or f"{self.op}:{shader_name}",
                shader_name,
                source.assemble(final),
                final.bindings,
                tuple(view.tensor for view in views.values()),
                groups,
                threads,
                flattened,
                flops,
                bytes_moved,
                note,
                fault,
                robust=checked,
                validate=validate,
                key=final,
            )
        )
        for tensor in self.dispatches[-1].written:
            if original := next((t for t, twin in twins.items() if twin is tensor), None):
                self.convert(original.view(), tensor.view())

    def add(self, dispatch: Dispatch) -> None:
        self.dispatches.append(dispatch)
        for tensor in dispatch.written:
            self.forget_conversions(tensor)
            self._writers.setdefault(tensor, []).append(dispatch)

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
        self, out: View, statement: str, operands: Mapping[str, View], **how: Any
    ) -> None:
        """Run GLSL that sets `result` from the named operands, which broadcast to `out`."""
        operands = {name: view.broadcast(*out.shape) for name, view in operands.items()}
        down = _transposed_axis(out, operands.values())
        arrange = _texel_order(out, down)
        if down is not None:  # a patch then reads along its columns, and writes along its rows
            how["patch"] = PATCH_ROWS
        elif all(view.strided for view in (out, *operands.values())):
            flat = [arrange(view).reshape(1, out.numel) for view in (out, *operands.values())]
            if all(view.strided for view in flat):  # then ragged rows can still move as vectors
                out, operands = flat[0], dict(zip(operands, flat[1:], strict=True))
                arrange = View.rows
        reads = {name: arrange(view) for name, view in operands.items()}
        how.setdefault("flops", out.numel)
        self.each_texel("pointwise", reads, arrange(out), statement=statement, **how)

    def map(
        self, shader: str, out: View, reads: Views, shape: Sequence[Size] | None = None, **how: Any
    ) -> None:
        """Run a shader that gives `element(i0, ...)` of `out`, seen as `shape`, in any layout."""
        seen = tuple(map(sizes.simplify, out.shape if shape is None else shape))
        arrange = _texel_order(out)
        index = arrange(IndexMap(seen, indices(seen)).reshape(*out.shape)).address
        self.each_texel(shader, reads, arrange(out), element_index=index, **how)

    def each_texel(
        self,
        shader: str,
        reads: Views,
        out: View,
        threads: int | None = None,
        patch: int = 1,
        **how: Any,
    ) -> None:
        """Run a shader with a thread for each texel of a matrix: see include/own_texel.glsl."""
        rows, columns = out.shape
        threads = threads or min(ELEMENTWISE_THREADS, self.device.max_threads)
        # A texture's neighbours in memory form a patch, so a workgroup covers several rows.
        patch = max(patch, PATCH_ROWS if out.format.is_texture else 1)
        patch = patch if sizes.largest(rows) >= patch else 1
        texels = sizes.round_up(rows, patch) * sizes.divide_up(columns, 4)
        how |= {"OUT_ROWS": rows, "OUT_COLUMNS": columns, "PATCH_ROWS": patch}
        self.dispatch(
            shader, reads, {"out": out}, [sizes.divide_up(texels, threads)], [threads], **how
        )

    def copy(self, out: View, view: View, **how: Any) -> None:
        self.pointwise(out, "result = x;", {"x": view}, flops=0, **how)

    def convert(self, out: View, view: View) -> None:
        """A copy that exists only to change layout."""
        ends = (f"{v.format.packing} {v.format.storage}" for v in (view, out))
        self.copy(out, view, shader_name=CONVERSION, note="{} to {}".format(*ends))


def _simplified(value: object) -> Any:
    return sizes.simplify(value) if sizes.symbols_in(value) else value


def _packed_axis(view: View) -> int | None:
    """The view's axis along which neighbours share a texel, or are adjacent in a buffer."""
    if view.format.is_texture:
        packed = sizes.symbols_in(view.address[view.format.packed_axis])
        index = indices(view.shape)
        axes = [axis for axis, i in enumerate(index) if isinstance(i, Index) and i in packed]
    else:
        strides = view.strided[1] if view.strided else ()
        axes = [axis for axis, stride in enumerate(strides) if stride == 1]
    return axes[-1] if axes else None


def _transposed_axis(out: View, operands: Iterable[View]) -> int | None:
    """The packed axis of an operand that is read across its packing, if there is one."""
    along = _packed_axis(out)
    if along is None:
        return None
    column = sizes.symbols_in(indices(out.shape)[along])
    varying = (view for view in operands if column & sizes.symbols_in(*view.address))
    return next((axis for axis in map(_packed_axis, varying) if axis not in (None, along)), None)


def _texel_order(out: View, down: int | None = None) -> Callable[[Any], Any]:
    """Rearranges views of `out`'s shape as matrices whose rows run along its packed dim.

    Successive rows step along the axis `down`.
    """
    along = _packed_axis(out)
    if along is None and (out.format.is_texture or not out.rank):
        return lambda view: view.reshape(out.numel, 1)
    last = [axis for axis in (down, out.rank - 1 if along is None else along) if axis is not None]
    order = [*(axis for axis in range(out.rank) if axis not in last), *last]
    return lambda view: view.permute(*order).rows()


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
