"""A TensorFlow.js model: its JSON and weight shards, restated as a TensorFlow graph or a Keras model."""
