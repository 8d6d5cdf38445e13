"""The second half of compiling: give each value a layout, and each node its dispatches."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from ..base import dtypes, sizes
from ..base.errors import DoesNotFit, LabError
from ..base.options import INT8_PACKINGS, PACKINGS, STORAGES, Int8Packing, Layout, Packing, Storage
from ..base.sizes import Condition
from ..codegen.builder import Builder, has_aligned_rows
from ..codegen.dispatch import Dispatch, ElementRange, holds
from ..codegen.formats import padding_multiples
from ..codegen.host import can_gather
from ..codegen.views import Role, Tensor, View, lanes
from ..graph.nodes import Node, Value, map_arguments, with_sizes
from ..ops.formulas import CHAIN
from ..ops.norms import LAYER_NORM
from ..ops.rearranging import ROLL
from ..ops.rms_norm import RMS_NORM
from ..ops.scalars import on_host
from .images import images
from .partition import Partition, pinned
from .rules.concatenation import concatenated_parts
from .rules.static_int8 import int8_images


@dataclass(eq=False)
class Segment:
    """One submission: uploads, dispatches, downloads. Then `cpu_nodes` run on the host."""

    uploads: dict[Value, View] = field(default_factory=dict)
    dispatches: list[Dispatch] = field(default_factory=list)
    downloads: dict[Value, View] = field(default_factory=dict)
    cpu_nodes: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class Plan:
    """How the graph runs at all the dims for which the guards hold."""

    segments: list[Segment]
    views: dict[Value, View]
    guards: dict[Condition, bool]
    ranges: list[ElementRange]
    results: dict[tuple[str, Value], tuple[View, Dispatch | None]]
    """By node name and written value: where it lies, and the dispatch that completes it."""

    @property
    def dispatches(self) -> list[Dispatch]:
        return [dispatch for segment in self.segments for dispatch in segment.dispatches]

    def serves(self, dims: Mapping[str, int]) -> bool:
        return all(holds(condition, dims) == answer for condition, answer in self.guards.items())


def lower(
    partition: Partition, dims: Mapping[str, int], persistent: dict[Hashable, Tensor]
) -> Plan:
    """`persistent` gathers the weights and state, which all of a program's plans share."""
    return _Lowering(partition, dims, persistent).plan()


def fits_device(value: Value, partition: Partition) -> bool:
    return value.dtype in dtypes.ALL and (partition.device.int64 or value.dtype != torch.int64)


