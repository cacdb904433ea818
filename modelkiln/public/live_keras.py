"""Save a Keras model that is in the caller's memory: as a file, or as a graph that is shown to compute the same."""

import contextlib
import inspect
import io
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import Options

_KERAS = ("keras", "tf_keras")
_ROWS = 3
_FREE_SIZES = (32, 45)
_NOTICEABLE = 1e-3  # Of the largest value. A graph may round otherwise than eager code.
_HALF_PRECISION_STEPS = 16


def keras_of(model: object) -> ModuleType | None:
    modules = (sys.modules[name] for name in _KERAS if name in sys.modules)
    return next((keras for keras in modules if isinstance(model, keras.Model)), None)


def input_names(model: Any) -> list[str]:
    """The names of a functional model's inputs. A subclass has none."""
    return [tensor._keras_history[0].name for tensor in getattr(model, "inputs", None) or ()]


def save(model: Any, samples: Path | None, takes_a_dictionary: bool, options: Options, folder: Path) -> Path:
    """A file if Keras can rebuild all of the model from one. Otherwise the graph that predict() would run."""
    keras: Any = keras_of(model)
    if not _has_own_code(model, keras) or keras.backend.backend() != "tensorflow":
        model.save(folder / "model.keras")
        return folder / "model.keras"
    arrays = dict(import_module("numpy").load(samples)) if samples else {}
    specs = _specs(model, arrays, options)
    serve = _endpoint(model, [spec.name for spec in specs], takes_a_dictionary)
    with _left_as_it_was(model):
        archive = keras.export.ExportArchive()
        archive.track(model)
        traced = archive.add_endpoint("serve", serve, specs) or archive.serve  # Keras 2 returns nothing.
        with contextlib.redirect_stdout(io.StringIO()):
            archive.write_out(str(folder / "model"))
    for feed in _feeds(specs, arrays):
        _refuse_a_difference(model, serve, traced, feed)
    return folder / "model"


def _has_own_code(model: Any, keras: Any) -> bool:
    layers = list(model._flatten_layers())
    activations = [
        each for layer in layers for name, each in vars(layer).items() if name.endswith("activation") and callable(each)
    ]
    is_built_in = all(str(each.__module__).partition(".")[0] in _KERAS for each in (*layers, *activations))
    return not is_built_in or any(isinstance(each, keras.layers.Lambda) for each in layers)


def _specs(model: Any, arrays: Mapping[str, Any], options: Options) -> list[Any]:
    spec = sys.modules["tensorflow"].TensorSpec
    if names := input_names(model):
        return [spec(x.shape, x.dtype, name) for name, x in zip(names, model.inputs, strict=True)]
    types = {name: array.dtype.name.replace("float64", "float32") for name, array in arrays.items()}
    if options.inputs and all(entry.shape for entry in options.inputs) and len(options.inputs) >= len(arrays):
        only = next(iter(types.values())) if len(types) == 1 else "float32"
        return [
            spec(
                [size if isinstance(size, int) else None for size in entry.shape or ()],
                entry.dtype or types.get(entry.name, only),
                entry.name,
            )
            for entry in options.inputs
        ]
    if not arrays:
        message = "A subclassed Keras model does not declare its inputs."
        raise ModelkilnError("needs_options", message, "Pass arrays as `samples`, or give each shape in `inputs`.")
    return [spec([None, *array.shape[1:]], types[name], name) for name, array in arrays.items()]


def _endpoint(model: Any, names: list[str], takes_a_dictionary: bool) -> Callable[..., Any]:
    """The model as a function of its inputs in order, whose results are not nested."""
    nest = sys.modules["tensorflow"].nest

    def serve(*tensors: Any) -> Any:
        results = _called(model, dict(zip(names, tensors, strict=True)), takes_a_dictionary)
        if isinstance(results, Mapping):
            return {
                f"{name}_{at}" if nest.is_nested(held) else name: each
                for name, held in results.items()
                for at, each in enumerate(nest.flatten(held))
            }
        flat, outputs = nest.flatten(results), getattr(model, "output_names", None) or ()
        return dict(zip(outputs, flat, strict=True)) if len(set(outputs)) == len(flat) else flat

    return serve


