"""A graph's variables in a checkpoint, under the keys that the graph's own saver uses."""

import copy
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tensorflow as tf

from modelkiln.contract.errors import ModelkilnError, gist, listed
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.recognise.found import Checkpoint
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name, port, shape_of
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import DECREMENTS, PLAIN_ASSIGNMENTS, VARIABLES

RESTORES = {"Restore", "RestoreSlice", "RestoreV2"}
_MOVING_AVERAGE = "/ExponentialMovingAverage"


@dataclass(frozen=True)
class Location:
    """Where a variable is in the checkpoint."""

    key: str
    part: str = ""  # For a partitioned variable: the whole shape and this slice, as in "10 4 0,5:-".
    restorer: str | None = None  # The node of the graph's own saver that fills the variable.


class Weights:
    """A reader of one graph's variables from one checkpoint."""

    def __init__(self, graph: Graph, restore_op: str, checkpoint: Checkpoint | None, scratch: Path) -> None:
        self._graph, self._checkpoint = graph, checkpoint
        self._locations = saver_locations(graph, restore_op)
        self._averages = _moving_averages(graph)
        self._shapes: dict[str, list[int]] = {}
        self.prefix = ""
        self.is_as_saved = True  # Whether each variable comes from the key that the graph's own saver gives it.
        if checkpoint:
            self._open(checkpoint, scratch)

    def _open(self, checkpoint: Checkpoint, scratch: Path) -> None:
        self._checkpoint, self.prefix = checkpoint, _link(checkpoint, scratch / "checkpoint")
        try:
            reader = tf.compat.v1.train.NewCheckpointReader(self.prefix)
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            raise self._damaged(error) from error
        self._shapes = reader.get_variable_to_shape_map()

    def from_checkpoint(self, checkpoint: Checkpoint, variables: Collection[str], scratch: Path) -> "Weights":
        """A reader of another checkpoint. `tf.train.Checkpoint(model=…)` puts one more name before every key."""
        other = copy.copy(self)
        other._open(checkpoint, scratch)
        locations = {name: self.location(name) for name in variables}
        if all(other.has(other.location(name).key) for name in variables):
            return other
        roots = {key.partition("/")[0] for key in other._shapes}
        roots = {root for root in roots if all(other.has(f"{root}/{each.key}") for each in locations.values())}
        if len(roots) == 1:
            (root,) = roots
            every = self._locations | locations
            other._locations = {name: Location(f"{root}/{each.key}", each.part) for name, each in every.items()}
            other.is_as_saved = False
        return other

    def location(self, variable: str) -> Location:
        location = self._locations.get(variable)
        # The checkpoint may have been written by another saver than the graph's.
        return (
            location
            if location and (location.key in self._shapes or variable not in self._shapes)
            else Location(variable)
        )

    def label(self, variable: str) -> str:
        """The variable's own name; or, if its author gave it none, the attribute that it was saved under."""
        is_unnamed = re.fullmatch(r"Variable(_\d+)?", variable)
        return self.location(variable).key.partition("/.ATTRIBUTES/")[0] if is_unnamed else variable

    def has(self, key: str) -> bool:
        return key in self._shapes

    def is_meant_to_have(self, variable: str) -> bool:
        """Whether the checkpoint has the variable, or a saver of the graph expects it there."""
        return variable in self._locations or self.has(variable)

    def having_moving_averages(self, variables: Collection[str]) -> list[str]:
        return [name for name in variables if self.has(self._key_of_average(name))]

    def _key_of_average(self, variable: str) -> str:
        usual = self.location(variable).key + _MOVING_AVERAGE
        return (
            usual if self.has(usual) or variable not in self._averages else self.location(self._averages[variable]).key
        )

    def with_moving_averages(self, variables: Collection[str]) -> "Weights":
        """A reader that takes these variables from their ExponentialMovingAverage."""
        averaged = copy.copy(self)
        averaged.is_as_saved = False
        averaged._locations = self._locations | {
            name: replace(self.location(name), key=self._key_of_average(name), restorer=None) for name in variables
        }
        return averaged

    def require(self, variables: Collection[str]) -> None:
        if missing := [self.location(name).key for name in variables if not self.has(self.location(name).key)]:
            raise self._lacking(missing)

    def read(self, variables: Collection[str]) -> dict[str, Array]:
        self.require(variables)
        return {name: self._read(self._graph.nodes[name]) for name in variables}

    def _read(self, variable: Node) -> Array:
        location = self.location(variable.name)
        try:
            (tensor,) = tf.raw_ops.RestoreV2(
                prefix=self.prefix,
                tensor_names=[location.key],
                shape_and_slices=[location.part],
                dtypes=[variable.attr["dtype"].type],
            )
        except tf.errors.OpError as error:
            raise self._damaged(error) from error
        value = np.asarray(tensor)
        declared = shape_of(variable.attr["shape"].shape) if "shape" in variable.attr else None
        if declared and not tf.TensorShape(declared).is_compatible_with(value.shape):
            raise ModelkilnError(
                "corrupt_model",
                f"The graph's {variable.name} has the shape {declared}, but the checkpoint's is {list(value.shape)}.",
                "They come from different models. Upload the graph that was saved with this checkpoint.",
            )
        return value

    def _lacking(self, keys: list[str]) -> ModelkilnError:
        if self._checkpoint is None:
            message = f"The model's variables are not in the upload: {listed(keys, limit=3)}."
            hint = "Add variables/variables.index and variables/variables.data-*, or upload the whole folder as a zip."
        else:
            message = f"The checkpoint {self._checkpoint.prefix} lacks variables that the graph needs: {listed(keys)}."
            hint = "Upload the checkpoint that was saved from this graph, with all of its variables."
        return ModelkilnError("missing_files", message, hint, variables=keys)

    def _damaged(self, error: Exception) -> ModelkilnError:
        assert self._checkpoint
        detail = gist(error, limit=200).replace(self.prefix, self._checkpoint.prefix)
        message = f"The checkpoint {self._checkpoint.prefix} is damaged or cut short: {detail}"
        return ModelkilnError("corrupt_model", message, "Copy all of its files again, and upload those.")


