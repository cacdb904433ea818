"""TFLite_Detection_PostProcess, the custom operator that ends an SSD."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tests.sweep.case import among, case, real, whole
from tests.sweep.tflite_builder import BuiltCase
from tests.sweep.tflite_case import LiteCase

_BOXES, _CLASSES, _DETECTIONS = 24, 3, 5
_ANCHORS = np.random.default_rng(0).uniform(0.2, 0.6, (_BOXES, 4)).astype(np.float32)
_OPTIONS = {
    "max_detections": _DETECTIONS,
    "max_classes_per_detection": 1,
    "num_classes": _CLASSES,
    "nms_score_threshold": -100.0,
    "nms_iou_threshold": 0.5,
    **{f"{name}_scale": scale for name, scale in zip("yxhw", (10.0, 9.0, 5.0, 4.0), strict=True)},
}


def _with_the_right_ends(boxes, scores):
    """A model with the operator's inputs, anchors and outputs, which the converter can write."""
    first = scores[:, :_DETECTIONS]
    return [(boxes + _ANCHORS)[:, :_DETECTIONS], first[..., 0], first[..., 1], first[:, 0, 0]]


def _as_post_process(**options):
    def edit(model):
        main, signature = model.subgraphs[0], model.signatureDefs[0]
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
        code.customCode, model.operatorCodes, main.operators = b"TFLite_Detection_PostProcess", [code], [operator]
        anchors = next(number for number, tensor in enumerate(main.tensors) if list(tensor.shape) == [_BOXES, 4])
        inputs, operator.outputs = (
            [entry.tensorIndex for entry in sorted(side, key=lambda entry: entry.name)]
            for side in (signature.inputs, signature.outputs)
        )
        operator.inputs, operator.customOptions = [*inputs, anchors], list(flexbuffers.Dumps(_OPTIONS | options))

    return edit


@dataclass(frozen=True)
class _Detector(LiteCase):
    """A setting whose lists count only up to the number of detections. LiteRT may leave the rest unwritten."""

    rows_each: int = 1

    def _save(self, folder, feeds):
        path, outputs, expected = super()._save(folder, feeds)
        for *lists, count in expected or ():
            for each in lists:
                each.values[:, int(count.values.item()) * self.rows_each :] = 0
                for surplus in range(_CLASSES, self.rows_each):
                    each.values[:, surplus :: self.rows_each] = 0
        return path, outputs, expected


class _BuiltDetector(_Detector, BuiltCase):
    """Such a setting that is written operator by operator."""


def _post_process(model, boxes, scores, options, is_quantised=False):
    """As the first converter wrote it: with no shapes for its results, and perhaps with uint8 operands."""
    anchors = model.constant(_ANCHORS, *("uint8", 1 / 256) * is_quantised)
    for number, scale, zero in ((boxes, 1 / 64, 120), (scores, 1 / 256, 0)) * is_quantised:
        model.main.tensors[number].quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero])
    results = [model.tensor([]) for _ in range(4)]
    return model.add("TFLite_Detection_PostProcess", [boxes, scores, anchors], results, flexbuffers.Dumps(options))


def _built(name, coordinates=4, is_quantised=False, **options):
    build = partial(_post_process, options=_OPTIONS | options, is_quantised=is_quantised)
    inputs = real(1, _BOXES, coordinates, within=(-2, 2)), real(1, _BOXES, _CLASSES + 1, within=(0, 1))
    if is_quantised:
        inputs = [whole(*spec.shape, within=(0, 255), dtype="uint8") for spec in inputs]
    rows_each = 1 if options.get("use_regular_nms") else options.get("max_classes_per_detection", 1)
    return _BuiltDetector.of(case(f"post-process-{name}", build, *inputs), rows_each=rows_each)


def _setting(name, scores, **options):
    model = case(f"post-process-{name}", _with_the_right_ends, real(1, _BOXES, 4, within=(-2, 2)), scores)
    return _Detector.of(model, edit=_as_post_process(**options))


def post_processing():
    scores, tied = real(1, _BOXES, _CLASSES + 1, within=(0, 1)), among([0, 0.25, 0.5], 1, _BOXES, _CLASSES + 1)
    regular = {"use_regular_nms": True, "detections_per_class": 2}
    yield _setting("fast", scores)
    yield _setting("fast-without-background", real(1, _BOXES, _CLASSES, within=(0, 1)))
    yield _setting("fast-with-ties", tied)
    yield _setting("fast-with-few-left", scores, nms_score_threshold=0.97)
    yield _setting("regular", scores, **regular)
    yield _setting("regular-at-the-threshold", tied, **regular, nms_score_threshold=0.5)
    yield _setting("regular-with-none-left", scores, **regular, nms_score_threshold=1.5)
    for count in (2, _CLASSES + 2):
        yield _built(f"of-{count}-classes", max_classes_per_detection=count)
        yield _built(f"of-{count}-classes-with-few-left", max_classes_per_detection=count, nms_score_threshold=0.97)
    yield _built("regular-of-2-classes", **regular, max_classes_per_detection=2)
    yield _built("regular-by-default", use_regular_nms=True, max_detections=30, nms_score_threshold=0.6)
    yield _built("with-keypoints", coordinates=10)
    yield _built("of-uint8", is_quantised=True, nms_score_threshold=0.5)
    yield _built("regular-of-uint8", is_quantised=True, **regular, nms_score_threshold=0.5)
