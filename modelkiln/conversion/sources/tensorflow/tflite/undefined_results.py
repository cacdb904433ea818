"""Results that LiteRT takes from whatever was in memory, and that therefore cannot serve as a reference."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flatbuffers import flexbuffers  # type: ignore[import-untyped]

from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.sources.tensorflow.tflite import flatbuffer


class UndefinedResults:
    """The places where that happens in the chosen signature, whose subgraph `model` has first.

    TFLite_Detection_PostProcess leaves the rows after its last detection unwritten, as it does those for more classes
    than there are. ATAN2 does not check that its operands have one shape.
    """

    def __init__(self, model: Any, outputs: Mapping[str, int], subgraph: int) -> None:
        self._subgraph = subgraph  # Its number in the file.
        self._operand_pairs = [list(operator.inputs) for operator in flatbuffer.main_operators(model, "ATAN2")]
        self.detection_lists = {  # The outputs that list detections, with the operator that makes each.
            name: operator
            for operator in flatbuffer.main_operators(model, "TFLite_Detection_PostProcess")
            for name, number in outputs.items()
            if number in operator.outputs[:-1] and operator.outputs[-1] in model.subgraphs[0].outputs
        }

    def exclude(self, interpreter: Any, results: Tensors) -> None:
        """Zero the unwritten rows of a call's results. Raises `RunError` if the whole call was undefined."""
        if self._operand_pairs:
            shapes = {each["index"]: list(each["shape"]) for each in interpreter.get_tensor_details(self._subgraph)}
            if any(shapes[first] != shapes[second] for first, second in self._operand_pairs):
                raise RunError("The operands of ATAN2 differ in shape.")
        for name in results.keys() & self.detection_lists:
            operator, rows = self.detection_lists[name], np.arange(results[name].shape[1])
            count = interpreter.get_tensor(int(operator.outputs[-1]), self._subgraph).item()
            options = flexbuffers.Loads(bytes(operator.customOptions))
            rows_each = 1 if options.get("use_regular_nms") else options["max_classes_per_detection"]
            results[name][:, (rows >= count * rows_each) | (rows % rows_each >= options["num_classes"])] = 0
