"""The original for a TFLite upload: the file itself in LiteRT, or its twin if it has hybrid layers."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.contract.errors import ModelkilnError, gist
from modelkiln.contract.options import Options
from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.original import Original, Untouched
from modelkiln.conversion.core.relaxed_shapes import RelaxedShapes
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.tensorflow.tflite.interpreter import open_interpreter
from modelkiln.conversion.sources.tensorflow.tflite.selection import USE_ITS_SOURCE
from modelkiln.conversion.sources.tensorflow.tflite.twin_files import TwinFiles, UploadWithCopy
from modelkiln.conversion.sources.tensorflow.tflite.undefined_results import UndefinedResults

_Details = list[tuple[str, dict[str, Any]]]


class TfliteOriginal(Original):
    """One of the file's signatures, or its first subgraph if it has none. `stand_in` runs in the file's place.

    If it `has_state` in variable tensors, each call starts from the first state.
    """

    undefined: UndefinedResults | None = None

    def __init__(
        self, file: File, signature_def: Any, options: Options, stand_in: Path | None = None, *, has_state: bool
    ) -> None:
        self._path, self._signature_def, self._has_state = stand_in or file.path, signature_def, has_state
        try:
            self._open_interpreter()
        except ValueError as error:
            raise file.damaged(gist(error)) from error
        if signature_def:
            saved_inputs = _in_saved_order(self._by_signature.get_input_details(), signature_def.inputs)
            saved_outputs = _in_saved_order(self._by_signature.get_output_details(), signature_def.outputs)
        else:
            saved_inputs = [(detail["name"], detail) for detail in self._interpreter.get_input_details()]
            saved_outputs = [(detail["name"], detail) for detail in self._interpreter.get_output_details()]
        declared = {name for name, _ in saved_inputs + saved_outputs}
        inputs = _named_apart(saved_inputs, "input", (), declared)
        outputs = _named_apart(saved_outputs, "output", inputs, declared)
        self._own_names = dict(zip(inputs | outputs, (name for name, _ in saved_inputs + saved_outputs), strict=True))
        asked = [match_name(name, outputs, "output") for name in options.outputs]
        outputs = {name: outputs[name] for name in asked or outputs}
        self.new_names = [name for name in inputs | outputs if name != self._own_names[name]]
        self.input_tensors = {name: int(detail["index"]) for name, detail in inputs.items()}
        self.output_tensors = {name: int(detail["index"]) for name, detail in outputs.items()}
        input_specs = [_spec(*entry) for entry in inputs.items()]
        if has_state and self._state_fixes_the_batch(inputs):
            for spec in (spec for spec in input_specs if spec.shape):
                spec.shape = [int(inputs[spec.name]["shape"][0]), *(spec.shape or ())[1:]]
        relaxed = RelaxedShapes(input_specs, options)
        output_specs = [_spec(*entry) for entry in outputs.items()]
        self.signature = Signature(relaxed.inputs, output_specs, saved_shapes=relaxed.saved_shapes)

    def _open_interpreter(self) -> None:
        self._interpreter, key = open_interpreter(self._path), self._signature_def and self._signature_def.signatureKey
        self._by_signature = self._signature_def and self._interpreter.get_signature_runner(key.decode())

    def _state_fixes_the_batch(self, inputs: dict[str, dict[str, Any]]) -> bool:
        """Whether a batch that is declared free cannot grow. LiteRT does not resize state tensors with the inputs."""
        saved = {name: np.zeros(detail["shape"], detail["dtype"]) for name, detail in inputs.items()}
        free = [name for name, detail in inputs.items() if list(detail["shape_signature"][:1]) == [-1]]

        def runs(feed: Tensors) -> bool:
            try:
                self.run(feed, [])
            except RunError:
                return False
            return True

        return bool(free) and runs(saved) and not runs(saved | {name: saved[name].repeat(2, 0) for name in free})

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        try:
            if self._has_state:  # `reset_all_variables` reaches only the first subgraph.
                self._open_interpreter()
            results = (self._run_signature if self._by_signature else self._run_first_subgraph)(feed, names)
        except (RuntimeError, ValueError) as error:
            raise RunError(gist(error)) from error
        if self.undefined:
            self.undefined.exclude(self._interpreter, results)
        return results

    def _run_signature(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        results = self._by_signature(**feed)
        return {name: np.asarray(results[self._own_names[name]]) for name in names}

    def _run_first_subgraph(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        interpreter = self._interpreter
        for name, number in self.input_tensors.items():
            interpreter.resize_tensor_input(number, feed[name].shape)
        interpreter.allocate_tensors()
        for name, number in self.input_tensors.items():
            interpreter.set_tensor(number, feed[name])
        interpreter.invoke()
        return {name: np.asarray(interpreter.get_tensor(self.output_tensors[name])) for name in names}


class TwinOriginal(TfliteOriginal):
    """The original for a file with hybrid layers: its twin, which computes them in float."""

    def __init__(self, file: File, signature_def: Any, options: Options, files: TwinFiles, *, has_state: bool) -> None:
        super().__init__(file, signature_def, options, files.twin, has_state=has_state)
        self._open = partial(TfliteOriginal, file, signature_def, options, has_state=has_state)
        self._copy = files.copy

    def untouched(self) -> Untouched:
        upload, copy = self._open(), self._open(self._copy)
        upload.undefined = copy.undefined = self.undefined
        return Untouched(UploadWithCopy(upload, copy), differs_because="TFLite rounds activations to eight bits")


def _in_saved_order(details: dict[str, dict[str, Any]], entries: Any) -> _Details:
    return [(entry.name.decode(), details[entry.name.decode()]) for entry in entries or ()]


def _named_apart(
    details: _Details, side: str, taken: Collection[str], declared: Collection[str]
) -> dict[str, dict[str, Any]]:
    """Give each a name of its own. TFLite goes by number, and ONNX has one namespace for inputs and outputs.

    A new name is never one of those that the file has `declared`, which would then stand for another tensor.
    """
    named: dict[str, dict[str, Any]] = {}
    for number, (saved, detail) in enumerate(details):
        name = f"{saved}_{side}" if saved in taken else saved or f"{side}_{number}"
        while name in named or name in taken or (name != saved and name in declared):
            name += f"_{number}"
        named[name] = detail
    return named


def _spec(name: str, detail: dict[str, Any]) -> TensorSpec:
    dtype = np.dtype(detail["dtype"])
    if dtype.kind in "SO":
        raise ModelkilnError("unsupported_op", f"{name} holds strings, which a TFLite export cannot.", USE_ITS_SOURCE)
    return TensorSpec(
        name=name, dtype=dtype.name, shape=[size if size > 0 else None for size in detail["shape_signature"].tolist()]
    )
