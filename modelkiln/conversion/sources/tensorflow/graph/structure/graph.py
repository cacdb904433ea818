"""A graph indexed by name."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    Shape,
    called_functions,
    data_inputs,
    definition,
    edited,
    node_name,
    output_types,
    port,
    tensor_name,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import PASS_THROUGH, SHAPE_ONLY, SWITCHES


def reach(starts: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found = set(starts)
    pending = list(found)
    while pending:
        for name in neighbours(pending.pop()):
            if name not in found:
                found.add(name)
                pending.append(name)
    return found


@dataclass
class Scope:
    """The nodes of the main graph, or of one function."""

    nodes: dict[str, Node]
    function: Any = None

    @property
    def in_function(self) -> bool:
        return self.function is not None

    def respelled(self, reference: str) -> str:
        """A reference as a function spells it: by the name of its operator's output, which an edit may change."""
        producer = self.nodes.get(node_name(reference))
        outputs = [output.name for output in getattr(definition(producer.op), "output_arg", ())] if producer else []
        if not outputs or reference.startswith("^") or reference.partition(":")[2].partition(":")[0] in outputs:
            return reference
        return f"{node_name(reference)}:{outputs[0]}:{port(reference)}"


@dataclass
class Graph:
    """A graph's nodes and functions by name. Copies share their nodes, so none is changed: `put` replaces it."""

    nodes: dict[str, Node]
    functions: dict[str, Any]
    producer_version: int
    stated_shapes: dict[str, Shape] = field(default_factory=dict)  # From the file's `_output_shapes`.

    def __iter__(self) -> Iterator[Node]:
        return iter(list(self.nodes.values()))

    def copy(self) -> "Graph":
        return replace(self, nodes=dict(self.nodes), functions=dict(self.functions))

    def put(self, node: Node) -> None:
        self.nodes[node.name] = node

    def scope(self) -> Scope:
        return Scope(self.nodes)

    @contextlib.contextmanager
    def editing_function(self, name: str) -> Iterator[Scope]:
        """Replace the function with a copy, whose body is what the scope holds in the end."""
        function = FunctionDef()
        function.CopyFrom(self.functions[name])
        self.functions[name] = function
        scope = Scope({node.name: node for node in function.node_def}, function)
        yield scope
        body = [edited(node, list(map(scope.respelled, node.input))) for node in scope.nodes.values()]
        function.ret.update({key: scope.respelled(reference) for key, reference in function.ret.items()})
        del function.node_def[:]
        function.node_def.extend(body)

    def unused_name(self, wanted: str) -> str:
        while wanted in self.nodes:
            wanted += "_"
        return wanted

    def rewire(self, replacements: Mapping[str, str]) -> None:
        """Make every consumer of each key read its value instead."""
        for node in self:
            inputs = [replacements.get(tensor_name(reference), reference) for reference in node.input]
            if inputs != list(node.input):
                self.put(edited(node, inputs))

    def pruned(self, roots: Iterable[str]) -> "Graph":
        kept = self.ancestors(roots, control=True)
        nodes = {name: node for name, node in self.nodes.items() if name in kept}
        return replace(
            self, nodes=nodes, functions={name: self.functions[name] for name in self.reached(nodes.values())}
        )

    def to_proto(self) -> Any:
        proto = GraphDef(node=self.ordered())
        for node in proto.node:  # TensorFlow's optimiser makes `^node:0` of `node:0`, and then refuses that.
            node.input[:] = [reference.removesuffix(":0") for reference in node.input]
        proto.versions.producer = self.producer_version
        proto.library.function.extend(self.functions[name] for name in sorted(self.functions))
        return proto

    def producer(self, tensor: str) -> Node:
        return self.nodes[node_name(tensor)]

    def dtype(self, tensor: str) -> int | None:
        types = output_types(self.producer(tensor))
        return types[port(tensor)] if port(tensor) < len(types) else None

    def origin(self, tensor: str, through: Collection[str] = ()) -> str:
        """The tensor behind any identities, and behind the first input of the operators in `through`."""
        for _ in self.nodes:  # Bounded, since a damaged graph may hold a cycle.
            node = self.producer(tensor)
            if node.op == "IdentityN":
                tensor = data_inputs(node)[port(tensor)]
            elif node.op in PASS_THROUGH or node.op in through:
                tensor = data_inputs(node)[0]
            else:
                break
        return tensor_name(tensor)

    def constant(self, tensor: str) -> Array | None:
        node = self.producer(self.origin(tensor))
        value: Array | None = tf.make_ndarray(node.attr["value"].tensor) if node.op == "Const" else None
        return value

    def consumers(self) -> dict[str, list[Node]]:
        """The users of each node, by its name. Control dependencies do not count."""
        found = defaultdict(list)
        for node in self:
            for name in dict.fromkeys(map(node_name, data_inputs(node))):
                found[name].append(node)
        return found

    def ancestors(self, roots: Iterable[str], *, control: bool = False) -> set[str]:
        """The names of the roots and of the nodes that they are computed from."""

        def inputs(name: str) -> Iterable[str]:
            return map(node_name, self.nodes[name].input if control else data_inputs(self.nodes[name]))

        return reach(map(node_name, roots), inputs)

    def descendants(self, roots: Iterable[str], *, by_value: bool = False) -> set[str]:
        """The names of the roots and of what is computed from them; with `by_value`, not from a shape alone."""
        consumers = self.consumers()
        return reach(
            map(node_name, roots),
            lambda name: (node.name for node in consumers[name] if not (by_value and node.op in SHAPE_ONLY)),
        )

    def reached(self, nodes: Iterable[Node]) -> list[str]:
        """The functions that these nodes call, directly or not."""

        def called_by(callers: Iterable[Node]) -> list[str]:
            return [name for node in callers for name in called_functions(node) if name in self.functions]

        return sorted(reach(called_by(nodes), lambda name: called_by(self.functions[name].node_def)))

    def within(self, node: Node) -> list[Node]:
        """The node, and the nodes of every function that it calls."""
        return [node, *(inner for name in self.reached([node]) for inner in self.functions[name].node_def)]

    def all_nodes(self) -> list[Node]:
        return [*self, *(node for name in sorted(self.functions) for node in self.functions[name].node_def)]

    def ordered(self) -> list[Node]:
        """Producers before consumers, a loop's back edges aside. The order depends only on names and edges."""
        done: dict[str, Node] = {}
        entered: set[str] = set()
        pending = sorted(self.nodes, reverse=True)
        while pending:
            node = self.nodes[pending[-1]]
            if node.name in entered:
                done.setdefault(pending.pop(), node)
                continue
            entered.add(node.name)
            inputs = [name for name in map(node_name, node.input) if name not in entered]
            pending += [name for name in reversed(inputs) if self.nodes[name].op != "NextIteration"]
        return list(done.values())

    def is_loop_merge(self, node: Node) -> bool:
        return node.op == "Merge" and any(self.producer(name).op == "NextIteration" for name in data_inputs(node))

    def top_level(self) -> set[str]:
        """The nodes outside every TensorFlow 1 branch and loop, whose results can be fetched or fed."""
        depths: dict[str, int] = {}
        for node in self.ordered():
            depth = max((depths.get(node_name(reference), 0) for reference in node.input), default=0)
            if node.op in ("Enter", "RefEnter") or (
                node.op in SWITCHES and self.producer(node.input[1]).op != "LoopCond"
            ):
                depth += 1
            elif node.op == "Exit" or (node.op == "Merge" and not self.is_loop_merge(node)):
                depth -= 1
            depths[node.name] = depth
        return {name for name, depth in depths.items() if depth <= 0}
