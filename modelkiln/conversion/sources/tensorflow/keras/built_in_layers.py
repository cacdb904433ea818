"""What every release of Keras 2 and 3 has saved for its commoner layers, as their `get_config` and `build` show."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BuiltInLayer:
    """The marks of one of Keras's layers in a file."""

    settings: tuple[str, ...]  # Those that it always has. A bar separates the names that one has had.
    weights: tuple[str, ...]  # Each of its weights has one of these words in its name.
    since: tuple[int, ...]  # If set, neither standalone Keras nor any earlier release had the layer.


def _layers(names: str, settings: str = "", weights: str = "", since: tuple[int, ...] = ()) -> dict[str, BuiltInLayer]:
    """An entry for each name. One with a star stands for its 1D, 2D and 3D forms."""
    layer = BuiltInLayer(tuple(settings.split()), tuple(weights.split()), since)
    return {name.replace("*", f"{rank}D"): layer for name in names.split() for rank in (1, 2, 3)}


_CONVOLUTION = "kernel_size strides padding activation use_bias bias_initializer"
_RECURRENT = "units activation use_bias dropout recurrent_dropout recurrent_initializer"
_NORMALISATION = "axis epsilon center scale gamma_initializer beta_initializer"
_KERNEL = "kernel bias"

BUILT_IN_LAYERS = {
    **_layers("InputLayer Flatten Identity ELU Add Subtract Multiply Average Maximum Minimum"),
    **_layers("GlobalAveragePooling1D GlobalMaxPooling1D"),
    **_layers("GlobalAveragePooling2D GlobalAveragePooling3D GlobalMaxPooling2D GlobalMaxPooling3D", "data_format"),
    **_layers("AveragePooling* MaxPooling*", "pool_size strides padding"),
    **_layers("Dense", "units activation use_bias kernel_initializer", _KERNEL),
    **_layers("EinsumDense", "equation output_shape activation bias_axes", _KERNEL, (2, 3)),
    **_layers("Embedding", "input_dim output_dim mask_zero embeddings_initializer", "embeddings"),
    **_layers("Conv* Conv*Transpose ConvLSTM* SeparableConv*", f"filters {_CONVOLUTION}", _KERNEL),
    **_layers("LocallyConnected1D LocallyConnected2D", f"filters {_CONVOLUTION}", _KERNEL),
    **_layers("DepthwiseConv1D DepthwiseConv2D", f"depth_multiplier {_CONVOLUTION}", _KERNEL),
    **_layers("SimpleRNN GRU LSTM", f"{_RECURRENT} return_sequences go_backwards stateful", _KERNEL),
    **_layers("SimpleRNNCell GRUCell LSTMCell", _RECURRENT, _KERNEL),
    **_layers("CuDNNGRU CuDNNLSTM", "units return_sequences recurrent_initializer", _KERNEL),
    **_layers("RNN", "cell return_sequences go_backwards stateful"),
    **_layers("StackedRNNCells", "cells"),
    **_layers("Bidirectional", "layer merge_mode"),
    **_layers("TimeDistributed", "layer"),
    **_layers("BatchNormalization", f"{_NORMALISATION} momentum", "gamma beta moving_ renorm"),
    **_layers("LayerNormalization", _NORMALISATION, "gamma beta", (2, 2)),
    **_layers("GroupNormalization", f"{_NORMALISATION} groups", "gamma beta", (2, 11)),
    **_layers("UnitNormalization", "axis", since=(2, 7)),
    **_layers("SpectralNormalization", "layer power_iterations", "vector_u", (2, 12)),
    **_layers("RMSNormalization", "axis epsilon", "scale", (3, 6)),
    **_layers("Normalization", "axis", "mean variance count", (2, 2)),
    **_layers("Attention AdditiveAttention", "use_scale", "scale concat_score_weight", (2, 2)),
    **_layers("MultiHeadAttention", "num_heads key_dim value_dim attention_axes output_shape", _KERNEL, (2, 4)),
    **_layers("GroupedQueryAttention GroupQueryAttention", "head_dim num_query_heads num_key_value_heads", _KERNEL),
    **_layers("AdaptiveAveragePooling* AdaptiveMaxPooling*", "output_size data_format", since=(3, 11)),
    **_layers("Activation", "activation"),
    **_layers("ReLU", "max_value"),
    **_layers("LeakyReLU", "alpha|negative_slope"),
    **_layers("PReLU", "alpha_initializer shared_axes", "alpha"),
    **_layers("ThresholdedReLU", "theta"),
    **_layers("Softmax Concatenate", "axis"),
    **_layers("Dot", "axes normalize"),
    **_layers("Dropout SpatialDropout* GaussianDropout AlphaDropout", "rate"),
    **_layers("GaussianNoise", "stddev"),
    **_layers("Masking", "mask_value"),
    **_layers("Reshape", "target_shape"),
    **_layers("Permute", "dims"),
    **_layers("RepeatVector", "n"),
    **_layers("Cropping*", "cropping"),
    **_layers("ZeroPadding*", "padding"),
    **_layers("UpSampling1D", "size"),
    **_layers("UpSampling2D UpSampling3D", "size data_format"),
    **_layers("Rescaling", "scale", since=(2, 2)),
    **_layers("Resizing", "height width interpolation", since=(2, 2)),
    **_layers("CenterCrop", "height width", since=(2, 2)),
    **_layers("CategoryEncoding", "num_tokens|max_tokens output_mode", "idf num_elements", (2, 2)),
    **_layers("Hashing", "num_bins", since=(2, 2)),
    **_layers("MelSpectrogram", "fft_length sequence_stride num_mel_bins power_to_db", since=(3, 1)),
}

# Settings that came later. Every release from this one on saves them; some began to a little earlier.
LATER_SETTINGS = {
    (2, 4): {
        **_layers("Flatten GlobalAveragePooling1D GlobalMaxPooling1D AveragePooling* MaxPooling*", "data_format"),
        **_layers("Dropout", "noise_shape seed"),
        **_layers("ReLU", "negative_slope threshold"),
        **_layers("Rescaling", "offset"),
        **_layers("UpSampling2D", "interpolation"),
    },
    (2, 8): {
        **_layers("GlobalAveragePooling* GlobalMaxPooling*", "keepdims"),
        **_layers("Attention AdditiveAttention", "dropout"),
        **_layers("Normalization", "mean variance"),
        **_layers("Resizing", "crop_to_aspect_ratio"),
    },
}

# Settings that Keras's layers have saved, and that their constructors do not name.
SAVED_BESIDES_ARGUMENTS = frozenset({
    *("activity_regularizer", "batch_input_shape", "causal", "enable_caching_device", "has_input_vocabulary"),
    *("has_static_table", "implementation", "input_dim", "input_length", "input_shape", "key_shape", "lora_alpha"),
    *("num_constants", "query_shape", "rms_scaling", "rng_type", "time_major", "use_one_hot_matmul"),
    *("value_shape", "vocabulary_size", "zero_output_for_mask"),
})  # fmt: skip
