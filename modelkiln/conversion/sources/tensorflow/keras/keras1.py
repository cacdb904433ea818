"""Restate a Keras 1 architecture in Keras 2's words. Keras 2 converts the weights by itself."""

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.sources.tensorflow.keras.architecture import Config, become, layers_in, name_of

_CLASSES = {
    **{f"{atrous}Convolution{rank}D": f"Conv{rank}D" for atrous in ("", "Atrous") for rank in (1, 2, 3)},
    "SeparableConvolution2D": "SeparableConv2D",
    "TimeDistributedDense": "Dense",
}
_KEYS = {
    "atrous_rate": "dilation_rate",
    "bias": "use_bias",
    "border_mode": "padding",
    "filter_length": "kernel_size",
    "inner_activation": "recurrent_activation",
    "length": "size",
    "nb_filter": "filters",
    "p": "rate",
    "pool_length": "pool_size",
    "sigma": "stddev",
    "stride": "strides",
    "subsample": "strides",
    "subsample_length": "strides",
}
# They matter only to training.
_DROPPED = {"consume_less", "dropout", "dropout_U", "dropout_W", "init", "input_dtype", "mode"}
_KERNEL_SIZES = ("nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3")
_MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum", "concat": "Concatenate"}


def upgrade(model: Config) -> None:
    first = model["config"]["layers"][0]
    if model["class_name"] == "Sequential" and "batch_input_shape" in first["config"]:
        # Keras 1 named a Sequential model's input after the class of its first layer.
        config = {
            "name": f"{first['class_name'].lower()}_input_1",
            "batch_input_shape": first["config"]["batch_input_shape"],
            "dtype": first["config"].get("input_dtype", "float32"),
        }
        model["config"]["layers"].insert(0, {"class_name": "InputLayer", "config": config})
    for layer in layers_in(model):
        _upgrade_layer(layer)


def _upgrade_layer(layer: Config) -> None:
    kind, old = layer["class_name"], layer["config"]
    if kind == "Merge" and old["mode"] in _MERGES and "layers" not in old:
        become(layer, _MERGES[old["mode"]], **{"axis": old["concat_axis"]} if old["mode"] == "concat" else {})
        return
    if kind == "BatchNormalization" and old.get("mode"):
        message = f"{name_of(layer)} is a Keras 1 BatchNormalization in mode {old['mode']}, which later Keras lacks."
        raise ModelkilnError("unsupported_op", message, "Freeze the graph with Keras 1, and upload the .pb.")

    new = {
        _KEYS.get(key, key): value
        for key, value in old.items()
        if key not in _DROPPED and not key.endswith(("_init", "_regularizer", "_constraint"))
    }
    if sizes := [new.pop(key) for key in _KERNEL_SIZES if key in new]:
        new["kernel_size"] = sizes
    if ordering := new.pop("dim_ordering", None):
        new["data_format"] = "channels_first" if ordering == "th" else "channels_last"
    if kind != "Embedding":
        new.pop("input_dim", None)
        new.pop("input_length", None)
        if "output_dim" in new:
            new["units"] = new.pop("output_dim")
    if kind == "InputLayer":
        new["dtype"] = old.get("input_dtype", old.get("dtype", "float32"))
    if kind == "ZeroPadding2D" and len(new["padding"]) == 4:
        new["padding"] = [new["padding"][:2], new["padding"][2:]]
    layer.update(class_name=_CLASSES.get(kind, kind), config=new)
