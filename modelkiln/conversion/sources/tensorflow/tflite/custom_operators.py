"""Whose custom operators a file has, and what to upload in its place."""

import re
from collections.abc import Collection
from typing import NamedTuple


class Owner(NamedTuple):
    """The maker of some custom operators."""

    pattern: str
    description: str
    hint: str


_OWNERS = (
    Owner(
        "edgetpu-custom-op",
        "Compiled for Coral's Edge TPU",
        "Upload the .tflite file that was given to edgetpu_compiler, which has no _edgetpu in its name.",
    ),
    Owner(
        "ethos-u",
        "Compiled for Arm's Ethos-U",
        "Upload the .tflite file that was given to the Vela compiler, which has no _vela in its name.",
    ),
    Owner(
        "DISPATCH_OP",
        "Compiled by LiteRT for an NPU",
        "Upload the .tflite file that it was compiled from.",
    ),
    Owner(
        "Flex.+",
        "From TensorFlow, for TFLite's Flex delegate",
        "Upload the Keras model or SavedModel that it was made from.",
    ),
    Owner(
        "Landmarks2TransformMatrix|TransformLandmarks|TransformTensorBilinear|Resampler|KmeansEmbeddingLookup|NGramHash",
        "MediaPipe's own",
        "Upload the model that it was made from, or a variant without these operators, such as the face mesh without "
        "attention.",
    ),
    Owner(
        "Signal[A-Z].+|CIRCULAR_BUFFER",
        "TFLite Micro's own",
        "Run those operators outside the model, and upload the network that follows it.",
    ),
)


def owners_of(operators: Collection[str]) -> dict[Owner, list[str]]:
    """The known owners of these operators, each with its own."""
    owned = {owner: [name for name in operators if re.fullmatch(owner.pattern, name)] for owner in _OWNERS}
    return {owner: names for owner, names in owned.items() if names}
