"""TFLite's fused and custom operators, which tf2onnx lacks. They come as `tflite/preparation.py` has rewritten them."""

from modelkiln.conversion.sources.tensorflow.exporter.repairs.tflite_operators import (  # noqa: F401  Importing them registers their handlers.
    mediapipe,
    recurrent,
)
