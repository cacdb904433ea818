"""One setting of the sweep, and how it is judged."""

import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.conversion.tfjs_files import write_graph
from tests.support import convert

# Zeros of both signs, halves that round both ways, the corners of activations, and values that saturate them.
EDGE_REALS = [0, -0.0, 1, -1, 0.5, -0.5, 1.5, -1.5, 2.5, -2.5, 3, -3, 6, 1e-3, -1e-3, 20, -20]


@dataclass(frozen=True)
class Input:
    """A negative size is free in the model, and its absolute value in the comparison."""

    shape: tuple
    dtype: str = "float32"
    within: tuple | None = None
    make: Callable | None = None

    @property
    def numpy_type(self):
        return object if self.dtype == "string" else self.dtype

    @property
    def declared(self):
        return [size if size > 0 else None for size in self.shape]

    def values(self, random, growth=0):
        """`growth` is added to each free size but the first."""
        shape = [size if size > 0 else growth * (axis > 0) - size for axis, size in enumerate(self.shape)]
        if self.make:
            return np.asarray(self.make(random, shape), self.numpy_type)
        if self.dtype == "bool":
            return np.asarray(random.random(shape) < 0.5)
        if np.dtype(self.dtype).kind in "iu":
            low, high = self.within or (-25, 25)
            return np.asarray(random.integers(low, high + 1, shape), self.dtype)
        if self.within:
            return np.asarray(random.uniform(*self.within, shape), self.dtype)
        values = np.asarray(random.standard_normal(shape) * 2, self.dtype)
        count = min(len(EDGE_REALS), values.size * 2 // 3)
        values.flat[random.permutation(values.size)[:count]] = random.permutation(EDGE_REALS)[:count]
        return values


def real(*shape, within=None):
    return Input(shape, within=within)


def whole(*shape, within=None, dtype="int32"):
    return Input(shape, dtype, within)


def among(values, *shape, dtype="float32"):
    """An input that holds only these values, each as often as the others."""

    def make(random, sizes):
        return random.permuted(np.resize(np.array(values, object), sizes)) if sizes else values[0]

    return Input(shape, dtype, make=make)


def weights(*shape):
    return (np.random.default_rng(list(shape)).standard_normal(shape) / 2).astype(np.float32)


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable  # Tensors to tensors; for Keras, with the Keras module as a first argument, or to a model.
    inputs: tuple
    keras: str | None = None
    saved_as: str | None = None  # "keras", "h5", "saved_model" or, for a graph, "tfjs", in place of its usual file.
    old_control_flow: bool = False
    options: dict = field(default_factory=dict)
    refused: str | None = None  # The operator that the refusal must name.
    needs_retry: bool = False  # tf2onnx's optimiser gets it wrong, so it is delivered without that.
    tolerance: float = 1e-4
    needs_samples: bool = False  # Generated inputs cannot know what is valid for it.
    is_relative: bool = False  # Its tiny results must be right too, in proportion to their size.
    growths: tuple = (0, 1, 2, 3)  # It is compared once for each, on new values, with its free sizes that much larger.

    def judge(self):
        """Returns the outcome, and its details unless it is "right"."""
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        feeds = [[spec.values(random, growth) for spec in self.inputs] for growth in self.growths]
        with tempfile.TemporaryDirectory() as folder:
            path, outputs, expected = self._save(Path(folder), feeds)
            samples = {f"x{number}": array[None] for number, array in enumerate(feeds[0])}
            options = self.options | ({"outputs": outputs} if outputs else {})
            result = convert(path, samples if self.needs_samples else None, **options)
            if error := result.error:
                is_named = error.code == "unsupported_op" and self.refused and self.refused in error.message
                return (
                    "refused" if is_named else "caught" if error.code == "validation_failed" else "broken",
                    error.message,
                )
            warnings = " ".join(result.report.validation.edge_differences)
            try:
                for arrays, results in zip(feeds, expected, strict=True):
                    feed = {spec.name: arrays[int(spec.name.removesuffix(":0")[1:])] for spec in result.report.inputs}
                    for actual, wanted in zip(result.run(**feed).values(), results, strict=True):
                        self._compare(actual, wanted)
            except Exception as difference:
                return "wrong, with a warning" if warnings else "silently wrong", " ".join(str(difference).split())
            if warnings:
                return "warned", warnings
            retries = [edit.summary for edit in result.report.edits if edit.kind == "step_left_out"]
            return ("right after a retry", retries[0]) if retries else ("right", "")

    def _compare(self, actual, wanted):
        wanted = np.asarray(wanted)
        if wanted.dtype.kind == "f":
            floor = 1e-36 if self.is_relative else self.tolerance
            np.testing.assert_allclose(actual, wanted, rtol=self.tolerance, atol=floor, strict=True)
        elif wanted.dtype.kind in "OS":
            np.testing.assert_array_equal(actual, np.char.decode(wanted.astype(bytes)).astype(object), strict=True)
        else:
            np.testing.assert_array_equal(actual, wanted, strict=True)

    def _save(self, folder, feeds):
        """Returns the model's path, the outputs to ask for, and its framework's results for each feed."""
        return (self._save_keras if self.keras else self._save_graph)(folder, feeds)

    def _save_graph(self, folder, feeds):
        if self.old_control_flow:
            tf.compat.v1.disable_control_flow_v2()
        try:
            with tf.Graph().as_default() as graph:
                inputs = [
                    tf.compat.v1.placeholder(spec.dtype, spec.declared, f"x{number}")
                    for number, spec in enumerate(self.inputs)
                ]
                outputs = [tf.identity(tensor, "y") for tensor in tf.nest.flatten(self.build(*inputs))]
                setup = [tf.compat.v1.global_variables_initializer(), tf.compat.v1.tables_initializer()]
        finally:
            tf.compat.v1.enable_control_flow_v2()
        (folder / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
        config = tf.compat.v1.ConfigProto()
        # With oneDNN, TensorFlow's own fusions change results: max(x, 1.5x) becomes a leaky ReLU.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with tf.compat.v1.Session(graph=graph, config=config) as session:
            session.run(setup)
            expected = [session.run(outputs, dict(zip(inputs, arrays, strict=True))) for arrays in feeds]
            if self.saved_as == "saved_model":
                ends = ({tensor.op.name: tensor for tensor in tensors} for tensors in (inputs, outputs))
                tf.compat.v1.saved_model.simple_save(session, str(folder / "saved"), *ends, setup[1])
                return folder / "saved", None, expected
        path = write_graph(folder / "web", graph.as_graph_def()) if self.saved_as == "tfjs" else folder / "model.pb"
        return path, [tensor.name for tensor in outputs], expected

    def _keras_model(self):
        keras = import_module(self.keras)
        inputs = [keras.Input(spec.declared[1:], dtype=spec.dtype, name=f"x{n}") for n, spec in enumerate(self.inputs)]
        model = self.build(keras, *inputs)
        if not isinstance(model, keras.Model):
            model = keras.Model(inputs[0] if len(inputs) == 1 else inputs, model)
        random = np.random.default_rng(0)
        adapted = {id(weight) for layer in model.layers if hasattr(layer, "adapt") for weight in layer.weights}
        for weight in model.weights:
            if id(weight) not in adapted and tf.as_dtype(weight.dtype).is_floating:
                values = random.standard_normal(tuple(weight.shape)) * 0.4
                weight.assign((np.abs(values) + 0.3 if "variance" in weight.name else values).astype(np.float32))
        return model

    def _save_keras(self, folder, feeds):
        model = self._keras_model()
        kind = self.saved_as or ("keras" if self.keras == "keras" else "h5")
        path = folder / f"model.{kind}"
        if kind == "saved_model" and self.keras == "keras":
            model.export(path, verbose=False)
        else:
            model.save(path)
        calls = [[tf.constant(array) for array in arrays] for arrays in feeds]
        return path, None, [tf.nest.flatten(model(x[0] if len(x) == 1 else x, training=False)) for x in calls]


def case(name, build, *inputs, **settings):
    return Case(name, build, inputs, **settings)
