"""TFLite's fused and custom operators. The sweep has their many settings."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from tests.support import assert_close, convert, noise
from tests.sweep.tflite_builder import Builder
from tests.sweep.tflite_cases import CASES
from tests.sweep.tflite_mediapipe import Pooling, Transposed

SETTINGS = """
    float-lstm-cifg-peepholes-projection-norm dynamic-bidirectional-lstm float-rnn-RELU-rank-3 float-lstm-unrolled
    float-mediapipe-unpool-free-same-k33-s33 float-post-process-of-2-classes float-variable-in-a-loop
"""


def saved(folder, build, *shape):
    builder = Builder()
    x = builder.tensor(shape)
    (folder / "model.tflite").write_bytes(builder.serialised([x], list(build(builder, x))))
    return folder / "model.tflite"


def row_by_row(path, rows):
    return np.concatenate([Interpreter(str(path)).get_signature_runner()(x0=row[None])["y0"] for row in rows])


@pytest.mark.parametrize("name", SETTINGS.split())
def test_the_setting_is_right(name):
    assert CASES[name].judge() == ("right", "")


@pytest.mark.parametrize(("steps", "operator"), [(1, "LSTM"), (10, "LSTM"), (24, "Scan")])
def test_an_lstm_starts_from_the_zero_state_and_is_a_scan_only_if_its_clip_can_be_reached(tmp_path, steps, operator):
    path = saved(tmp_path, CASES["float-lstm-clipped-to-10"].build, -1, steps, 5)

    result = convert(path).passed()

    assert_close(result.only_output(noise(3, steps, 5)), row_by_row(path, noise(3, steps, 5)))
    assert max(result.report.validation.batch_sizes) > 1  # The state has one row, whatever the input declares.
    assert (operator in result.operators, "zero state" in result.said) == (True, True)
    assert any("one time step" in warning for warning in result.report.warnings) == (steps == 1)


def test_mediapipes_operators_give_what_their_kernels_in_xnnpack_give(tmp_path):
    def decoder(builder, x):
        (spread,) = Pooling((2, 2), (2, 2), pads=False, unpools=True)(builder, x)
        return Transposed((4, 3), (2, 2), pads=True)(builder, spread)

    path = saved(tmp_path, decoder, 1, 6, 8, 2)

    result = convert(path).passed()

    assert_close(result.only_output(noise(3, 6, 8, 2)), row_by_row(path, noise(3, 6, 8, 2)))
    assert [edit.kind for edit in result.report.edits if edit.changes_reference] == ["compatibility"]


@pytest.mark.parametrize(
    ("operator", "mentions"),
    [
        ("edgetpu-custom-op", ["Edge TPU", "edgetpu_compiler"]),
        ("ethos-u", ["Ethos-U", "Vela"]),
        ("TransformLandmarks", ["MediaPipe"]),
        ("MaxUnpooling2D", ["operands"]),
        ("OwnOperator", ["SavedModel"]),
    ],
)
def test_another_custom_operator_is_refused_with_its_owner(tmp_path, operator, mentions):
    path = saved(tmp_path, lambda builder, x: builder.add(operator, [x], [builder.tensor([1, 4])]), 1, 4)
    convert(path).failed("unsupported_op", operator, *mentions)
