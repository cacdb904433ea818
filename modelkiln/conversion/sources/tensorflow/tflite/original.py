"""The original for a TFLite upload: the file itself in LiteRT, or its twin if it has hybrid layers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from modelkiln.conversion.core.runner import Intermediate
from modelkiln.conversion.core.signature import Signature
from modelkiln.conversion.core.state import State
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.recognise.found import File
from modelkiln.conversion.sources.tensorflow.tflite.interpreter import open_interpreter
from modelkiln.conversion.sources.tensorflow.tflite.selection import USE_ITS_SOURCE
from modelkiln.conversion.sources.tensorflow.tflite.twin_files import TwinFiles, UploadWithCopy
from modelkiln.conversion.sources.tensorflow.tflite.undefined_results import UndefinedResults
from modelkiln.conversion.sources.tensorflow.tflite.upstream import Scores

_Details = list[tuple[str, dict[str, Any]]]


@dataclass(frozen=True)
class Memory:
    """What is known of a file in which the interpreter keeps something between calls."""

    # By the number of a tensor that is assigned to a variable, the only shape with which LiteRT reads it back.
    read_shapes: Mapping[int, list[int]] = field(default_factory=dict)


class TfliteOriginal(Original):
    """One of the file's signatures, or its first subgraph if it has none. `stand_in` runs in the file's place.

    What the interpreter keeps in `memory` is forgotten before each call, until `keep_state` is called.
    """

    undefined: UndefinedResults | None = None

    def __init__(
        self, file: File, signature_def: Any, options: Options, stand_in: Path | None = None, *, memory: Memory | None
    ) -> None:
        self._path, self._signature_def, self._memory = stand_in or file.path, signature_def, memory
        self._subgraph = signature_def.subgraphIndex if signature_def else 0
        self._keeps_state = False
        self._scores: Mapping[str, Scores] = {}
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
        if memory and self._state_fixes_the_batch(inputs):
            for spec in (spec for spec in input_specs if spec.shape):
                spec.shape = [int(inputs[spec.name]["shape"][0]), *(spec.shape or ())[1:]]
        relaxed = RelaxedShapes(input_specs, options)
        output_specs = [_spec(*entry) for entry in outputs.items()]
        self.signature = Signature(relaxed.inputs, output_specs, saved_shapes=relaxed.saved_shapes)

    def _open_interpreter(self) -> None:
        self._interpreter = open_interpreter(self._path, keeps_intermediates=bool(self._scores))
        key = self._signature_def and self._signature_def.signatureKey
        self._by_signature = self._signature_def and self._interpreter.get_signature_runner(key.decode())

    def keep_state(self, state: Sequence[State], scores: Mapping[str, Scores]) -> None:
        """From now on, let each call go on from the last. `scores` has the tensor upstream of each output with one."""
        self.signature, self._scores, self._keeps_state = replace(self.signature, state=state), scores, True
        self.reset()

    def reset(self) -> None:
        if self._memory:  # `reset_all_variables` reaches neither resource variables nor any subgraph but the first.
            self._open_interpreter()

    def upstream_of(self, output: str) -> Sequence[Intermediate]:
        scores = self._scores.get(output)
        return [Intermediate(scores.name, scores.is_decisive)] if scores else []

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
            if not self._keeps_state:
                self.reset()
            results = self._call(feed, names)
        except (RuntimeError, ValueError) as error:
            raise RunError(gist(error)) from error
        if self.undefined:
            self.undefined.exclude(self._interpreter, results)
        return results

    def _call(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        """Make one call. Scores in the feed change the outputs that follow from them, and not the state."""
        inner = {scores.name: scores.number for scores in self._scores.values()}
        inputs = {name: array for name, array in feed.items() if name not in inner}
        run = self._run_signature if self._by_signature else self._run_first_subgraph
        results = run(inputs, [name for name in names if name not in inner])
        self._check_assigned_shapes()
        for name in names:
            if name in inner:
                results[name] = np.asarray(self._interpreter.get_tensor(inner[name], self._subgraph))
            elif (scores := self._scores.get(name)) and scores.name in feed:
                results[name] = scores.output_for(feed[scores.name])
        return {name: results[name] for name in names}

    def _check_assigned_shapes(self) -> None:
        """LiteRT lets a variable take any shape, and then reads a part of it, or past its end."""
        if not self._memory or not (wanted := self._memory.read_shapes):
            return
        for detail in self._interpreter.get_tensor_details(self._subgraph):
            if (shape := detail["shape"].tolist()) != wanted.get(detail["index"], shape):
                raise RunError(f"A variable of the shape {wanted[detail['index']]} is assigned a tensor of {shape}.")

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

    def __init__(
        self, file: File, signature_def: Any, options: Options, files: TwinFiles, *, memory: Memory | None
    ) -> None:
        super().__init__(file, signature_def, options, files.twin, memory=memory)
        self._open = partial(TfliteOriginal, file, signature_def, options, memory=memory)
        self._copy = files.copy

    def untouched(self) -> Untouched:
        upload, copy = self._open(), self._open(self._copy)
        upload.undefined = copy.undefined = self.undefined
        for each in (upload, copy) if self._keeps_state else ():
            each.keep_state(self.signature.state, {})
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
        raise ModelkilnError(
            "unsupported_op", f"{name} holds strings, which cannot be converted from TFLite.", USE_ITS_SOURCE
        )
    return TensorSpec(
        name=name, dtype=dtype.name, shape=[size if size > 0 else None for size in detail["shape_signature"].tolist()]
    )
