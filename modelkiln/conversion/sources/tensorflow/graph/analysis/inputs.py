"""Make plain placeholders of whatever feeds a model, and work out their shapes."""

from collections.abc import Iterator, Mapping

import tensorflow as tf

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import InputOption
from modelkiln.conversion.sources.tensorflow.graph.edits.branches import predicate_of
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    Shape,
    data_inputs,
    make_placeholder,
    node_name,
    port,
    shape_of,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import (
    GATES,
    IFS,
    PASS_THROUGH,
    PLACEHOLDERS,
    SWITCHES,
)

_ITERATORS = {"IteratorGetNext", "IteratorGetNextSync"}
_BATCHED_DEQUEUES = {"QueueDequeueMany", "QueueDequeueManyV2", "QueueDequeueUpTo", "QueueDequeueUpToV2"}
_DEQUEUES = {"QueueDequeue", "QueueDequeueV2", "Unstage", *_BATCHED_DEQUEUES}
_MAPS = {"MapAndBatchDataset", "MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2"}
_ENTRIES = {
    *("QueueEnqueue", "QueueEnqueueMany", "QueueEnqueueManyV2", "QueueEnqueueV2"),
    *("Stage", "TensorDataset", "TensorSliceDataset"),
}
# Encoding labels as one-hot rows counts as no change, or most pipelines would draw a warning.
_KEEPS_VALUES = {"Cast", "OneHot", "Reshape", *_ENTRIES, *PASS_THROUGH, *PLACEHOLDERS}
_PARSERS = {"ParseExample", "ParseExampleV2", "ParseSingleExample"}
_KEEPS_SHAPE = {"Add", "AddV2", "Cast", "Div", "Mul", "RealDiv", "Sub", *PASS_THROUGH, *GATES}
_LAST_VERSION_WITHOUT_SCALARS = 21  # Up to here, an unknown shape was written as a scalar's.


def pipeline_outputs(graph: Graph) -> dict[str, str | None]:
    """Tensors that come out of an input pipeline, each with its feature's name if it is parsed from a tf.Example."""
    used = dict.fromkeys(tensor for node in graph for tensor in data_inputs(node))
    ends: dict[str, str | None] = {
        tensor: None for tensor in used if graph.producer(tensor).op in _ITERATORS | _DEQUEUES
    }
    for node in graph:
        if node.op in _PARSERS:
            ends |= {tensor: key for tensor, key, _ in _features(graph, node) if tensor in used}
    return ends


def fed_through_a_pipeline(graph: Graph) -> list[str]:
    """The placeholders of numbers that are changed in a pipeline, or on their way into one."""
    entering = graph.ancestors(node.name for node in graph if node.op in _ENTRIES)
    steps = [name for name in entering if graph.nodes[name].op not in _KEEPS_VALUES]
    above = graph.ancestors([*steps, *(node.name for node in graph if node.op in _MAPS)])
    sources = (node for node in graph if node.op in PLACEHOLDERS and node.name in above)
    return [f"{node.name}:0" for node in sources if node.attr["dtype"].type != tf.string and _is_a_batch(node)]


def _is_a_batch(placeholder: Node) -> bool:
    return shape_of(placeholder.attr["shape"].shape) != []


def _features(graph: Graph, parser: Node) -> Iterator[tuple[str, str, Shape]]:
    """The dense features, which follow three outputs for each sparse one."""
    shapes = [shape_of(shape) or [] for shape in parser.attr["dense_shapes"].list.shape]
    sparse = len(parser.attr["sparse_types"].list.type)
    inputs = data_inputs(parser)
    if parser.op == "ParseSingleExample":
        keys = list(parser.attr["dense_keys"].list.s)
    else:
        key_tensors = inputs[3:4] if parser.op == "ParseExampleV2" else inputs[2 + sparse :][: len(shapes)]
        constants = [graph.constant(tensor) for tensor in key_tensors]
        keys = [key for constant in constants if constant is not None for key in constant.flat]
    for number, (key, shape) in enumerate(zip(keys, shapes, strict=False)):
        tensor = f"{parser.name}:{3 * sparse + number}"
        is_batched = parser.op != "ParseSingleExample" and graph.stated_shapes.get(tensor) != shape
        yield tensor, key.decode(errors="replace"), [None, *shape] if is_batched else shape


def cut(graph: Graph, tensors: Mapping[str, InputOption | None]) -> dict[str, str]:
    """Replace tensors with placeholders. Returns the tensor that each placeholder stands for, by its name."""
    placeholders = {tensor: _placeholder_for(graph, tensor, asked) for tensor, asked in tensors.items()}
    for placeholder in placeholders.values():
        graph.put(placeholder)
    graph.rewire({tensor: node.name for tensor, node in placeholders.items() if node.name != node_name(tensor)})
    return {node.name: tensor for tensor, node in placeholders.items()}


