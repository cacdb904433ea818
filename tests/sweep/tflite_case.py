"""One setting of the TFLite sweep: TensorFlow's converter writes the file, and LiteRT gives the expected results."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils
from tensorflow.lite.python.convert_phase import ConverterError

from tests.sweep.case import Case

NOT_IN_TFLITE = "not in TFLite"  # The outcome if TensorFlow's converter has no built-in operators for a setting.
_SMALLER = {"optimizations": [tf.lite.Optimize.DEFAULT]}
_PER_TENSOR = {"_experimental_disable_per_channel": True}
# The converter's settings for each way to store a model. Those with "int" in their names are calibrated.
STORAGE = {
    "float": {},
    "float16": _SMALLER,
    "dynamic": _SMALLER,
    "dynamic-per-tensor": _SMALLER | _PER_TENSOR,
    "int8": _SMALLER,
    "int8-per-tensor": _SMALLER | _PER_TENSOR,
    "int8-ends": _SMALLER | {"inference_input_type": tf.int8, "inference_output_type": tf.int8},
    "uint8-ends": _SMALLER | {"inference_input_type": tf.uint8, "inference_output_type": tf.uint8},
    "int16": _SMALLER,
}
_STEPS = 2  # LiteRT's integer kernels round twice where ONNX rounds once.
_DYNAMIC_GAP = 0.03  # Of the largest value. The file rounds its activations to eight bits, and the result does not.


class Expected(NamedTuple):
    values: np.ndarray
    gap: float  # How far quantisation lets a right result be from them.


@dataclass(frozen=True)
class LiteCase(Case):
    storage: str = "float"
    edit: Callable | None = None  # Changes the flatbuffer into one that other converters write.

    @classmethod
    def of(cls, case, storage="float", **settings):
        own = {field.name: getattr(case, field.name) for field in fields(case)}
        return cls(**own | {"name": f"{storage}-{case.name}", "storage": storage, "needs_retry": False} | settings)

    def judge(self):
        try:
            return super().judge()
        except ConverterError:
            return NOT_IN_TFLITE, ""

    def _save(self, folder, feeds):
        model = flatbuffer_utils.read_model_from_bytearray(bytearray(self._converted(feeds)))
        if self.edit:
            self.edit(model)
        flatbuffer_utils.write_model(model, str(path := folder / "model.tflite"))
        if self.refused:
            return path, None, None
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        steps, expected = _output_steps(model), []
        for arrays in feeds:  # Each on a new interpreter, in which recurrent layers start from the zero state.
            runner = Interpreter(str(path), experimental_op_resolver_type=kernels).get_signature_runner(
                "serving_default"
            )
            for name, detail in runner.get_input_details().items():
                arrays[int(name[1:])] = _quantised(arrays[int(name[1:])], detail)
            results = runner(**{name: arrays[int(name[1:])] for name in runner.get_input_details()})
            expected.append([Expected(results[name], self._gap(results[name], steps[name])) for name in sorted(steps)])
        return path, sorted(steps), expected

    def _converted(self, feeds):
        module = tf.Module()
        module.layers = self.keras and self._keras_model()

        def named(*x):
            results = module.layers(x[0] if len(x) == 1 else list(x)) if self.keras else self.build(*x)
            return {f"y{number}": tensor for number, tensor in enumerate(tf.nest.flatten(results))}

        specs = [tf.TensorSpec(spec.declared, spec.dtype, f"x{number}") for number, spec in enumerate(self.inputs)]
        module.serve = tf.function(named, input_signature=specs, autograph=False)
        converter = tf.lite.TFLiteConverter.from_concrete_functions([module.serve.get_concrete_function()], module)
        vars(converter).update(STORAGE[self.storage])
        if self.storage == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if self.storage == "int16":
            converter.target_spec.supported_ops = [
                tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
            ]
        if "int" in self.storage:
            # Calibrated on a narrower range, the largest values saturate, and do not fall halfway between two steps.
            narrower = [array * np.float32(0.93) if array.dtype.kind == "f" else array for array in feeds[0]]
            converter.representative_dataset = lambda: [{f"x{n}": array for n, array in enumerate(narrower)}]
        return converter.convert()

    def _gap(self, values, step):
        return _DYNAMIC_GAP * np.abs(values).max() if self.storage.startswith("dynamic") else _STEPS * step

    def _compare(self, actual, wanted):
        if not wanted.gap:
            return super()._compare(actual, wanted.values)
        assert actual.dtype == wanted.values.dtype
        return np.testing.assert_allclose(
            actual.astype(float), wanted.values.astype(float), rtol=1e-5, atol=wanted.gap, strict=True
        )


def _quantised(array, detail):
    scale, zero = detail["quantization"]
    if not scale or array.dtype.kind != "f":
        return array
    limits = np.iinfo(detail["dtype"])
    return np.clip(np.round(array / scale + zero), limits.min, limits.max).astype(detail["dtype"])


def _output_steps(model):
    """Each output's quantisation step, or 0."""
    main = model.subgraphs[0]
    sources = {
        operator.outputs[0]: operator.inputs[0]
        for operator in main.operators
        if flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex) == "DEQUANTIZE"
    }

    def step(number):
        quantisation = main.tensors[sources.get(number, number)].quantization
        if quantisation is None or quantisation.scale is None:
            return 0
        return quantisation.scale.max() if number in sources else 1

    return {entry.name.decode(): step(entry.tensorIndex) for entry in model.signatureDefs[0].outputs}
