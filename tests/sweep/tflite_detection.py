"""TFLite_Detection_PostProcess, the custom operator that ends an SSD."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tests.sweep.case import among, case, real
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


class _Detector(LiteCase):
    """A setting whose lists count only up to the number of detections. LiteRT may leave the rest unwritten."""

    def _save(self, folder, feeds):
        path, outputs, expected = super()._save(folder, feeds)
        for *lists, count in expected or ():
            for each in lists:
                each.values[:, int(count.values.item()) :] = 0
        return path, outputs, expected


def _setting(name, scores, refused=None, **options):
    model = case(f"post-process-{name}", _with_the_right_ends, real(1, _BOXES, 4, within=(-2, 2)), scores)
    return _Detector.of(model, edit=_as_post_process(**options), refused=refused)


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
    yield _setting("of-two-classes", scores, "Detection_PostProcess", max_classes_per_detection=2)
