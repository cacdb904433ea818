"""Give Keras the author's own layers and functions, where the option `code` allows that."""

import builtins
import codecs
import dis
import marshal
import sys
from collections.abc import Iterator
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any

import tensorflow as tf

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.core.sample_files import read_arrays
from modelkiln.conversion.recognise import FoundModel
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.keras.architecture import (
    Config,
    activations_of,
    dictionaries_in,
    is_from_keras,
    layers_in,
)
from modelkiln.conversion.sources.tensorflow.keras.safety import EXPORT_A_SAVED_MODEL
from modelkiln.conversion.sources.uploaded_code import UploadedCode

_MODULES = {"tf": "tensorflow", "np": "numpy", **{name: name for name in ("keras", "math", "numpy", "tensorflow")}}
_PARTS_OF_KERAS = {"K": "backend", **{name: name for name in ("activations", "backend", "layers", "ops")}}


def own_objects(architecture: Config, keras: Any, found: FoundModel, context: Context) -> dict[str, Any]:
    """The uploaded classes and functions that the architecture names, as Keras's `custom_objects`."""
    if keras.__name__ == "tf_keras":
        _stand_for_keras(keras)
    code = UploadedCode(found, context)
    if code.builder:
        hint = 'Name only the file, as in {"code": "layers.py"}, and upload what model.save() writes.'
        raise ModelkilnError(
            "invalid_options",
            "A Keras file already describes how its model is built, so `code` cannot name a builder.",
            hint,
        )
    named, own = code.named_module(), {}
    _supply_globals(keras, code, context)
    for key, module, is_keras_own in _names_in(architecture, keras):
        name = key.rpartition(">")[2]
        # Without a word from the caller, some file's namesake does not replace what Keras has.
        each = getattr(named, name, None) if is_keras_own else code.find(name, module)
        if callable(each) and str(getattr(each, "__module__", "")).partition(".")[0] not in ("keras", "tf_keras"):
            own[key] = own[name] = each
    return {**own, **keras.utils.get_custom_objects()}


def _names_in(architecture: Config, keras: Any) -> Iterator[tuple[str, str | None, bool]]:
    """Each class and function that it names and that may be the author's, its module, and whether Keras has one."""

    def is_known(name: str) -> bool:
        return any(hasattr(part, name) for part in (keras.layers, keras.activations, keras.models))

    for entry in dictionaries_in(architecture):
        name = (
            entry.get("config")
            if entry.get("class_name") == "function"
            else entry.get("registered_name") or entry.get("class_name")
        )
        if isinstance(name, str) and not ("module" in entry and is_from_keras(entry)):
            yield name, entry.get("module"), "module" not in entry and is_known(name)
        if entry.get("function_type") == "function":  # A Lambda of Keras 2.
            yield entry["function"], entry.get("module"), False
    for layer in layers_in(architecture):
        yield from ((name, None, is_known(name)) for name in activations_of(layer))


def _stand_for_keras(keras: Any) -> None:
    """Code that was written for Keras 2 imports it as `keras` or `tensorflow.keras`, which are now Keras 3."""
    for name in [
        name for name in sys.modules if name.partition(".")[0] == "keras" or name.startswith("tensorflow.keras")
    ]:
        del sys.modules[name]
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "tf_keras":
            rest = name.removeprefix("tf_keras")
            sys.modules[f"keras{rest}"] = sys.modules[f"tensorflow.keras{rest}"] = module
    tf.keras = keras


def _supply_globals(keras: Any, code: UploadedCode, context: Context) -> None:
    """A Lambda is saved without the names around it, such as `tf`, so Keras cannot run most of those that it loads."""
    utilities: Any = import_module(
        f"{keras.__name__}.src.utils.{'python_utils' if keras.__name__ == 'keras' else 'generic_utils'}"
    )
    usual_load = utilities.func_load

    def global_called(name: str) -> Any:
        if (own := code.find(name)) is not None:
            return own
        if name in _MODULES or hasattr(builtins, name):
            return import_module(_MODULES[name]) if name in _MODULES else getattr(builtins, name)
        if part := getattr(tf.keras, _PARTS_OF_KERAS.get(name, ""), None):
            summary = f"A Lambda's {name} is taken to be keras.{_PARTS_OF_KERAS[name]}. A file in `code` can define it."
            context.findings.record(Edit.assumed("code", summary, "The model's file holds only the name.", [name]))
            return part
        message = (
            f"A Lambda uses {name} from the script that made it, and the model's file does not hold its definition."
        )
        raise ModelkilnError(
            "missing_files", message, f"Upload a Python file that defines {name}, and name it in `code`.", name=name
        )

    def load(saved: Any, defaults: Any = None, closure: Any = None, globs: Any = None) -> FunctionType:
        compiled = _of_this_python(saved[0] if isinstance(saved, list | tuple) else saved)
        function: FunctionType = usual_load(
            saved, defaults, closure, {name: global_called(name) for name in _globals_in(compiled)}
        )
        return function

    utilities.func_load = load


def _of_this_python(encoded: str) -> CodeType:
    """A function's code. That of another Python may load, and would then compute something else or crash."""
    try:
        code = marshal.loads(saved := codecs.decode(encoded.encode("ascii"), "base64"))
        # Each Python clears its own inline caches in `co_code`, and lacks some of the others' instructions.
        if code.co_code in saved and not any(dis.opname[each].startswith("<") for each in code.co_code[::2]):
            return code  # type: ignore[no-any-return]
    except (ValueError, EOFError, TypeError, AttributeError):
        pass
    message = f"A Lambda holds bytecode that was not written by Python 3.{sys.version_info.minor}, which runs here."
    raise ModelkilnError("unsupported_op", message, EXPORT_A_SAVED_MODEL)


def _globals_in(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _globals_in(inner) if isinstance(inner, CodeType) else ()


def with_inputs(model: Any, architecture: Config, keras: Any, context: Context) -> Any:
    """The model, inside a functional one if it is a subclass, which has no inputs of its own."""
    if getattr(model, "inputs", None):
        return model
    asked, samples = context.options.inputs, read_arrays(context.samples)
    built = (architecture.get("build_config") or {}).get("input_shape")
    if asked and all(entry.shape for entry in asked):
        specs = [(entry.name, entry.shape or [], entry.dtype or "float32") for entry in asked]
    elif samples:
        specs = [
            (name, list(array.shape), array.dtype.name.replace("float64", "float32")) for name, array in samples.items()
        ]
    elif isinstance(built, list) and all(size is None or isinstance(size, int) for size in built):
        specs = [("input", built, "float32")]
        summary = (
            f"Took {model.name}'s input to be float32, of the shape that it was built for. Use `inputs` to change that."
        )
        context.findings.record(
            Edit.assumed("declared_shape", summary, "A subclassed model does not save its input's type.", ["input"])
        )
    else:
        hint = (
            'Send arrays as `samples`, or describe each input: {"inputs": [{"name": "x", "shape": ["batch", 28, 28]}]}.'
        )
        raise ModelkilnError(
            "needs_options", f"{model.name} is a subclassed model, so its file does not describe its inputs.", hint
        )
    inputs = {
        name: keras.Input([size if isinstance(size, int) else None for size in shape[1:]], dtype=dtype, name=name)
        for name, shape, dtype in specs
    }
    given = (
        inputs
        if isinstance(built, dict)
        else next(iter(inputs.values()))
        if len(inputs) == 1
        else list(inputs.values())
    )
    results = model(given)
    if isinstance(results, dict):
        results = [keras.layers.Identity(name=str(name))(result) for name, result in results.items()]
    return keras.Model(list(inputs.values()), results)
