"""The options behind tf2onnx's flags."""

import pytest
import tensorflow as tf
import torch

from tests.conversion.graphs import frozen, new_graph, placeholder, v1
from tests.support import assert_close, convert, noise


def pooled(image):
    return tf.nn.max_pool2d(tf.nn.conv2d(image, noise(3, 3, 3, 2), 1, "SAME"), 2, 2, "VALID")


@pytest.fixture
def graph(tmp_path):
    return frozen(tmp_path, pooled, 1, 8, 6, 3)


def test_channels_first_ends_leave_no_transpose_and_samples_use_the_new_form(graph):
    images = noise(9, 3, 8, 6)
    options = {
        "inputs_as_nchw": "x",
        "outputs_as_nchw": "map",
        "rename_inputs": "image",
        "rename_outputs": {"y": "map"},
    }

    result = convert(graph, {"image": images}, inputs="x:0[-1,8,6,3]", **options).passed()

    assert [(spec.name, spec.shape) for spec in (*result.report.inputs, *result.report.outputs)] == [
        ("image", ["batch", 3, 8, 6]),
        ("map", ["batch", 2, 4, 3]),
    ]
    assert result.operators == ["Conv", "MaxPool"]
    assert_close(result.only_output(images), pooled(images.transpose(0, 2, 3, 1)).numpy().transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        ({"rename_inputs": "a,b"}, "2 names"),
        ({"rename_inputs": "a", "rename_outputs": "a"}, "name of its own"),
        ({"inputs_as_nchw": "z"}, "nearest"),
        ({"tag": "serve"}, "does not apply"),
    ],
)
def test_what_does_not_fit_is_refused(graph, options, mention):
    convert(graph, **options).failed("invalid_options", mention)


def test_an_output_that_is_no_image_cannot_be_turned(tmp_path):
    path = frozen(tmp_path, lambda image: tf.reduce_mean(image, [1, 2]), 1, 8, 6, 3)
    convert(path, outputs_as_nchw="y").failed("invalid_options", "four dimensions")


def test_a_tag_chooses_among_a_saved_models_graphs(tmp_path):
    builder = v1.saved_model.Builder(str(tmp_path / "saved"))
    for tags, factor in ((["serve"], 2), (["serve", "gpu"], 3)):
        with new_graph() as session:
            x = placeholder(None, 2)
            signatures = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": x * factor})}
            builder.add_meta_graph(tags, signatures) if "gpu" in tags else builder.add_meta_graph_and_variables(
                session, tags, signatures
            )
    builder.save()

    assert_close(convert(tmp_path / "saved", tag="gpu,serve").passed().only_output(noise(1, 2)), noise(1, 2) * 3)
    convert(tmp_path / "saved", tag="train").failed("invalid_options", "serve")


@pytest.mark.parametrize(
    ("inputs", "order", "is_doubtful"),
    [
        ([], ["p", "q"], False),
        (["b"], ["p", "q"], True),
        (["a", "b"], ["p", "q"], False),
        (["b", "a"], ["q", "p"], True),
    ],
)
def test_a_list_of_new_names_goes_by_the_report_unless_inputs_lists_all(tmp_path, inputs, order, is_doubtful):
    class Difference(torch.nn.Module):
        def forward(self, a, b):
            return a - b

    torch.jit.trace(Difference(), (torch.zeros(1, 3), torch.zeros(1, 3))).save(path := tmp_path / "model.pt")
    result = convert(path, inputs=[{"name": name} for name in inputs], rename_inputs=["p", "q"]).passed()
    assert result.names("inputs") == order
    assert_close(result.only_output(noise(2, 3), noise(2, 3, seed=1)), noise(2, 3) - noise(2, 3, seed=1))
    assert any("rename_inputs" in warning for warning in result.report.warnings) == is_doubtful
