"""Keras 1's layers with their own constructors. It restates them class by class, where `keras1.py` renames keys."""

from typing import Any

from modelkiln.conversion.sources.tensorflow.keras.twins import LayerMaker

_LAYOUTS = {"tf": "channels_last", "th": "channels_first"}


def _common(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in ("name", "trainable", "batch_input_shape") if key in config}


def keras1_twins(keras: Any) -> dict[str, LayerMaker]:
    """A maker for each of the commoner classes, by its name in the file."""
    layers = keras.layers

    def plain(name: str, *arguments: str, **keywords: str) -> LayerMaker:
        """A maker that passes these settings on, by position and by keyword."""

        def make(**config: Any) -> Any:
            named = {new: config[old] for new, old in keywords.items() if old in config}
            layout = {"data_format": _LAYOUTS[config["dim_ordering"]]} if "dim_ordering" in config else {}
            return getattr(layers, name)(*(config[key] for key in arguments), **named, **layout, **_common(config))

        return make

    def convolution(**config: Any) -> Any:
        make = plain("Conv2D", "nb_filter", "window", "subsample", "border_mode", **biased)
        return make(**config, window=(config["nb_row"], config["nb_col"]))

    def merge(**config: Any) -> Any:
        if config["mode"] == "concat":
            return layers.Concatenate(config["concat_axis"], **_common(config))
        kinds = {"ave": layers.Average, "max": layers.Maximum, "mul": layers.Multiply, "sum": layers.Add}
        return kinds[config["mode"]](**_common(config))

    biased = {"activation": "activation", "use_bias": "bias"}
    order = {"return_sequences": "return_sequences", "go_backwards": "go_backwards"}
    gated = plain("GRU", "output_dim", "activation", "inner_activation", reset_after="reset_after", **order)
    return {
        "InputLayer": plain("InputLayer", dtype="input_dtype"),
        "Dense": plain("Dense", "output_dim", **biased),
        "Activation": plain("Activation", "activation"),
        "Dropout": plain("Dropout", "p"),
        "Flatten": plain("Flatten"),
        "Reshape": plain("Reshape", "target_shape"),
        "Embedding": plain("Embedding", "input_dim", "output_dim", mask_zero="mask_zero"),
        "BatchNormalization": plain("BatchNormalization", "axis", epsilon="epsilon"),
        "Convolution1D": plain("Conv1D", "nb_filter", "filter_length", "subsample_length", "border_mode", **biased),
        "Convolution2D": convolution,
        "Cropping2D": plain("Cropping2D", "cropping"),
        "UpSampling2D": plain("UpSampling2D", "size"),
        "ZeroPadding2D": plain("ZeroPadding2D", "padding"),
        "Merge": merge,
        "SimpleRNN": plain("SimpleRNN", "output_dim", "activation", **order),
        "LSTM": plain("LSTM", "output_dim", "activation", "inner_activation", **order),
        "GRU": lambda **config: gated(**config, reset_after=False),
        **{name: plain(name, "pool_length", "stride", "border_mode") for name in ("AveragePooling1D", "MaxPooling1D")},
        **{name: plain(name, "pool_size", "strides", "border_mode") for name in ("AveragePooling2D", "MaxPooling2D")},
    }
