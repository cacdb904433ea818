"""Warn of what a Keras file leaves open, and has to be assumed."""

from collections.abc import Iterator

from modelkiln.contract.edits import Edit
from modelkiln.conversion.sources.tensorflow.keras.architecture import Config, activations_of, layers_in
from modelkiln.conversion.sources.tensorflow.keras.files import Writer

# Before these releases, an activation of this name was the author's own or one of tf.nn. Standalone Keras had none.
_BUILT_IN_SINCE = {"relu6": (2,), "swish": (2, 3), "gelu": (2, 4), "mish": (2, 12), "leaky_relu": (3,)}
# Authors often define these for themselves, in another form than Keras 2's. It saves only the name of either.
_HAS_TWO_FORMS = {"gelu": ("the exact form", "the tanh form"), "hard_sigmoid": ("0.2x + 0.5", "x/6 + 0.5")}


def assumptions(model: Config, writer: Writer) -> list[Edit]:
    if writer.is_tfjs:  # It has one function of each name.
        return []
    evidence = f"The file, from Keras {writer.version}, does not say."
    doubts = (doubt for layer in layers_in(model) for doubt in _doubts(layer, writer))
    return [Edit.assumed("compatibility", doubt, evidence) for doubt in doubts]


def _doubts(layer: Config, writer: Writer) -> Iterator[str]:
    kind = layer["class_name"]
    for name in activations_of(layer):
        if name in _BUILT_IN_SINCE and (writer.is_standalone or writer.release < _BUILT_IN_SINCE[name]):
            yield (
                f"Keras {writer.version} had no {name} activation of its own, so this model's came from elsewhere. It "
                f"is taken to be Keras's present {name}; if it was not, export a SavedModel and upload that."
            )
        elif name in _HAS_TWO_FORMS and (2,) <= writer.release < (3,) and layer["config"].get("activation") == name:
            built_in, other = _HAS_TWO_FORMS[name]
            yield (
                f"Keras 2 saves only an activation's name, so {name} is taken to be Keras's built-in one, which is "
                f"{built_in}. If the model had another function of that name, such as {other}, export a SavedModel "
                "and upload that."
            )
    if kind == "UpSampling2D" and "interpolation" not in layer["config"] and writer.version == "2.2.4-tf":
        yield (
            "TensorFlow 1.13 and 1.14 did not save UpSampling2D's interpolation. It is taken to be nearest, as those "
            "versions did on loading. If the model was trained with bilinear, save it again with a later version."
        )
    if kind == "BatchNormalization" and writer.release < (2,) and (writer.release < (1, 1) or not writer.is_stated):
        yield (
            "Early releases of Keras 1.0 saved batch normalisation's standard deviation, and later ones its variance. "
            "It is taken to be the variance; if the model is older, freeze it with its own Keras and upload the .pb."
        )
    if "Convolution" in kind and writer.backend is None:
        yield (
            "The weights do not show whether Theano or TensorFlow trained them. They are taken to be TensorFlow's. "
            "If Theano trained them, the kernels need flipping: save the weights again with Keras 1.2."
        )
