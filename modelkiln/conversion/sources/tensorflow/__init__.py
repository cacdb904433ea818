"""The TensorFlow family. Each format becomes a frozen graph to export, beside an original to compare with."""
