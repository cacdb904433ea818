"""Write a model and samples that are in the caller's memory to files, and leave both as they were.

The caller has imported the framework already, so nothing here loads one that was not in use.
"""

import contextlib
import inspect
import io
import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.options import Options
from modelkiln.public.request import Paths, as_list, sample_files

_KERAS = ("keras", "tf_keras")


@contextlib.contextmanager
def as_files(model: Any, samples: Any, options: Options) -> Iterator[tuple[Paths, list[Path], Options]]:
    """A model and its samples as paths, with the options that load them. What is in memory is saved meanwhile."""
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as copies:
        is_a_dictionary = isinstance(samples, Mapping)
        if samples is not None and not are_paths(samples):
            samples = save_samples(samples, model, Path(copies, "samples.npz"))
        paths = as_list(samples or None)
        if is_live(model):
            arrays = next((path for _, path in sample_files(paths) if path.suffix == ".npz"), None)
            model, options = save_model(model, arrays, is_a_dictionary, options, Path(copies, "model"))
        yield model, paths, options


def are_paths(samples: object) -> bool:
    """Whether samples name files or folders, and are not arrays."""
    return all(
        isinstance(each, str | os.PathLike) for each in (samples if isinstance(samples, list | tuple) else [samples])
    )


def is_live(model: object) -> bool:
    return bool(_keras_of(model)) or _is_a(model, "torch.nn", "Module")


def save_model(
    model: Any, samples: Path | None, takes_a_dictionary: bool, options: Options, folder: Path
) -> tuple[Path, Options]:
    """The model's file or folder, and the options that it needs."""
    folder.mkdir()
    try:
        if keras := _keras_of(model):
            return _save_keras(model, keras, samples, takes_a_dictionary, folder), options
        cloudpickle = import_module("cloudpickle")
        with _own_modules_by_value(cloudpickle):
            sys.modules["torch"].save(model, folder / "model.pt", pickle_module=cloudpickle)
    except ModelkilnError:
        raise
    except Exception as error:  # Both frameworks raise whatever they trip over.
        hint = "Remove attributes that cannot be saved, such as an open file, or save the model and convert the file."
        raise ModelkilnError("invalid_request", f"The model cannot be copied: {gist(error)}", hint) from error
    return folder / "model.pt", Options.model_validate(options.as_given() | {"code": True})


def save_samples(samples: Any, model: object, path: Path) -> Path:
    """Write arrays or tensors: one, a tuple in the order of the model's inputs, or a dictionary by their names."""
    if not isinstance(samples, Mapping):
        given = samples if isinstance(samples, tuple | list) else [samples]
        names = [*_input_names(model), *(f"input_{number}" for number in range(len(given)))]
        samples = dict(zip(names, given, strict=False))
    numpy = import_module("numpy")
    arrays = {
        str(name): numpy.asarray(each.detach().cpu() if hasattr(each, "detach") else each)
        for name, each in samples.items()
    }
    numpy.savez(path, **{name: array.astype(str) if array.dtype == object else array for name, array in arrays.items()})
    return path


def _is_a(model: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def _keras_of(model: object) -> ModuleType | None:
    return next((sys.modules[name] for name in _KERAS if _is_a(model, name, "Model")), None)


def _input_names(model: Any) -> list[str]:
    if _keras_of(model):
        return [tensor._keras_history[0].name for tensor in getattr(model, "inputs", None) or ()]
    parameters = inspect.signature(model.forward).parameters.values() if is_live(model) else ()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


@contextlib.contextmanager
def _own_modules_by_value(cloudpickle: Any) -> Iterator[None]:
    """Have the code of the caller's own files copied too, since the conversion can import only what is installed."""
    installed = [sysconfig.get_path("stdlib"), *(path for path in sys.path if path.endswith("-packages"))]
    spared = {"__main__", "modelkiln", "torch", *cloudpickle.list_registry_pickle_by_value()}
    own = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name and spared.isdisjoint((name, name.partition(".")[0]))
        if (file := vars(module).get("__file__")) and not any(map(Path(file).is_relative_to, installed))
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _save_keras(model: Any, keras: Any, samples: Path | None, takes_a_dictionary: bool, folder: Path) -> Path:
    """A file if Keras can rebuild all of the model from one. Otherwise the graph that predict() would run."""
    layers = list(model._flatten_layers())
    activations = [
        each for layer in layers for name, each in vars(layer).items() if name.endswith("activation") and callable(each)
    ]
    is_built_in = all(str(each.__module__).partition(".")[0] in _KERAS for each in (*layers, *activations))
    if (
        is_built_in and not any(isinstance(each, keras.layers.Lambda) for each in layers)
    ) or keras.backend.backend() != "tensorflow":
        model.save(folder / "model.keras")
        return folder / "model.keras"
    tf = sys.modules["tensorflow"]
    if names := _input_names(model):
        specs, takes_a_dictionary = (
            [tf.TensorSpec(x.shape, x.dtype, name) for name, x in zip(names, model.inputs, strict=True)],
            False,
        )
    elif samples:
        with import_module("numpy").load(samples) as arrays:
            specs = [
                tf.TensorSpec([None, *x.shape[1:]], x.dtype.name.replace("float64", "float32"), name)
                for name, x in arrays.items()
            ]
    else:
        raise ModelkilnError(
            "needs_options", "A subclassed Keras model does not declare its inputs.", "Pass arrays as `samples`."
        )

    def serve(*tensors: Any) -> Any:
        by_name = {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)}
        results = model(
            by_name if takes_a_dictionary else tensors[0] if len(tensors) == 1 else list(tensors), training=False
        )
        outputs = getattr(model, "output_names", None) or ()
        is_named = not isinstance(results, Mapping) and len(set(outputs)) == len(tf.nest.flatten(results))
        return dict(zip(outputs, tf.nest.flatten(results), strict=True)) if is_named else results

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve, specs)
    with contextlib.redirect_stdout(io.StringIO()):
        archive.write_out(str(folder / "model"))
    return folder / "model"