def _moving_averages(graph: Graph) -> dict[str, str]:
    """The variable that averages each weight, whatever it is called, from `average -= (average - weight) * rate`."""
    averages = {}
    for write in (node for node in graph if node.op in DECREMENTS):
        step = graph.producer(graph.origin(write.input[1]))
        for difference in map(graph.producer, data_inputs(step) if step.op == "Mul" else ()):
            if difference.op == "Sub":
                tensors = (write.input[0], *data_inputs(difference))
                target, old, new = (graph.producer(graph.origin(name, {"ReadVariableOp"})) for name in tensors)
                if target is old and {old.op, new.op} <= VARIABLES:
                    averages[new.name] = old.name
    return averages


def _link(checkpoint: Checkpoint, folder: Path) -> str:
    """Link the parts under a plain prefix. TensorFlow wants exact endings, and takes some characters for a pattern."""
    folder.mkdir()
    for ending, file in checkpoint.parts.items():
        (folder / f"weights{ending}").symlink_to(file.path.resolve())
    is_sharded_v1 = any(ending.startswith("-") for ending in checkpoint.parts)
    return str(folder / ("weights-*" if is_sharded_v1 else "weights"))


def saver_locations(graph: Graph, restore_op: str) -> dict[str, Location]:
    own_saver = graph.ancestors([restore_op], control=True) if node_name(restore_op) in graph.nodes else set()
    locations = {}
    # A graph may hold several savers. The one that wrote the .meta comes last, and so wins.
    for node in sorted(graph, key=lambda node: node.name in own_saver):
        if node.op not in PLAIN_ASSIGNMENTS:
            continue
        variable, value = graph.producer(graph.origin(node.input[0])), graph.origin(node.input[1])
        restore = graph.producer(value)
        if variable.op in VARIABLES and restore.op in RESTORES:
            keys, *parts = (graph.constant(name) for name in data_inputs(restore)[1:])
            if keys is not None:
                part = parts[0].flat[port(value)].decode() if parts and parts[0] is not None else ""
                locations[variable.name] = Location(keys.flat[port(value)].decode(), part, node.name)
    return locations
