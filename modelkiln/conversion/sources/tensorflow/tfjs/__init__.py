"""TensorFlow.js models, which are read as a frozen graph or as a Keras model."""
