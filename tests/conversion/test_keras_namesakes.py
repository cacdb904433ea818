"""The author's own layers and functions, under names that Keras has too."""

import keras as keras3
import pytest
import tf_keras

from tests.conversion.keras_files import both, edit, layer, saved, stated_version
from tests.support import assert_close, convert, noise

X = noise(2, 3, 4)


def own_layer(keras, name, base=None, weight=None, **settings):
    """A class that doubles what its base gives, and saves `settings` besides."""

    class Own(base or keras.layers.Layer):
        def build(self, shape):
            super().build(shape)
            if weight:
                self.add_weight(name=weight, shape=[1], initializer="ones")

        def call(self, x):
            return 2 * (super().call(x) if base else x)

        def get_config(self):
            return super().get_config() | settings

    Own.__name__, Own.__module__ = name, "__main__"
    return Own


def around(keras, layer):
    return keras.Sequential([keras.Input((3, 4)), keras.layers.Dense(4), layer])


@both
@pytest.mark.parametrize(
    ("name", "marks", "evidence"),
    [
        ("LayerNormalization", {"epsilon": 1e-6}, "lacks axis"),
        ("Normalization", {}, "lacks axis"),
        ("Attention", {}, "lacks use_scale"),
        ("LeakyReLU", {}, "lacks alpha or negative_slope"),
        ("Flatten", {"data_format": "channels_last", "order": "F"}, "has order"),
        ("Softmax", {"axis": -1, "weight": "temperature"}, "a weight called temperature"),
    ],
)
def test_an_h5_file_shows_an_own_class_by_its_settings_or_weights(tmp_path, keras, name, marks, evidence):
    model = around(keras, own_layer(keras, name, **marks)())
    convert(saved(model, tmp_path)).failed("unsupported_op", name, evidence)


@both
@pytest.mark.parametrize(
    ("name", "marks", "lacking"),
    [
        ("GlobalAveragePooling1D", {}, "data_format"),
        ("Dropout", {"rate": 0.5}, "noise_shape"),
        ("RandomFlip", {}, "mode"),
    ],
)
def test_an_own_class_lacks_settings_that_its_release_of_keras_saves(tmp_path, keras, name, marks, lacking):
    model = keras.Sequential([keras.Input((3, 4) if "1D" in name else (3, 4, 1)), own_layer(keras, name, **marks)()])
    convert(saved(model, tmp_path)).failed("unsupported_op", name, lacking)


def test_a_setting_is_not_missed_in_a_release_from_before_it(tmp_path):
    path = saved(around(tf_keras, tf_keras.layers.GlobalAveragePooling1D(name="pool")), tmp_path)
    edit(path, lambda layers: layer(layers, "pool")["config"].pop("keepdims"))
    convert(stated_version(path, "2.5.0")).passed()
    convert(stated_version(path, "2.9.0")).failed("unsupported_op", "lacks keepdims")


@both
def test_an_own_class_is_found_inside_a_nested_model(tmp_path, keras):
    inner = around(keras, own_layer(keras, "Softmax", axis=-1, weight="temperature")(name="cooled"))
    convert(saved(around(keras, inner), tmp_path)).failed("unsupported_op", "Softmax (at cooled)")


@both
@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_subclass_with_all_of_keras_settings_is_known_by_its_module(tmp_path, keras, name):
    dense = own_layer(keras, "Dense", keras.layers.Dense)(2)
    around(keras, keras.layers.TimeDistributed(dense) if name == "model.h5" else dense).save(tmp_path / name)
    convert(tmp_path / name).failed("unsupported_op", "Dense")


@both
def test_an_own_cell_is_not_replaced(tmp_path, keras):
    cell = type("GRUCell", (keras.layers.GRUCell,), {"__module__": "__main__"})
    convert(saved(around(keras, keras.layers.RNN(cell(2))), tmp_path)).failed("unsupported_op", "GRUCell")


def test_a_layer_that_the_writer_did_not_have_yet_is_the_authors_own(tmp_path):
    path = saved(around(tf_keras, tf_keras.layers.GroupNormalization(2)), tmp_path)
    convert(stated_version(path, "2.9.0")).failed("unsupported_op", "did not exist in Keras 2.9.0")
    convert(stated_version(path, "2.11.0")).passed()


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
@pytest.mark.parametrize("activation", ["leaky_relu", "relu6", "gelu"])
def test_an_own_activation_is_not_replaced(tmp_path, name, activation):
    def own(x):
        return 2 * x

    own.__name__, own.__module__ = activation, "__main__"
    around(keras3, keras3.layers.Activation(own)).save(tmp_path / name)
    convert(tmp_path / name).failed("unsafe_model", activation)


def test_keras_2_saves_only_the_name_of_an_activation_so_one_that_it_lacks_is_a_warning(tmp_path):
    path = saved(around(tf_keras, tf_keras.layers.Activation("swish")), tmp_path)
    assert not convert(path).passed().report.warnings
    assert "no swish" in convert(stated_version(path, "2.3.1")).passed().report.warnings[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda layers: layers.Softmax(axis=(1, 2)),
        lambda layers: layers.LayerNormalization([1, 2], center=False, scale=False),
        lambda layers: layers.Normalization(axis=None, mean=1, variance=4),
    ],
)
def test_an_axis_that_keras_3_drops_from_its_own_h5_file_is_kept(tmp_path, make):
    model = around(keras3, make(keras3.layers))
    assert_close(convert(saved(model, tmp_path)).passed().only_output(X), model(X))