class _Lowering:
    def __init__(
        self, partition: Partition, dims: Mapping[str, int], persistent: dict[Hashable, Tensor]
    ) -> None:
        self.partition, self.graph, self.options = partition, partition.graph, partition.options
        self.build = Builder(
            partition.device, self.options, list(self.graph.symbols.values()), dims, persistent
        )
        self.build.replacements = partition.replacements
        self.pinned = pinned(self.graph, self.options)
        self.images, self.int8_images = images(self.graph.nodes), int8_images(self.graph.nodes)
        self.parts = concatenated_parts(self.graph)
        self.places: dict[Value, View] = {}
        self.segments = [Segment()]
        self.views: dict[Value, View] = {}
        self.results: dict[tuple[str, Value], tuple[View, Dispatch | None]] = {}
        self.last_write: dict[Tensor, Dispatch] = {}
        self.on_gpu_only = {state for state in self.graph.states if fits_device(state, partition)}
        self.writers: dict[Value, list[Node]] = {}
        for node in self.graph.nodes:
            for value in node.mutated:
                self.writers.setdefault(value, []).append(node)
        self.readers: dict[Value, list[Node]] = {}
        for node in self.graph.nodes:
            for value in node.inputs:
                self.readers.setdefault(value, []).append(node)
        self.read = {*self.graph.outputs, *self.readers}

    def plan(self) -> Plan:
        for node in self.graph.nodes:
            try:
                if node in self.partition.unsupported:
                    self._on_cpu(node)
                elif node.op.lower is not on_host:
                    self._on_gpu(node)
            except LabError as error:
                raise type(error)(f"{node.name}: {error}") from error
        for value in (*self.graph.outputs, *(v for v in self.graph.inputs if v in self.writers)):
            self._bring_to_host(value)
        return Plan(self.segments, self.views, self.build.guards, self.build.ranges, self.results)

    @property
    def segment(self) -> Segment:
        """The segment that takes more GPU work."""
        if self.segments[-1].cpu_nodes:
            self.segments.append(Segment())
        return self.segments[-1]

    # Layouts

    def _layout(self, value: Value) -> Layout:
        options = self.options
        storage, pad = options.storage, dict(options.pad)
        packing: Packing | Int8Packing | Literal["auto"] = options.packing
        if storage == "exported":
            tagged = self.graph.exported.get(value.name, Layout())
            storage, packing = tagged.storage, tagged.packing if packing == "auto" else packing
        tagged_constant = options.storage == "exported" and value.name in self.graph.exported
        if value.kind == "constant" and not tagged_constant:
            storage, packing = options.weight_storage, "width"
        if own := options.layouts.get(value.name):
            storage = storage if own.storage == "auto" else own.storage
            packing = packing if own.packing == "auto" else own.packing
            pad |= own.pad
        if packing == "auto" and value in self.int8_images:
            packing = "channels"  # then a word holds four of the bytes that a convolution sums
        stays_on_device = storage == "texture" or value not in self.graph.outputs
        if packing == "auto" and value in self.images and stays_on_device and not own:
            packing = self.images[value]  # then a convolution reads and writes rows of channels
        packing = INT8_PACKINGS.get(packing, packing)
        # Buffers are the faster on desktop GPUs, and have the fewest limits.
        return Layout(
            "buffer" if storage == "auto" else storage,
            "width" if packing == "auto" else packing,
            pad,
        )

    def _tensor(self, value: Value, role: Role) -> Tensor:
        layout, note = self._layout(value), ""
        for writer in self.writers.get(value, ()):
            # What is written in place cannot be converted on the way.
            features = writer.op.features
            accepted = _nearest(layout, features.input_storage, features.input_packing)
            if accepted != layout:
                layout, note = (
                    accepted,
                    f"{accepted.packing}-packed, as {writer.name} writes it in place",
                )
        if exact := value in self.partition.wide:
            note = "kept as float32: halves would change the values that it follows from"
        tensor = self.build.tensor(value.name, value.shape, value.dtype, role, layout, exact, note)
        if value in self.writers:
            self.build.overwritten.add(tensor)
        if tensor.persistent and value.data is not None:
            tensor.data = lambda: value.data  # type: ignore[return-value,assignment]
        return tensor

    def _place(self, value: Value) -> View:
        """Where a node's result is to be written."""
        if value not in self.places:
            within = self._in_concatenation(value) if value in self.parts else None
            self.places[value] = within or self._tensor(value, "activation").view()
        return self.places[value]

    def _in_concatenation(self, value: Value) -> View | None:
        """The slice of a later result that the value is to become, if that can serve as it is."""
        whole, dim, start = self.parts[value]
        layout, wide = self._layout(value), self.partition.wide
        alike = layout == self._layout(whole) and (value in wide) == (whole in wide)
        free = self._has_no_set_layout(value) and self._has_no_set_layout(whole)
        if not (alike and free) or layout.pad or layout.storage != "buffer":
            return None
        view = self._place(whole).narrow(dim, start, value.shape[dim])
        return view if _has_whole_vectors(view) else None

    def _view(self, value: Value) -> View:
        if value not in self.views:
            if value.kind in ("constant", "state"):
                role: Role = "weight" if value.kind == "constant" else "state"
                self.views[value] = self.build.persistent(value, lambda: self._tensor(value, role))
            else:
                role = "input" if value.kind == "input" else "activation"
                self.views[value] = self.segment.uploads[value] = self._tensor(value, role).view()
        return self.views[value]

    # Nodes

    def _bring_to_host(self, value: Value) -> None:
        if value in self.on_gpu_only:
            self.segment.downloads[value] = self._view(value)
            self.on_gpu_only.remove(value)

    def _on_cpu(self, node: Node) -> None:
        for value in node.inputs:
            self._bring_to_host(value)
        self.segments[-1].cpu_nodes.append(node)
        for value in node.mutated:
            if value in self.views:
                self.segment.uploads[value] = self.views[value]
                self.build.forget_conversions(self.views[value].tensor)

    def _on_gpu(self, node: Node) -> None:
        build, features = self.build, node.op.features
        build.node, build.op = node.name, node.label
        build.free_layout = not self.options.pad and all(
            self._has_no_set_layout(value) and value not in self.graph.outputs
            for value in node.outputs
        )
        first = len(build.dispatches)

        def operand(argument: object) -> Any:
            if not isinstance(argument, Value):
                return argument
            view = self._view(argument)
            if argument.kind == "constant" and features.supports_prepacking:
                return view
            layout = _needed(view, features.input_storage, features.input_packing, self.options.pad)
            if layout and argument in node.mutated:  # the write would go to a copy
                raise DoesNotFit(
                    f"it writes a {layout.storage} in place, and {argument.name!r} cannot be one."
                )
            return view if layout is None else build.converted(view, layout)

        arguments = node.op.gather(map_arguments(operand, with_sizes(node.arguments)))
        finals: dict[Value, View] = {}
        targets: list[View | None] = []
        for position, value in enumerate(node.outputs):
            if position in node.op.optional_outputs and value not in self.read:
                targets.append(None)
                continue
            final = finals[value] = self._place(value)
            layout = _needed(
                final, features.output_storage, features.output_packing, self.options.pad
            )
            name = f"as_{layout.packing}_{position}" if layout else ""
            exact = value in self.partition.wide
            targets.append(
                build.scratch(name, value.shape, value.dtype, layout=layout, exact=exact)
                if layout
                else final
            )

        assert node.op.lower
        lower_node = self.partition.tuned.get(node.op, node.op.lower)
        returned = lower_node(
            build, tuple(targets) if node.returns_list else targets[0], *arguments
        )
        results = targets if returned is None else returned if node.returns_list else [returned]
        for value, result in zip(node.outputs, results, strict=True):
            if result is not None and value in finals:
                self.views[value] = self._settle(value, finals[value], result, returned is not None)

        self.segment.dispatches += build.dispatches[first:]
        for dispatch in build.dispatches[first:]:
            self.last_write.update(dict.fromkeys(dispatch.written, dispatch))
        mutated = node.mutated if len(build.dispatches) > first else ()  # assign(s, s) has none
        for value in (*finals, *mutated):
            view = self.views[value]
            self.results[node.name, value] = view, self.last_write.get(view.tensor)
            self.on_gpu_only.add(value)

    def _settle(self, value: Value, final: View, result: View, returned: bool) -> View:
        """The view for a node's output: the op's own, or a copy in the value's layout."""
        if result is final:
            return final
        if not returned:
            self.build.convert(final, result)
        elif self._may_alias(value, final, result):
            return result
        else:
            self.build.copy(final, result)
        return final

    def _has_no_set_layout(self, value: Value) -> bool:
        plain = self.options.packing in ("auto", "width")
        return plain and value not in self.writers and value.name not in self.pinned

    def _may_alias(self, value: Value, final: View, result: View) -> bool:
        if result.tensor.role == "state" or result.tensor in self.build.overwritten:
            return False
        if not self._has_no_set_layout(value) or result.dtype != value.dtype:
            return False
        multiples = padding_multiples(value.shape, self.options.pad)
        if max(multiples, default=1) > 1 and result.format.padded == result.format.shape:
            return False
        if value in self.graph.outputs:
            # Downloading a slice would move its whole tensor, and the host is slow to rearrange
            # texels.
            whole = result.numel == sizes.product(result.format.shape)
            if not whole or final.format.is_texture or result.format.is_texture:
                return False
        return bool(result.in_buffer().strided) or (
            self._is_read_once(value, result) and can_gather(result)
        )

    def _is_read_once(self, value: Value, view: View) -> bool:
        """Whether one node reads each element at most once, so that it can follow any address."""
        readers = self.readers.get(value, [])
        if len(readers) != 1 or value in self.graph.outputs:
            return False
        (node,) = readers
        op, shapes = node.op, [result.shape for result in node.outputs]
        plain = op.view or op.formula or op in (CHAIN, ROLL)
        # A norm reads a row again, but finds it only once.
        by_rows = op in (LAYER_NORM, RMS_NORM) and view.has_whole_rows
        if not (plain or by_rows) or len(shapes) != 1 or node in self.partition.unsupported:
            return False
        return bool(sizes.decided(sizes.product(shapes[0]) <= sizes.product(value.shape)))


def _has_whole_vectors(view: View) -> bool:
    rows = view.move_last(max(view.format.packed_axis, -view.rank))
    return has_aligned_rows(rows, 8) and sizes.divisible(rows.shape[-1], 8)


def _nearest(
    layout: Layout, storages: Collection[Storage], packings: Collection[Packing]
) -> Layout:
    return replace(
        layout,
        storage=next(s for s in (layout.storage, *STORAGES) if s in storages),
        packing=next(p for p in (layout.packing, *PACKINGS) if p in packings),
    )


def _needed(
    view: View, storages: Collection[Storage], packings: Collection[Packing], pad: Mapping[str, int]
) -> Layout | None:
    """The layout to which a view must be converted for a kernel, or None if it will do."""
    form = view.format
    if form.is_texture:
        in_rows = lanes(form, view.shape, view.address) == "texel"
    else:
        in_rows = not view.rank or has_aligned_rows(view, 1)
    as_good = in_rows and "width" in packings
    if form.storage in storages and (form.packing in packings or as_good):
        return None
    return _nearest(Layout(form.storage, form.packing, pad), storages, packings)
