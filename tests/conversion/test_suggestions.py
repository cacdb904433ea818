"""Only options that have been tried, and work, are suggested."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from modelkiln.contract.steps import StepLimits
from tests import onnx_models
from tests.conversion.graphs import constant, new_graph, placeholder, save_frozen
from tests.support import assert_close, convert, noise

UNKNOWN = "g (float[N, 3] x) => (float[N, 3] y) { y = Unheard(x) }"


@pytest.fixture
def two_models_and_a_bad_one(tmp_path):
    (upload := tmp_path / "upload").mkdir()
    for name, content in {"a": onnx_models.doubling(2), "c": onnx_models.doubling(3)}.items():
        (upload / f"{name}.onnx").write_bytes(content)
    (upload / "b.onnx").write_bytes(onnx_models.parse(UNKNOWN).SerializeToString())
    return upload


@pytest.mark.parametrize("step", ["convert", "inspect"])
def test_a_choice_that_fails_is_named_and_not_suggested(two_models_and_a_bad_one, step):
    failure = convert(two_models_and_a_bad_one, step=step).outcome.failure

    assert failure.details["suggested_options"] == [{"model": "a.onnx"}, {"model": "c.onnx"}]
    assert "b.onnx" in failure.message


def test_a_suggestion_keeps_the_options_that_were_given_but_for_the_bookkeeping(two_models_and_a_bad_one):
    error = convert(two_models_and_a_bad_one, opset=18, labels={"team": "vision"}).error

    assert error.details["suggested_options"][0] == {"opset": 18, "model": "a.onnx"}


def test_what_there_was_no_time_to_try_is_set_apart(two_models_and_a_bad_one):
    details = convert(two_models_and_a_bad_one, limits=StepLimits(trial_seconds=0)).error.details

    assert (details["suggested_options"], len(details["untried_options"])) == ([], 3)


def test_a_choice_that_leads_to_another_gives_way_to_the_answers_to_both(tmp_path):
    (upload := tmp_path / "upload").mkdir()
    with new_graph() as session:
        ends = [tf.tanh(placeholder(None, 4) @ constant(4, 2), name) for name in ("actor", "critic")]
        save_frozen(session, upload, *ends).rename(upload / "both.pb")
        save_frozen(session, upload, ends[0]).rename(upload / "one.pb")

    suggestions = convert(upload).failed("needs_options").error.details["suggested_options"]

    assert suggestions[:2] == [{"model": "one.pb"}, {"model": "both.pb", "outputs": ["actor:0"]}]


@pytest.mark.parametrize("modern", [False, True])
def test_pictures_that_a_loop_decodes_are_cut_off_where_they_are_stacked(tmp_path, modern):
    def decode(content):
        return tf.image.resize(tf.image.decode_jpeg(content, 3), (4, 4))

    with new_graph(modern) as session:
        pictures = tf.map_fn(decode, placeholder(None, dtype=tf.string), fn_output_signature=tf.float32)
        scores = tf.nn.conv2d(pictures / 255, constant(3, 3, 3, 2), 1, "SAME")
        path, pixels = save_frozen(session, tmp_path, scores), noise(2, 4, 4, 3)
        expected = session.run(scores, {pictures: pixels})

    (cut,) = convert(path).failed("unsupported_op", "DecodeJpeg", "pixels").error.details["suggested_options"]

    assert cut == {"inputs": [pictures.name]}
    assert_close(convert(path, **cut).passed().only_output(pixels), expected)


@pytest.mark.parametrize(("mode", "is_exported"), [("int", False), ("tf_idf", True)])
def test_text_vectorization_is_cut_off_at_its_end(tmp_path, mode, is_exported):
    vectorise = keras.layers.TextVectorization(output_mode=mode, name="text_vectorization")
    vectorise.adapt(["the kiln is hot", "the model is ready"])
    pooling = [keras.layers.Embedding(9, 3), keras.layers.GlobalAveragePooling1D()] if mode == "int" else []
    model = keras.Sequential(
        [keras.Input((1,), dtype="string", name="text"), vectorise, *pooling, keras.layers.Dense(2)]
    )
    path, texts = tmp_path / ("saved" if is_exported else "model.keras"), tf.constant([["The model is hot!"]])
    model.export(path, verbose=False) if is_exported else model.save(path)

    (cut,) = convert(path).failed("unsupported_op", "TextVectorization").error.details["suggested_options"]

    assert_close(convert(path, **cut).passed().only_output(np.asarray(vectorise(texts))), model(texts))


def test_the_refusal_of_a_decoder_says_which_preparation_stays_in_the_model(tmp_path):
    with new_graph() as session:
        sound = tf.audio.decode_wav(placeholder(dtype=tf.string), 1, 16).audio
        path = save_frozen(session, tmp_path, tf.reshape(tf.abs(sound), [4, 4]) @ constant(4, 2))

    convert(path).failed("unsupported_op", "DecodeWav", "can be converted: Abs.")
