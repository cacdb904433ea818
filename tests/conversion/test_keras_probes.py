"""One probe for each kind of fault that the Keras and TFLite probes showed. `python -m tests.probes` runs them all."""

import pytest

from tests.probes.probe import outcome_of, probes

QUICK = [
    "round1_keras.adapted_normalisation_in_a_nested_model",
    "round1_keras.adapted_lookup_in_an_h5_file",
    "round1_keras.keys_that_cross_the_layers_names",
    "round1_keras.a_shape_for_the_second_input_alone",
    "round1_keras.a_cut_after_a_masking_embedding",
    "round1_keras.own_gelu_in_keras_2",
    "round1_keras.weights_saved_after_unfreezing",
    "round1_keras.a_model_with_add_loss",
    "round1_tflite.signatures_with_loops_of_their_own",
    "round2_keras.weights_with_the_heads_in_another_order",
    "round2_keras.one_frozen_kernel",
    "round3_keras.a_frozen_projection_in_attention",
    "round4_keras.layers_renamed_after_they_were_built",
    "round5_keras.swapped_heads_of_a_second_build",
    "round6_keras.weights_that_differ_only_in_a_vocabulary",
    "round7_tflite.a_state_with_one_key_on_both_sides",
]


@pytest.mark.parametrize("name", QUICK)
def test_a_probe_has_its_expected_outcome(tmp_path, name):
    (probe,) = (each for each in probes(name.partition(".")[0]) if each.name == name)
    (folder := tmp_path / "probe").mkdir()

    outcome, said = outcome_of(probe, folder)

    assert outcome == probe.expected, said
    assert (probe.mention or "") in said