def _called(model: Any, tensors: dict[str, Any], takes_a_dictionary: bool) -> Any:
    """The model's results, with the tensors in the form that its inputs have or its call() names."""
    nest, flat = sys.modules["tensorflow"].nest, list(tensors.values())
    if input_names(model):
        structure = getattr(model, "input", None)
        return model(nest.pack_sequence_as(structure, flat) if nest.is_nested(structure) else flat[0], training=False)
    parameters = inspect.signature(model.call).parameters.values()
    positional = (each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty)
    required = [each.name for each in positional if each.name not in ("training", "mask") or each.name in tensors]
    if len(required) == len(flat) > 1:
        return model(*(map(tensors.get, required) if tensors.keys() == set(required) else flat), training=False)
    if takes_a_dictionary and list(tensors) == required:  # The one key may name the argument, or an entry of it.
        with contextlib.suppress(TypeError):
            return model(flat[0], training=False)
    return model(tensors if takes_a_dictionary else flat if flat[1:] else flat[0], training=False)


@contextlib.contextmanager
def _left_as_it_was(model: Any) -> Iterator[None]:
    """Undo what a call does to the layers that are built: it may set their attributes, and advance their state."""
    tf, layers = sys.modules["tensorflow"], [layer for layer in model._flatten_layers() if layer.built]
    attributes = [dict(vars(layer)) for layer in layers]
    states = [each for layer in layers for each in tf.nest.flatten(getattr(layer, "states", None))]
    variables = [each for each in (*model.non_trainable_variables, *states) if hasattr(each, "assign")]
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for layer, own in zip(layers, attributes, strict=True):
            vars(layer).clear()
            vars(layer).update(own)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def _feeds(specs: list[Any], arrays: Mapping[str, Any]) -> Iterator[list[Any]]:
    """The first samples, and made-up inputs at two sizes."""
    tf, random = sys.modules["tensorflow"], import_module("numpy").random.default_rng(0)
    if len(arrays) == len(specs):
        given = [arrays.get(spec.name, array) for spec, array in zip(specs, arrays.values(), strict=True)]
        if all(array.ndim == len(spec.shape) > 0 for spec, array in zip(specs, given, strict=True)):
            yield [array[: spec.shape[0] or _ROWS] for spec, array in zip(specs, given, strict=True)]
    for free in _FREE_SIZES if all(spec.dtype != tf.string for spec in specs) else ():
        shapes = ([size or (free if axis else _ROWS) for axis, size in enumerate(spec.shape)] for spec in specs)
        yield [2 * random.random(shape) for shape in shapes]


def _refuse_a_difference(model: Any, serve: Callable[..., Any], traced: Any, feed: list[Any]) -> None:
    """Validation sees only the graph. Code that reads a free size in Python gets None while it is traced."""
    tf, numpy = sys.modules["tensorflow"], import_module("numpy")

    def run(function: Callable[..., Any]) -> list[Any]:
        typed = zip(feed, traced.input_signature, strict=True)
        with _left_as_it_was(model), tf.device("CPU"):
            results = function(*(tf.constant(x.astype(spec.dtype.as_numpy_dtype)) for x, spec in typed))
            return [numpy.asarray(each) for each in tf.nest.flatten(results)]

    def agree(one: Any, other: Any) -> bool:
        if one.shape != other.shape or one.dtype.kind != "f":
            return bool(numpy.array_equal(one, other))
        share = max(_NOTICEABLE, _HALF_PRECISION_STEPS * float(numpy.finfo(one.dtype).eps))
        return bool(numpy.allclose(one, other, 0, share * abs(one[numpy.isfinite(one)]).max(initial=0), True))

    try:
        expected, again, actual = run(serve), run(serve), run(traced)
    except (ValueError, TypeError, tf.errors.OpError):  # The model does not take such inputs.
        return
    if all(map(agree, expected, again)) and not all(map(agree, expected, actual)):
        message = f"As a graph, {model.name} computes something else than it does when it is called."
        hint = "Read free sizes with tf.shape(x) or keras.ops.shape(x), and not with x.shape. Or fix the input's sizes."
        raise ModelkilnError("validation_failed", message, hint)