def _placeholder_for(graph: Graph, tensor: str, asked: InputOption | None) -> Node:
    producer = graph.producer(tensor)
    dtype = graph.dtype(tensor) or _asked_type(tensor, asked)
    shape = _known_shape(graph, tensor)
    has_other_results = any(
        node_name(name) == producer.name and port(name) for node in graph for name in data_inputs(node)
    )
    name = graph.unused_name(f"{producer.name}_{port(tensor)}") if has_other_results or port(tensor) else producer.name
    return make_placeholder(name, dtype, asked.shape if asked and shape is None else shape)


def _asked_type(tensor: str, asked: InputOption | None) -> int:
    try:
        return int(tf.as_dtype(asked.dtype if asked else None).as_datatype_enum)
    except TypeError as error:
        message = f"{tensor} comes from an operator that TensorFlow does not have, so its type is not known."
        raise ModelkilnError("needs_options", message, 'Give it in `inputs`, as in "dtype": "float32".') from error


def _known_shape(graph: Graph, tensor: str) -> Shape:
    producer = graph.producer(tensor)
    if producer.op in (*PLACEHOLDERS, "PlaceholderWithDefault"):
        shape = shape_of(producer.attr["shape"].shape)
        if shape or (shape is not None and graph.producer_version > _LAST_VERSION_WITHOUT_SCALARS):
            return shape
        if graph.stated_shapes.get(tensor) is not None:
            return graph.stated_shapes[tensor]
        if _chooses_a_branch(graph, tensor):
            return []
        return _shape_by_use(graph, tensor) or (None if tensor in graph.stated_shapes else shape)
    if producer.op in _PARSERS:
        return next((shape for name, _, shape in _features(graph, producer) if name == tensor), None)
    if graph.stated_shapes.get(tensor) is not None:
        return graph.stated_shapes[tensor]
    return _inferred_shape(graph, tensor) or _shape_by_use(graph, tensor)


def _chooses_a_branch(graph: Graph, tensor: str) -> bool:
    predicates = (predicate_of(node) for node in graph if node.op in SWITCHES | IFS)
    return any(graph.origin(name, {"LogicalNot", "Squeeze", *GATES}) == tensor for name in predicates if name)


def _inferred_shape(graph: Graph, tensor: str) -> Shape:
    producer = graph.producer(tensor)
    if producer.op in _ITERATORS:
        return shape_of(producer.attr["output_shapes"].list.shape[port(tensor)])
    try:
        with tf.Graph().as_default() as imported:
            tf.graph_util.import_graph_def(graph.pruned([tensor]).to_proto(), name="")
    except (ValueError, tf.errors.OpError):
        return None
    return shape_of(imported.get_tensor_by_name(tensor).shape.as_proto())


def _shape_by_use(graph: Graph, tensor: str) -> Shape:
    """What the first layer's weights say of a tensor whose shape was never written down."""
    consumers = graph.consumers()
    pending, seen = [tensor], set()
    while pending:
        current = pending.pop()
        for node in consumers[node_name(current)]:
            inputs = data_inputs(node)
            if inputs[0] != current or node.name in seen:
                continue
            seen.add(node.name)
            if node.op in _KEEPS_SHAPE:
                pending.append(f"{node.name}:0")
            elif len(inputs) > 1 and (shape := _shape_taken_by(graph, node, inputs[1])):
                return shape
    return None


def _shape_taken_by(graph: Graph, node: Node, second_input: str) -> Shape:
    if node.op == "Reshape" and (target := graph.constant(second_input)) is not None and len(target) > 1:
        return [int(size) if size > 0 else None for size in target]
    weights = graph.producer(graph.origin(second_input, {"ReadVariableOp"}))
    if node.op not in ("MatMul", "Conv2D", "DepthwiseConv2dNative") or not {"value", "shape"} & set(weights.attr):
        return None
    shape = shape_of(
        weights.attr["value"].tensor.tensor_shape if weights.op == "Const" else weights.attr["shape"].shape
    )
    if not shape:
        return None
    if node.op == "MatMul":
        return [None, shape[1 if node.attr["transpose_b"].b else 0]]
    return [None, shape[2], None, None] if node.attr["data_format"].s == b"NCHW" else [None, None, None, shape[2]]


def defaults_that_are_inputs(graph: Graph) -> list[str]:
    """Each `placeholder_with_default` that stands for a batch of examples, and so is a real input."""
    found = []
    for node in graph:
        if node.op == "PlaceholderWithDefault" and (shape := shape_of(node.attr["shape"].shape)):
            above = {graph.nodes[name].op for name in graph.ancestors(data_inputs(node))}
            from_pipeline = not above.isdisjoint(_ITERATORS | _DEQUEUES) and "Shape" not in above
            is_a_dummy = above.isdisjoint(PLACEHOLDERS | _ITERATORS | _DEQUEUES) and shape[0] is None
            found += [f"{node.name}:0"] if from_pipeline or is_a_dummy else []
    return found
