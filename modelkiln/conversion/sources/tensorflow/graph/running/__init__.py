"""Run the uploaded graph in TensorFlow. Nothing here imports `analysis` or `edits`."""
