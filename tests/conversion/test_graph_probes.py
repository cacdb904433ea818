"""One probe for each kind of fault that the probes of TensorFlow graphs found. `python -m tests.probes` runs all."""

import pytest
import tensorflow as tf

from tests.conversion.graphs import new_graph, placeholder, save_checkpoint, train_on, v1, variable
from tests.probes import round1_graphs, round2_graphs, round3_graphs, round4_graphs, round5_graphs
from tests.probes.probe import RIGHT, outcome_of, probes
from tests.support import assert_close, convert, noise

QUICK = [
    round1_graphs.pyramid_with_no_scale,
    round1_graphs.two_encoders_that_share_weights,
    round1_graphs.dropout_that_ignores_the_training_flag,
    round1_graphs.second_input_with_a_dummy_default,
    round1_graphs.scaling_before_a_queue,
    round2_graphs.collection_with_scores_and_classes,
    round2_graphs.sampling_that_is_off_by_default,
    round2_graphs.bags_of_no_word,
    round2_graphs.window_from_an_offset,
    round2_graphs.frames_of_a_short_signal,
    round3_graphs.cell_whose_memory_has_no_telling_name,
    round3_graphs.style_transfer_with_a_perceptual_loss,
    round3_graphs.crops_of_the_pictures_own_size,
    round3_graphs.array_that_is_filled_in_part,
    round4_graphs.actor_under_its_critic,
    round5_graphs.segmenter_with_ignored_pixels,
]


@pytest.mark.parametrize("make", QUICK, ids=lambda make: make.__name__)
def test_a_probe_has_its_expected_outcome(tmp_path, make):
    (probe,) = (each for each in probes(make.__module__.rpartition(".")[2]) if each.make is make)
    (folder := tmp_path / "probe").mkdir()

    outcome, said = outcome_of(probe, folder)

    assert outcome == probe.expected, said
    assert outcome == RIGHT or probe.mention in said


def test_averages_under_any_name_are_used_or_declined_by_the_options_that_the_warning_names(tmp_path):
    upload = round2_graphs.averages_kept_by_hand(tmp_path)
    ((feed, expected),) = upload.calls

    averaged = convert(upload.path, moving_averages=True).passed()

    assert_close(averaged.only_output(feed["x"]), expected["Softmax"])
    assert not convert(upload.path, checkpoint="model.ckpt").passed().report.warnings


@pytest.mark.parametrize("modern", [False, True])
def test_a_flag_in_a_variable_is_fixed_by_the_tensors_that_the_warning_names(tmp_path, modern):
    with new_graph(modern) as session:
        x, soft = placeholder(None, 4, name="x"), v1.get_variable("soft", initializer=True, trainable=False)
        scores = x @ variable("kernel", 4, 3)
        y = tf.identity(tf.cond(soft, lambda: tf.tanh(scores), lambda: scores * 2), "y")
        train_on(tf.reduce_mean(tf.square(y - placeholder(None, 3, name="target"))))
        upload = save_checkpoint(session, tmp_path)
        session.run(soft.assign(False))
        expected = session.run(y, {x: noise(2, 4)})
    (doubt,) = (edit for edit in convert(upload).passed().report.edits if "Kept soft" in edit.summary)

    settled = convert(upload, constants=dict.fromkeys(doubt.places, False)).passed()

    assert_close(settled.only_output(noise(2, 4)), expected)
    assert not settled.report.warnings
