"""Write models as TensorFlow.js and its converter do."""

import json

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict


def _encoded(name, values, stored_as):
    """A manifest's entry, and its bytes."""
    values = np.asarray(values)
    spec = {"name": name, "shape": list(values.shape), "dtype": values.dtype.name}
    if values.dtype == object:
        return spec | {"dtype": "string"}, b"".join(len(text).to_bytes(4, "little") + text for text in values.flat)
    if values.dtype == np.int64:
        return spec | {"dtype": "int32"}, values.astype(np.int32).tobytes()
    if values.dtype != np.float32 or not stored_as:
        return spec, values.tobytes()
    if stored_as == "float16":
        return spec | {"quantization": {"dtype": stored_as}}, values.astype(np.float16).tobytes()
    steps = np.round((values + 2) * 16).astype(stored_as)
    return spec | {"quantization": {"dtype": stored_as, "min": -2.0, "scale": 1 / 16}}, steps.tobytes()


def sixteenths(*shape, seed=0):
    """Weights that every way of storing them holds exactly."""
    return (np.random.default_rng(seed).integers(-32, 32, shape) / 16).astype(np.float32)


def write_shards(folder, weights, stored_as=None, shard_bytes=50):
    """Two groups of shards, whose borders fall inside weights. Returns the manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    encoded, manifest = [_encoded(name, values, stored_as) for name, values in weights], []
    for number, group in enumerate((encoded[: len(encoded) // 2], encoded[len(encoded) // 2 :]), 1):
        content = b"".join(data for _, data in group)
        shards = [content[start : start + shard_bytes] for start in range(0, len(content), shard_bytes)]
        paths = [f"group{number}-shard{each + 1}of{len(shards)}.bin" for each in range(len(shards))]
        for path, shard in zip(paths, shards, strict=True):
            (folder / path).write_bytes(shard)
        manifest.append({"paths": paths, "weights": [spec for spec, _ in group]})
    return manifest


def write_model(folder, topology, weights, stored_as=None, **more):
    manifest = write_shards(folder, weights, stored_as)
    (folder / "model.json").write_text(json.dumps({"modelTopology": topology, "weightsManifest": manifest, **more}))
    return folder


def take_constants(graph):
    """Empty a GraphDef's constants, and return their values by name."""
    for function in graph.library.function:
        constants = tuple(node.name for node in function.node_def if node.op == "Const")
        prefix = f"{function.signature.name}/"
        for node in function.node_def:
            node.name = prefix * (node.op == "Const") + node.name
            node.input[:] = [prefix * name.startswith(constants) + name for name in node.input]
    weights = []
    for node in (*graph.node, *(node for function in graph.library.function for node in function.node_def)):
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            weights.append((node.name, tf.make_ndarray(tensor)))
            tensor.CopyFrom(type(tensor)(dtype=tensor.dtype, tensor_shape=tensor.tensor_shape))
    return weights


def write_graph(folder, graph, stored_as=None, **more):
    weights = take_constants(graph)
    return write_model(folder, MessageToDict(graph), weights, stored_as, **more)


def fuse(nodes, name, operator, steps, *operands, **settings):
    """Make a convolution or a product a fused operator."""
    node = next(node for node in nodes if node.name == name)
    node.op = operator
    node.input.extend(operands)
    node.attr["fused_ops"].list.s[:] = [step.encode() for step in steps]
    node.attr["num_args"].i = len(operands)
    for key, value in settings.items():
        node.attr[key].f = value
