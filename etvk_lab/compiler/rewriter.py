"""The editable graph that rewrite rules work on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..base.capabilities import Capabilities
from ..graph.graph import Graph
from ..graph.nodes import Node, Value, map_arguments
from ..ops.registry import Op


class Miss(NamedTuple):
    progress: float
    reason: str


class Rewriter:
    """A graph that knows each value's producer and users, so that edits are cheap."""

    def __init__(
        self,
        graph: Graph,
        keep: Collection[str],
        refusal: Callable[[Node], str | None],
        device: Capabilities,
    ) -> None:
        self._graph, self.refusal, self.device = graph, refusal, device
        self.outputs = list(graph.outputs)
        self.mutable = graph.written
        self.keep = keep
        """Names of values that must stay real tensors."""
        self.nearest_miss: Miss | None = None
        """How far the present rule's pattern has come without matching."""
        self.position: dict[Node, int] = {}
        self.at: dict[int, Node] = {}
        self.producer: dict[Value, Node] = {}
        self.users: defaultdict[Value, dict[Node, None]] = defaultdict(dict)
        for position, node in enumerate(graph.nodes):
            self._insert(node, position)

    @property
    def nodes(self) -> list[Node]:
        return sorted(self.position, key=self.position.__getitem__)

    def graph(self) -> Graph:
        return self._graph.derive(self.nodes, self.outputs).pruned()

    def supported(self, node: Node) -> bool:
        return self.refusal(node) is None

    def missed(self, progress: float, reason: str) -> None:
        if self.nearest_miss is None or progress > self.nearest_miss.progress:
            self.nearest_miss = Miss(progress, reason)

    def _insert(self, node: Node, position: int) -> None:
        self.position[node], self.at[position] = position, node
        self.producer.update(dict.fromkeys(node.outputs, node))
        for value in node.inputs:
            self.users[value][node] = None

    def remove(self, node: Node) -> None:
        del self.at[self.position.pop(node)]
        for value in node.inputs:
            self.users[value].pop(node, None)
        for value in node.outputs:
            del self.producer[value]

    def can_move(self, node: Node) -> bool:
        """Whether the node gives the same result at any later place in the order."""
        return self.mutable.isdisjoint((*node.inputs, *node.outputs))

    def only_feeds(self, value: Value, users: Collection[Node]) -> bool:
        """Whether nothing but `users` needs the value, so that it can vanish into them."""
        if value.name in self.keep or value in self.outputs or value in self.mutable:
            return False
        return all(user in users for user in self.users[value])

    def absorbable(self, value: object, user: Node) -> Node | None:
        """The producer of `value`, if it runs on the GPU and can become part of `user`."""
        node = self.producer.get(value) if isinstance(value, Value) else None
        if node is None or not self.can_move(node) or not self.supported(node):
            return None
        return node if all(self.only_feeds(output, [user]) for output in node.outputs) else None

    def fuse(
        self,
        parts: Iterable[Node],
        op: Op,
        arguments: Sequence[Any],
        outputs: Sequence[Value],
        at: Node | None = None,
        name: str | None = None,
    ) -> Node:
        """Replace `parts` with one call of `op`, in the place of `at`, or of the last of them."""
        parts = sorted(parts, key=self.position.__getitem__)
        position = self.position[at or parts[-1]]
        for part in parts:
            self.remove(part)
        node = Node(
            name or "+".join(part.name for part in parts),
            op,
            dict(zip(op.signature.parameters, arguments, strict=True)),
            tuple(outputs),
            returns_list=len(outputs) != 1,
            parts=tuple(parts),
            new_symbols=tuple(symbol for part in parts for symbol in part.new_symbols),
        )
        self._insert(node, position)
        return node

    def is_steady(self, nodes: Collection[Node], value: Value) -> bool:
        """Whether nothing writes to the value from the first of the nodes to the last."""
        if value not in self.mutable:
            return True
        places = [self.position[node] for node in nodes]
        writers = (user for user in self.users[value] if value in user.mutated)
        return not any(min(places) <= self.position[user] <= max(places) for user in writers)

    def draft(self, values: Sequence[Value]) -> Graph:
        """An empty graph in which to try out nodes over these values."""
        return self._graph.derive([], values)

    def splice(self, parts: Sequence[Node], nodes: Sequence[Node]) -> bool:
        """Put `nodes` in the place of the last of `parts`, and whatever needs them after them.

        It fails, and changes nothing, if they in turn need something that must come after them.
        """
        first, last = self.position[parts[0]], self.position[parts[-1]]
        made = {value for node in nodes for value in node.outputs}
        late = set(made)
        waiting: dict[Any, Any] = {}
        for position in range(first, last):
            node = self.at.get(position)
            if node is not None and node not in parts and not late.isdisjoint(node.inputs):
                if node.defines_symbol:
                    return False
                waiting[node] = None
                late.update(node.outputs, self.mutable.intersection(node.inputs))
        if any(value in late and value not in made for node in nodes for value in node.inputs):
            return False
        order = [node for node in self.nodes if node not in waiting]
        cut = order.index(parts[-1])
        order[cut:cut] = [*nodes, *waiting]
        for part in parts:
            self.remove(part)
            order.remove(part)
        for node in nodes:
            self._insert(node, last)
        self.at = dict(enumerate(order))
        self.position = {node: position for position, node in self.at.items()}
        return True

    def bypass(self, node: Node, new: Value) -> None:
        """Remove a node of one output, and make every user of that read `new`."""
        self.remove(node)
        self.forward(node.outputs[0], new)

    def forward(self, old: Value, new: Value) -> None:
        """Make every user of `old` read `new`."""
        for user in list(self.users[old]):
            position = self.position[user]
            self.remove(user)
            arguments = map_arguments(lambda a: new if a is old else a, user.arguments)
            self._insert(replace(user, arguments=arguments), position)
        if old in self.outputs:
            self.outputs = [new if value is old else value for value in self.outputs]
